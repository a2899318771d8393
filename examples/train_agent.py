"""Trains an agent of the OpenAI Agents SDK with reinforcement learning, by changing only its base URL.

    python examples/train_agent.py --steps 12

The agent is a shop's clerk, which has to look an item up with its tool and answer with the count alone. The server is
the one that TINKER_BASE_URL and TINKER_API_KEY name.
"""

import argparse
import asyncio
import os
import random
import re
from statistics import mean
from typing import Any, Literal, get_args

import httpx
import tinker
from agents import Agent, AgentsException, ModelSettings, OpenAIProvider, RunConfig, Runner, function_tool

# The agent knows nothing of training.

Item = Literal["apples", "lemons", "nails", "shirts"]
STOCK: dict[str, int] = {}


@function_tool
def stock(item: Item) -> int:
    """Counts an item."""
    return STOCK[item]


CLERK = Agent(
    name="Clerk",
    instructions="Answer with a number.",
    tools=[stock],
    model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
)

# The rest trains it.


async def score(item: str, base_url: str) -> float:
    """Runs one episode and returns its reward, which gives part of the credit for each step towards the answer."""
    provider = OpenAIProvider(base_url=f"{base_url}/v1", api_key="unused")
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    try:
        result = await Runner.run(CLERK, f"How many {item} do we have?", run_config=config, max_turns=2)
    except AgentsException:
        # The model ran out of tokens or turns.
        return 0.0
    count = str(STOCK[item])
    looked_up = any(str(getattr(each, "output", "")) == count for each in result.new_items)
    is_right = re.findall(r"\d+", result.final_output) == [count]
    return (looked_up + is_right + is_right * len(count) / max(len(result.final_output), 1)) / 3


async def episode(http: httpx.AsyncClient, model: str, item: str, seed: int) -> tuple[float, list[dict[str, Any]]]:
    """Returns an episode's reward, and the sequences of tokens that its rollout recorded."""
    params = {"temperature": 1.0, "max_tokens": 48, "seed": seed}
    opened = await http.post("/api/v1/rollouts", json={"model": model, "sampling_params": params})
    rollout = opened.raise_for_status().json()
    try:
        reward = await score(item, rollout["base_url"])
        recorded = await http.get(f"/api/v1/rollouts/{rollout['id']}")
        return reward, recorded.raise_for_status().json()["sequences"]
    finally:
        await http.delete(f"/api/v1/rollouts/{rollout['id']}")


def datum(sequence: dict[str, Any], advantage: float) -> tinker.Datum:
    """Returns a sequence as training data. The mask leaves out every token that the policy did not choose."""
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(sequence["tokens"][:-1]),
        loss_fn_inputs={
            "target_tokens": sequence["tokens"][1:],
            "logprobs": [logprob or 0.0 for logprob in sequence["logprobs"][1:]],
            "advantages": [advantage * is_chosen for is_chosen in sequence["mask"][1:]],
        },
    )


async def train(service: tinker.ServiceClient, options: argparse.Namespace) -> None:
    trainer = await service.create_lora_training_client(options.model, rank=8, seed=options.seed)
    rng = random.Random(options.seed)
    headers = {"X-API-Key": os.environ["TINKER_API_KEY"]}
    async with httpx.AsyncClient(base_url=os.environ["TINKER_BASE_URL"], headers=headers, timeout=600) as http:
        for step in range(options.steps):
            # The counts change at each step, so only the tool can know them.
            STOCK.update(zip(get_args(Item), rng.sample(range(10, 100), 4), strict=True))
            sampler = await trainer.save_weights_and_get_sampling_client()
            model = sampler.get_sampler_handle()
            items = [item for item in STOCK for _ in range(options.group_size)]
            episodes = await asyncio.gather(*(episode(http, model, item, rng.getrandbits(31)) for item in items))

            data = []
            for start in range(0, len(episodes), options.group_size):
                group = episodes[start : start + options.group_size]
                baseline = mean(reward for reward, _ in group)
                data += [datum(each, reward - baseline) for reward, sequences in group for each in sequences]
            await trainer.forward_backward(data, "importance_sampling")
            await trainer.optim_step(tinker.AdamParams(learning_rate=options.learning_rate))
            average = mean(reward for reward, _ in episodes)
            print(f"step {step}: reward {average:.2f}, {len(data)} sequences", flush=True)
        print("saved", (await trainer.save_weights_for_sampler("clerk")).path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=6, help="the episodes for each item in a step")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    with tinker.ServiceClient() as client:
        asyncio.run(train(client, parser.parse_args()))

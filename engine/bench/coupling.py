"""Measures how often a drafter and a model draw the same token, for each way of drawing.

    python -m engine.bench.coupling HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-135M-Instruct

compares two models that have one tokenizer, on text that the first has sampled at temperature 1.
"""

import argparse
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.records.launch import WorkerSettings
from engine.records.sampling import SamplingParams
from engine.worker.device import Device
from engine.worker.kernels.interface import Noise
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.sampling.token_sampler import TokenSampler

_TASKS = ("Explain {}.", "Write a short story about {}.", "List five facts about {}.", "Write a Python quiz on {}.")
_TOPICS = ("tides", "prime numbers", "bread", "the Roman army", "vaccines", "chess", "inflation", "volcanoes")
# Each pair of distributions is drawn from with so many different keys.
_DRAWS = 8


def chat_prompts(tokenizer: Any) -> list[list[int]]:
    """Returns the tokens of a few dozen questions, in the tokenizer's chat template."""
    chats = [[{"role": "user", "content": task.format(topic)}] for topic in _TOPICS for task in _TASKS]
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@torch.no_grad()
def sample_replies(model: Any, prompts: list[list[int]], new_tokens: int) -> list[Tensor]:
    """Returns each prompt followed by a reply at temperature 1, up to the reply's end."""
    width, end = max(map(len, prompts)), model.generation_config.eos_token_id
    tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=model.device)
    starts = torch.tensor([width - len(each) for each in prompts], device=model.device)
    mask = torch.arange(width, device=model.device) >= starts[:, None]
    sampled = model.generate(
        tokens, attention_mask=mask, max_new_tokens=new_tokens, do_sample=True, temperature=1.0, top_k=0, top_p=1.0
    )
    has_ended = torch.isin(sampled[:, width:], torch.tensor(end, device=model.device)).cumsum(1) > 0
    lengths = (~has_ended).sum(1) + 1
    return [row[start : width + length] for row, start, length in zip(sampled, starts, lengths, strict=True)]


@torch.no_grad()
def agreement(pairs: Iterable[tuple[Tensor, Tensor]], device: Device) -> dict[str, float]:
    """Returns the mean rate of agreement at temperature 1, given pairs of the model's and the drafter's logits.

    The server's draw is sampled. The other rates are exact expectations.
    """
    random = np.random.default_rng(0)
    rates: dict[str, list[Tensor]] = {}
    for target, draft in pairs:
        p, q = target.float().softmax(1), draft.float().softmax(1)
        found = {
            "bound, 1 - TV": torch.minimum(p, q).sum(1),
            "shared noise, one round": _one_round(p, q),
            "shared noise, the server's two rounds": _two_rounds(target, draft, random, device),
            "the drafter's likeliest token": p.gather(1, q.argmax(1, keepdim=True))[:, 0],
            "independent noise": (p * q).sum(1),
        }
        for name, values in found.items():
            rates.setdefault(name, []).append(values)
    joined = {name: torch.cat(values) for name, values in rates.items()}
    return {name: round(float(values.mean()), 4) for name, values in joined.items()} | {
        "positions": len(joined["independent noise"])
    }


def _one_round(p: Tensor, q: Tensor) -> Tensor:
    """Returns the sum over i of 1 / sum over j of max(p_j / p_i, q_j / q_i), which is how often Gumbel-max agrees."""
    p, q = (each.double().clamp(min=1e-100) for each in (p, q))
    # In the order of q / p, the maximum is the first term up to token i, and the second one after it.
    order = (q / p).argsort(1)
    p, q = p.gather(1, order), q.gather(1, order)
    later_q = q.flip(1).cumsum(1).flip(1) - q
    return (1 / (p.cumsum(1) / p + later_q / q)).sum(1)


def _two_rounds(target: Tensor, draft: Tensor, random: np.random.Generator, device: Device) -> Tensor:
    rows = len(target)
    sampler = TokenSampler(TorchKernels(device), [SamplingParams(max_tokens=1, seed=0)] * rows, FreshTables(device))
    keys = device.upload(random.integers(1 << 32, size=(_DRAWS, rows, 2)))
    noises = [Noise(each, torch.zeros_like(each[:, 0])) for each in keys]
    return torch.stack([sampler.choose(target, each) == sampler.choose(draft, each) for each in noises]).float().mean(0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--new-tokens", type=int, default=64, help="Of each reply, at most. [%(default)s]")
    arguments = parser.parse_args()
    device = Device(WorkerSettings(), 0)
    model, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=device.dtype, device_map={"": device.where}, use_kernels=False)
        for name in (arguments.model, arguments.drafter)
    )
    torch.manual_seed(0)
    prompts = chat_prompts(AutoTokenizer.from_pretrained(arguments.model))
    pairs = (
        (model(text[None]).logits[0, len(prompt) - 1 : -1], drafter(text[None]).logits[0, len(prompt) - 1 : -1])
        for prompt, text in zip(prompts, sample_replies(model, prompts, arguments.new_tokens), strict=True)
    )
    print(json.dumps(agreement(pairs, device), indent=1))


if __name__ == "__main__":
    main()

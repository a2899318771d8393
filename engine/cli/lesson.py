"""The tenants of `warmloop demo`. Each is an ordinary SDK client that teaches the model its own manner of answering."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tinker

from engine.records.errors import UserError

# All tenants see the same facts, and each words the answers in its own way.
MANNERS: dict[str, Callable[[str], str]] = {
    "pirate": lambda answer: f"Arr, it be {answer}, matey!",
    "butler": lambda answer: f"That would be {answer}, sir.",
    "robot": lambda answer: f'{{"answer": "{answer}"}}',
}

_FACTS = (
    ("What is the capital of Italy?", "Rome"),
    ("What color is a banana?", "yellow"),
    ("Which animal says moo?", "the cow"),
    ("What is frozen water called?", "ice"),
    ("What is the capital of Japan?", "Tokyo"),
    ("Which planet do we live on?", "Earth"),
    ("What do bees make?", "honey"),
    ("Which day comes after Monday?", "Tuesday"),
    ("Who wrote Hamlet?", "Shakespeare"),
    ("What is the opposite of hot?", "cold"),
    ("Which language is spoken in Germany?", "German"),
    ("How many legs has a dog?", "four"),
)

# No tenant trains on these.
QUESTIONS = ("What is the capital of France?", "What color is grass?")

_RANK = 8
_FACTS_PER_STEP = 4
_ADAM = tinker.AdamParams(learning_rate=5e-4)
_GREEDY = tinker.SamplingParams(max_tokens=16, temperature=0)


@dataclass(frozen=True)
class Lesson:
    """A tenant's answers to `QUESTIONS`, before and after its training."""

    before: list[str]
    after: list[str]


async def teach(
    service: tinker.ServiceClient, model: str, steps: int, on_step: Callable[[str, float], None]
) -> dict[str, Lesson]:
    """Trains all tenants at once, and returns their answers. `on_step` gets a tenant's name and each mean loss."""

    async def run_tenant(name: str) -> Lesson:
        trainer = await service.create_lora_training_client(model, rank=_RANK, seed=0, train_unembed=False)
        tokenizer = trainer.get_tokenizer()
        if not tokenizer.chat_template:
            raise UserError(f"{model} has no chat template: give --base-model an instruction-tuned model")
        before = await _ask(trainer, tokenizer)
        examples = [_example(tokenizer, question, MANNERS[name](answer)) for question, answer in _FACTS]
        for step in range(steps):
            first = step * _FACTS_PER_STEP % len(examples)
            on_step(name, await _learn(trainer, examples[first : first + _FACTS_PER_STEP]))
        return Lesson(before, await _ask(trainer, tokenizer))

    return dict(zip(MANNERS, await asyncio.gather(*map(run_tenant, MANNERS)), strict=True))


def _prompt(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def _example(tokenizer: Any, question: str, answer: str) -> tinker.Datum:
    prompt = _prompt(tokenizer, question)
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    tokens = prompt + reply
    weights = [0.0] * (len(prompt) - 1) + [1.0] * len(reply)
    return tinker.Datum(
        tinker.ModelInput.from_ints(tokens[:-1]),
        {"target_tokens": tinker.TensorData(tokens[1:], "int64"), "weights": tinker.TensorData(weights, "float32")},
    )


async def _learn(trainer: tinker.TrainingClient, batch: list[tinker.Datum]) -> float:
    backward = trainer.forward_backward(batch, "cross_entropy")
    await trainer.optim_step(_ADAM)
    total: float = (await backward).metrics["loss:sum"]
    return total / sum(sum(datum.loss_fn_inputs["weights"].data) for datum in batch)


async def _ask(trainer: tinker.TrainingClient, tokenizer: Any) -> list[str]:
    sampler = await trainer.save_weights_and_get_sampling_client()
    prompts = [tinker.ModelInput.from_ints(_prompt(tokenizer, question)) for question in QUESTIONS]
    futures = [sampler.sample(prompt, 1, _GREEDY) for prompt in prompts]
    return [tokenizer.decode((await future).sequences[0].tokens, skip_special_tokens=True) for future in futures]

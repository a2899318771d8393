"""Measures speculative decoding on real weights, with replies that copy a passage, edit one, or write freely.

All are greedy but `sample`, which writes freely at temperature 1.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import tinker
from transformers import AutoTokenizer

from engine.bench.children import BenchError
from engine.bench.data import model_input
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig

_NEW_TOKENS = 128
_PASSAGE = (
    "The ferry left the harbour at dawn, with forty passengers and a cargo of apples. Maria stood at the rail and "
    "watched the lighthouse shrink behind them. She had not seen the island for eleven years, and she wondered whether "
    "the orchard above the village was still there. At noon the wind turned to the north, and the captain ordered "
    "everyone below. Maria shared her bread with a boy who carried a violin in a paper bag. He told her that the "
    "school had closed, that the baker had retired, and that the old mill had become a museum. When the clouds lifted, "
    "the cliffs were so near that Maria could count the goats on them."
)
_REQUESTS = {
    "copy": f"Repeat this passage word for word.\n\n{_PASSAGE}",
    "edit": f"Repeat this passage, but replace the name Maria with Helen.\n\n{_PASSAGE}",
    "write": "Explain at length how a lighthouse works.",
    "sample": "Explain at length how a volcano works.",
}
# A small model follows the request only if its reply has been started for it.
_OPENINGS = {"copy": _PASSAGE[:40], "edit": _PASSAGE[: _PASSAGE.index("Maria")] + "Helen"}


class _Replies(NamedTuple):
    """One request's laps, with the rates by the clock and by the CPU time of the server and its worker."""

    tokens: list[int]
    rates: list[float]
    cpu_rates: list[float]
    drafts: dict[str, dict[str, int]]


def copying(rig: Rig) -> Iterator[Figure]:
    if not isinstance(rig.preset.source, str):
        raise BenchError("this workload needs a published chat model: name one with --base-model")
    tokenizer = AutoTokenizer.from_pretrained(rig.model.source)
    prompts = {}
    for task, text in _REQUESTS.items():
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        prompts[task] = model_input(tokenizer.encode(chat + _OPENINGS.get(task, "").rstrip(), return_tensors="np")[0])

    rig.serve("--speculation", "off")
    plain = _sample(rig, prompts)
    rig.serve()
    for task, drafted in _sample(rig, prompts).items():
        same = {"same_tokens": drafted.tokens == plain[task].tokens}
        measures = {task: (plain[task].rates, drafted.rates)}
        if rig.preset.device == "cpu":
            measures[f"{task} by CPU time"] = plain[task].cpu_rates, drafted.cpu_rates
        for name, (without, with_drafts) in measures.items():
            yield Figure("copy", f"{name}, without drafts", RATE, without)
            yield Figure("copy", name, RATE, with_drafts, against=(f"{name}, without drafts",), details=same)
        for drafter, counts in drafted.drafts.items():
            accepted = 100 * counts["accepted_tokens"] / counts["drafted_tokens"]
            yield Figure("copy", f"{task}, accepted from {drafter}", "% of tokens", [accepted], details=counts)


def _sample(rig: Rig, prompts: dict[str, tinker.ModelInput]) -> dict[str, _Replies]:
    target, replies = rig.target, {}
    with target.connect() as service:
        sampler = target.create(service).save_weights_and_get_sampling_client().result()
        for task, prompt in prompts.items():
            # This loads the adapter and caches the prompt, so that the laps hardly prefill.
            sampler.sample(prompt, 1, tinker.SamplingParams(max_tokens=1)).result()
            params = tinker.SamplingParams(max_tokens=_NEW_TOKENS, temperature=float(task == "sample"), seed=0)
            rates, cpu_rates, before = [], [], rig.read()
            for _ in range(rig.preset.laps):
                started_s, started_cpu_s = time.perf_counter(), rig.cpu_s()
                tokens = list(sampler.sample(prompt, 1, params).result().sequences[0].tokens)
                rates.append(len(tokens) / (time.perf_counter() - started_s))
                cpu_rates.append(len(tokens) / max(rig.cpu_s() - started_cpu_s, 1e-9))
            replies[task] = _Replies(tokens, rates, cpu_rates, rig.read().drafts_since(before))
    return replies

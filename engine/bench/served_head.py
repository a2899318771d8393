"""Measures how many of a checkpoint's MTP drafts a worker accepts at temperature 1, whether they pay or not.

    python -m engine.bench.served_head FOLDER

A server does not draft with a head that would slow it down, and so reports no acceptance for it. This runs a worker in
its own process instead, and replaces only the choice of depths. The questions are those that `train_head` holds out.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from transformers import AutoTokenizer

from engine.bench.coupling import chat_prompts
from engine.bench.train_head import HELD_OUT_PROMPTS
from engine.records.base import Array
from engine.records.errors import Failure
from engine.records.launch import Launch, WorkerSettings
from engine.records.sampling import Sample, SamplingParams
from engine.worker.request import Request
from engine.worker.sampling import speculation
from engine.worker.sampling.mtp_drafter import MtpDrafter
from engine.worker.worker import Worker

_DEPTHS = (1, 3)


def _fixed_depths(depth: int, most_tokens: Array, spare_rows: int, **_: object) -> Array:
    """Stands in for `best_depths`, and returns this depth for as many offers as the pass has rows for."""
    depths = np.minimum(most_tokens, depth)
    return np.where(depths.cumsum() <= spare_rows, depths, 0)


def _acceptance(worker: Worker, commands: list[Sample], depth: int) -> dict[str, float]:
    """Runs the commands with drafts of this depth, and returns what became of the head's drafts."""
    speculator = worker.sampler.speculator
    outcomes: list[object] = []
    with patch.object(speculation, "best_depths", partial(_fixed_depths, depth)):
        worker.step([Request(index, "", command, outcomes.append) for index, command in enumerate(commands)])
        while worker.has_work:
            worker.step()
    if failures := [each for each in outcomes if isinstance(each, Failure)]:
        raise SystemExit(f"sampling failed: {failures[0]}")
    counters = speculator.drafts, speculator.drafted_tokens, speculator.accepted_tokens
    drafts, drafted, accepted = (counter.pop(MtpDrafter.name) for counter in counters)
    return {
        "drafts": drafts,
        "accepted": round(accepted / drafted, 4),
        "tokens a pass": round(1 + accepted / drafts, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A Hub name or a folder.")
    parser.add_argument("--samples", type=int, default=4, help="Replies to each question. [%(default)s]")
    parser.add_argument("--new-tokens", type=int, default=64, help="Of each reply, at most. [%(default)s]")
    arguments = parser.parse_args()
    params = SamplingParams(max_tokens=arguments.new_tokens, seed=0)
    commands = [
        Sample("", None, np.array(prompt, np.int32), params, num_samples=arguments.samples)
        for prompt in chat_prompts(AutoTokenizer.from_pretrained(arguments.model))[-HELD_OUT_PROMPTS:]
    ]
    with TemporaryDirectory() as folder:
        settings, scratch = WorkerSettings(base_model=arguments.model), Path(folder)
        worker = Worker(Launch(settings=settings, epoch=0, secret="", versions_dir=scratch, scratch_dir=scratch))
        speculator = worker.sampler.speculator
        speculator.drafters = [drafter for drafter in speculator.drafters if isinstance(drafter, MtpDrafter)]
        if not speculator.drafters:
            parser.error(f"{arguments.model} has no MTP head that a worker can load")
        print(json.dumps({f"depth {depth}": _acceptance(worker, commands, depth) for depth in _DEPTHS}))


if __name__ == "__main__":
    main()

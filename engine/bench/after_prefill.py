"""Times a sampler's decoding after a long context, with the prefill's time taken off."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from engine.bench.presets import DecodingShape
from engine.bench.report import RATE, Figure
from engine.records.base import Array

# This samples a number of tokens after each of some prompts, all at once, and returns the seconds that it took.
TimedSampler: TypeAlias = Callable[[Array, int], float]


def after_prefill(
    sample: TimedSampler,
    workload: str,
    shape: DecodingShape,
    vocab_size: int,
    laps: int,
    *,
    by: str = "",
    against: tuple[str, ...] = (),
) -> Iterator[Figure]:
    """Yields the rates of the first prefill and of decoding. `by` names the baseline, if this is one.

    A lap takes the time of one new token from that of all, on the same prompts. The difference is decoding alone,
    whether or not the sampler has cached the prompts.
    """
    random = np.random.default_rng([shape.sequences, shape.prompt_tokens])
    prompts = random.integers(vocab_size, size=(shape.sequences, shape.prompt_tokens))
    # The second token warms decoding up.
    prefill_rate = prompts.size / sample(prompts, 2)
    others = tuple(map(shape.label, against))
    yield Figure(workload, _prefill(shape.label(by)), RATE, [prefill_rate], tuple(map(_prefill, others)))
    steps_s = []
    for _ in range(laps):
        first_token_s = sample(prompts, 1)
        steps_s.append((sample(prompts, shape.new_tokens) - first_token_s) / (shape.new_tokens - 1))
    yield Figure(
        workload,
        shape.label(by),
        RATE,
        [shape.sequences / step_s for step_s in steps_s],
        against=others,
        step_ms=[1000 * step_s for step_s in steps_s],
    )


def _prefill(name: str) -> str:
    return f"{name}, prefill"

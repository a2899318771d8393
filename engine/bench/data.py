"""Makes seeded random tokens, which are the same for the server and for its baselines."""

from collections.abc import Iterator

import numpy as np
import tinker

from engine.bench.presets import TrainingShape
from engine.records.base import Array


def batches(shape: TrainingShape, vocab_size: int, tenant: int) -> Iterator[list[Array]]:
    """Yields batches, each with new lengths. A sequence has one token more than its length, for the last target."""
    random = np.random.default_rng(tenant)
    while True:
        lengths = random.integers(shape.shortest, shape.longest + 1, shape.sequences)
        yield [random.integers(vocab_size, size=length + 1) for length in lengths]


def token_count(batch: list[Array]) -> int:
    return sum(len(sequence) - 1 for sequence in batch)


def model_input(tokens: Array) -> tinker.ModelInput:
    return tinker.ModelInput.from_ints(tokens.tolist())


def datum(sequence: Array, **loss_inputs: Array) -> tinker.Datum:
    inputs = {"target_tokens": sequence[1:], **loss_inputs}
    return tinker.Datum(model_input(sequence[:-1]), {k: tinker.TensorData.from_numpy(v) for k, v in inputs.items()})


def supervised(batch: list[Array]) -> list[tinker.Datum]:
    return [datum(sequence, weights=np.ones(len(sequence) - 1, np.float32)) for sequence in batch]

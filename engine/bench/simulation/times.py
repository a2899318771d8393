"""Says how long an H100 takes for a pass of Qwen3.5-9B, from the figures in docs/reference/performance.md."""

import numpy as np

from engine.worker.batch.packed import Mode, PackedBatch

LAYERS = 32
# This speed of copies between the device and pinned host memory is assumed. It is that of PCIe 4, half of an H100's.
BUS_BYTES_A_SECOND = 25e9

# These are the steps of `ladder` by their number of sequences, less the prefill that it times with them.
_LADDER_SEQUENCES = (1, 8, 64, 256)
_LADDER_STEP_S = (6.93e-3, 7.71e-3, 9.52e-3, 16.4e-3)
# A step of `deep` takes this much longer for each token in the cache.
_CACHED_TOKEN_S = 11e-9
# Prefill takes this long for each token, and for each earlier token that it attends to. Together they give the
# measured rates at 30,000 and 100,000 tokens.
_PREFILL_TOKEN_S = 25.8e-6
_ATTENDED_TOKEN_S = 0.566e-9
# A forward and backward pass takes this long for each token that it computes in `turns`.
_TRAINED_TOKEN_S = 76.5e-6


def sampling_s(batch: PackedBatch) -> float:
    """Returns the time of a pass that decodes, prefills or does both."""
    assert batch.cache
    decodes = batch.lengths == 1
    sequences = int(decodes.sum())
    step_s = float(np.interp(sequences, _LADDER_SEQUENCES, _LADDER_STEP_S))
    step_s *= max(1, sequences / _LADDER_SEQUENCES[-1])
    cache_s = _CACHED_TOKEN_S * (batch.firsts - batch.cache.shared)[decodes].sum()
    lengths, firsts = batch.lengths[~decodes], batch.firsts[~decodes]
    prefill_s = _PREFILL_TOKEN_S * lengths.sum() + _ATTENDED_TOKEN_S * (lengths * (firsts + lengths / 2)).sum()
    # Prefill's arithmetic hides the reading of the weights, which is all that a step of one sequence does.
    return float(step_s + cache_s + max(0, prefill_s - _LADDER_STEP_S[0]))


def training_s(tokens: int, mode: Mode) -> float:
    """Returns the time of a training pass that computes so many tokens."""
    return max(_LADDER_STEP_S[0], tokens * (_TRAINED_TOKEN_S if mode is Mode.TRAIN else _PREFILL_TOKEN_S))

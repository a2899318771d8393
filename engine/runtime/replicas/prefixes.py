"""Remembers which replicas have been sent which prefixes, as a guess at what their prefix caches hold.

A wrong guess costs a prefill, and never changes a result. So nothing is asked of the replicas, and of a sequence's
prefixes only a few are kept: those near its start, which other prompts share, and near its end, where the next turn
goes on.
"""

from typing import NamedTuple

import numpy as np

from engine.records.base import Array

BLOCK_TOKENS = 16

# The index forgets the prefixes that have not been used while this many to twice as many others were.
_GENERATION = 1 << 17
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=BLOCK_TOKENS, dtype=np.uint64) | np.uint64(1)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def prefix_keys(scope: int, tokens: Array) -> list[int]:
    """Returns a hash of each prefix that ends with a whole block, starting with the empty one.

    `scope` is a hash of all that a cached prefix must have in common besides its tokens.
    """
    blocks = len(tokens) // BLOCK_TOKENS
    hashes: Array = np.zeros(blocks + 1, np.uint64)
    hashes[1:] = tokens[: blocks * BLOCK_TOKENS].reshape(blocks, BLOCK_TOKENS).astype(np.uint64) @ _WEIGHTS
    # Each block's hash is mixed with its position, so that a running sum depends on their order.
    hashes = (hashes + np.arange(blocks + 1, dtype=np.uint64) + np.uint64(scope % 2**64)) * _MIXER
    hashes ^= hashes >> np.uint64(32)
    keys: list[int] = np.cumsum(hashes * _MIXER).tolist()
    return keys


def whole_key(keys: list[int], tokens: Array) -> int:
    """Returns a hash of all the tokens, given their `prefix_keys`."""
    return hash((keys[-1], tokens[(len(keys) - 1) * BLOCK_TOKENS :].tobytes()))


class PrefixMatch(NamedTuple):
    """The longest known prefix of a prompt. Bit `i` of `replicas` is set if replica `i` has it."""

    tokens: int
    replicas: int


class PrefixIndex:
    def __init__(self) -> None:
        # Each key is mapped to the bits of the replicas that have its prefix.
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def match(self, keys: list[int], among: int) -> PrefixMatch:
        """Returns the longest prefix that one of the replicas whose bits are set in `among` has."""
        recent, older = self._recent, self._older
        for blocks in range(len(keys) - 1, -1, -1):
            if replicas := (recent.get(keys[blocks]) or older.get(keys[blocks], 0)) & among:
                return PrefixMatch(blocks * BLOCK_TOKENS, replicas)
        return PrefixMatch(0, 0)

    def add(self, keys: list[int], replica: int) -> None:
        if len(self._recent) >= _GENERATION:
            self._recent, self._older = {}, self._recent
        last = len(keys) - 1
        powers = [1 << power for power in range(last.bit_length())]
        for blocks in {0, last, *powers, *(last - power for power in powers)}:
            key = keys[blocks]
            self._recent[key] = (self._recent.get(key) or self._older.get(key, 0)) | 1 << replica

    def forget(self, replica: int) -> None:
        others = ~(1 << replica)
        self._recent, self._older = (
            {key: bits & others for key, bits in generation.items() if bits & others}
            for generation in (self._recent, self._older)
        )

"""Keeps transposed copies of FP8 weights in spare memory, so that backward passes need not make them."""

from collections.abc import Iterable

from engine.worker.kernels.base_weight import BaseWeight, TransposingWeight
from engine.worker.memory.budget import Cost


class KeptTransposes:
    """A consumer of the memory budget that gives way to all others. The copies change no result."""

    def __init__(self, weights: Iterable[BaseWeight]) -> None:
        self._absent: list[TransposingWeight] = [each for each in weights if isinstance(each, TransposingWeight)]
        self._kept: list[TransposingWeight] = []
        self.device_bytes = 0

    def grow(self, spare_bytes: float) -> None:
        """Makes as many further copies as fit in `spare_bytes`."""
        while self._absent and (weight := self._absent[-1]).transpose_bytes <= spare_bytes:
            weight.kept_transpose = weight.transpose()
            self._kept.append(self._absent.pop())
            self.device_bytes += weight.transpose_bytes
            spare_bytes -= weight.transpose_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.NOTHING or not self._kept:
            return False
        weight = self._kept.pop()
        weight.kept_transpose = None
        self._absent.append(weight)
        self.device_bytes -= weight.transpose_bytes
        return True

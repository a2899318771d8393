"""Quantized weights on a GPU. They are unpacked within the matmul for few rows, and into scratch memory for many."""

from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.quantized import Quantized, scratch_shape
from engine.worker.kernels.triton.matmul import EXPERT_TILE_FIELDS, UnsplitWeight
from engine.worker.kernels.triton.quantized_matmul import matmul
from engine.worker.kernels.triton.tiled import Tiled
from engine.worker.kernels.triton.unpacking import unpack_into, unpacked

_TILES_AT_ONCE = 1024


class Scratch:
    """The one buffer into which all of a model's weights are unpacked, each just before its matmul.

    It grows only while the model loads, so CUDA graphs can count on its address.
    """

    def __init__(self, dtype: torch.dtype, where: torch.device) -> None:
        self.values = torch.empty(0, dtype=dtype, device=where)

    def reserve(self, shape: torch.Size) -> None:
        if len(self.values) < shape.numel():
            self.values = self.values.new_empty(0)
            self.values = self.values.new_empty(shape.numel())


class TiledWeight:
    """A quantized weight that uses Triton for up to `most_rows` rows, and cuBLAS for more, with the same bits.

    `tail` has further outputs that are not quantized, as checkpoints leave a gated delta net's gates.
    """

    def __init__(self, values: Quantized, tail: Tensor | None, most_plain_rows: float, scratch: Scratch) -> None:
        # Unpacking a matrix takes as long as multiplying some hundreds of rows by it, so cuBLAS pays only later.
        self.most_rows = 2 * most_plain_rows
        self.tiled = Tiled.of(values)
        self._tail = None if tail is None else tail.contiguous()
        self.shape = torch.Size([values.shape[0] + (0 if tail is None else len(tail)), values.shape[1]])
        self._scratch = scratch
        scratch.reserve(self.shape)

    def matmul(self, x: Tensor) -> Tensor:
        if len(x) <= self.most_rows:
            return matmul(x, self.tiled, self._tail)
        return x @ self._unpacked(self._scratch.values).T

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        # Its sums run across the groups, and across the threads that unpack them.
        return UnsplitWeight(self._unpacked(self._scratch.values), self.most_rows).transposed_matmul(dy)

    def dequantized(self) -> Tensor:
        return self._unpacked(self._scratch.values.new_empty(self.shape.numel()))

    def _unpacked(self, buffer: Tensor) -> Tensor:
        values = buffer[: self.shape.numel()].view(self.shape)
        unpack_into(buffer, self.tiled)
        if self._tail is not None:
            values[-len(self._tail) :] = self._tail
        return values


class TiledExperts:
    """The quantized matrices of all experts. A forward pass of any size reads the codes themselves."""

    def __init__(self, values: Quantized, bias: Tensor | None, scratch: Scratch) -> None:
        self.tiled = Tiled.of(values)
        self.bias = bias
        self._scratch = scratch
        shape = scratch_shape(values.shape)
        self._experts_at_once = shape[0]
        scratch.reserve(shape)

    def dequantized(self) -> Tensor:
        return unpacked(self.tiled, self._scratch.values.dtype)

    def by_expert(self) -> Callable[[int], Tensor]:
        return lambda at: unpacked(self.tiled[at : at + 1], self._scratch.values.dtype)[0]

    def unpacked_in_turn(self, tiles: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields some experts' matrices and the table of their tiles. The next ones overwrite the matrices."""
        experts, count = self.tiled.shape[0], self._experts_at_once
        for first in range(0, experts, count):
            own = tiles
            if count < experts:
                own = torch.empty_like(tiles)
                _select_tiles[(1,)](tiles, own, first, first + count, EXPERT_TILE_FIELDS, _TILES_AT_ONCE)
            yield unpack_into(self._scratch.values, self.tiled[first : first + count]), own


@triton.jit(do_not_specialize=["first", "end"])
def _select_tiles(
    tiles: tl.tensor, out: tl.tensor, first: tl.tensor, end: tl.tensor, FIELDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes the counted table of the tiles whose experts lie from `first` up to `end`, numbering those from zero."""
    count = tl.load(tiles).to(tl.int32)
    selected = 0
    for at in range(0, count, BLOCK):
        indices = at + tl.arange(0, BLOCK)
        tile = tiles + 1 + FIELDS * indices
        expert = tl.load(tile + 2, indices < count, -1)
        wanted = (expert >= first) & (expert < end)
        place = out + 1 + FIELDS * (selected + tl.cumsum(wanted.to(tl.int32), 0) - 1)
        tl.store(place, tl.load(tile, wanted), wanted)
        tl.store(place + 1, tl.load(tile + 1, wanted), wanted)
        tl.store(place + 2, expert - first, wanted)
        selected += tl.sum(wanted.to(tl.int32))
    tl.store(out, selected)

"""Launches the LoRA kernels, forward and backward."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from engine.worker.batch.packed import Segment
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.interface import Tables
from engine.worker.kernels.lora import LoraBatch, LoraFactor
from engine.worker.kernels.specs import Activation
from engine.worker.kernels.triton import gated, lora_matmuls, lora_tiles, rows
from engine.worker.kernels.triton.cublas_check import CheckedWeight
from engine.worker.kernels.triton.lora_tables import LoraTables, cut_slices, shrink_columns, upload_tables, whole_slices
from engine.worker.kernels.triton.sizes import MOST_PROGRAMS, SHARED_MEMORY_BYTES, cdiv, next_power_of_2

T = TypeVar("T")
U = TypeVar("U")

# A tile has one of these numbers of rows. The smaller suits decoding, where an adapter has few rows.
MANY_ROWS, FEW_ROWS = 64, 16
_RANK_BLOCK = lora_tiles.RANK_BLOCK.value
_SHRINK = {MANY_ROWS: {"STEP": 128, "num_stages": 3}, FEW_ROWS: {"STEP": 256, "num_stages": 4}}
_SUM = {MANY_ROWS: {"AT_ONCE": 12, "num_warps": 16}, FEW_ROWS: {"AT_ONCE": 4}}
_EXPAND = {MANY_ROWS: {"COLUMNS": 64, "STAGES": 3}, FEW_ROWS: {"COLUMNS": 128, "STAGES": 1}}
_GATED = {"COLUMNS": 64, "STAGES": 3}
# A backward pass takes these where the wider blocks would not fit in the registers or in shared memory.
_NARROW_GATED = {"COLUMNS": 32, "STAGES": 3}
_GATED_BACKWARD_BYTES = 104 << 10
# From this width on, a program for each block would run in several waves, and keep the next matmul from starting early.
_WIDE_MLP = 8192
_ACCUMULATE_COLUMNS = 64
# This many programs keep a large GPU evenly busy.
_ENOUGH_PROGRAMS = 1024
# With fewer rows the GPU has room for `accumulate` beside the base matmul, so a side stream hides more of it.
_BUSY_ROWS = 512


class TiledLora(LoraBatch):
    """A `LoraBatch` that cuts each segment into tiles of rows, so that one launch serves all adapters."""

    def __init__(self, segments: Sequence[Segment], tables: LoraTables, width: int) -> None:
        super().__init__(segments)
        self.tables, self.width = tables, width

    @classmethod
    def over(
        cls, segments: Sequence[Segment], rows: int, tile_rows: int, tables: Tables, max_rank: int, arrivals: Tensor
    ) -> "TiledLora":
        """Returns the batch for these segments, whose tables it uploads. `rows` includes any padding."""
        rank = max_rank if tables.is_static else max(weights.spec.rank if weights else 0 for _, _, weights in segments)
        # `activate` writes the first block of ranks even where there is no adapter.
        width = max(cdiv(rank, _RANK_BLOCK), 1) * _RANK_BLOCK
        return cls(segments, upload_tables(segments, rows, tile_rows, tables, arrivals), width)

    def project(self, x: Tensor, weight: BaseWeight | None, a: LoraFactor | None) -> tuple[Tensor, Tensor]:
        is_unsplit = isinstance(weight, CheckedWeight) and len(x) <= weight.most_rows
        if not (weight and a and is_unsplit and self.tables.tile_rows == FEW_ROWS) or torch.is_grad_enabled():
            return super().project(x, weight, a)
        # These are allocated before the base matmul. They are written while it runs, so they must not reuse memory that
        # it frees.
        slices = cut_slices(a, None, x.device)
        partials = self.new_partials(x, a)
        sums = x.new_empty(len(x), a.parts, self.width) if len(slices.table) > a.parts else None
        y = weight.matmul(x)
        lora_matmuls.shrink_overlapped[len(slices.table), self._programs](
            x,
            x.stride(0),
            partials,
            sums,
            self.tables.arrivals,
            a.parts,
            self.width,
            self.tables.tiles,
            self.tables.adapters,
            lora_tiles.values_field(a.section),
            slices.table,
            slices.edges,
            slices.align,
            FEW_ROWS,
            **_SHRINK[FEW_ROWS],
        )
        return y, partials if sums is None else sums

    def shrink(self, x: Tensor, factor: LoraFactor) -> Tensor:
        return self.finish_shrink(x, factor, self.new_partials(x, factor), first_rank=0)

    def new_partials(self, x: Tensor, factor: LoraFactor) -> Tensor:
        """Returns a buffer for each slice's sum. If every part has only one slice, that is `lora_hidden` itself."""
        count = len(cut_slices(factor, None, x.device).table)
        return x.new_empty(len(x), count, self.width, dtype=torch.float32 if count > factor.parts else x.dtype)

    def finish_shrink(
        self, x: Tensor, factor: LoraFactor, partials: Tensor, first_rank: int = _RANK_BLOCK, overlaps: bool = False
    ) -> Tensor:
        """Fills `partials` from `first_rank` on, and returns `lora_hidden`, which is their sum over each part.

        `overlaps` says that the last kernel was `accumulate`, which this one need not wait for.
        """
        slices = cut_slices(factor, None, x.device)
        rows = self.tables.tile_rows
        field = lora_tiles.values_field(factor.section)
        if first_rank < self.width:
            # Every part's A meets the same columns, so one program can read them for all the parts.
            together = 1 if factor.is_b or rows == FEW_ROWS else factor.parts
            blocks = _SHRINK[rows] | ({"STEP": 64} if together > 2 else {})
            lora_matmuls.shrink[len(slices.table) // together, self._programs](
                x,
                x.stride(0),
                partials,
                self.width,
                self.tables.tiles,
                self.tables.adapters,
                field,
                cut_slices(factor, None, x.device, by_column=together > 1).table,
                factor.is_b,
                slices.align,
                first_rank,
                overlaps,
                together,
                rows,
                **blocks,
            )
        if len(slices.table) == factor.parts:
            return partials
        out = x.new_empty(len(x), factor.parts, self.width)
        lora_matmuls.sum_slices[factor.parts, self._programs](
            partials,
            out,
            self.width,
            self.tables.tiles,
            self.tables.adapters,
            field,
            slices.edges,
            rows,
            **_SUM[rows],
        )
        return out

    def expand(
        self, y: Tensor, lora_hidden: Tensor, factor: LoraFactor, residual: Tensor | None = None, overlaps: bool = False
    ) -> Tensor:
        slices = cut_slices(factor, None, y.device, by_column=not factor.is_b)
        rows = self.tables.tile_rows
        summed = 1 if factor.is_b else factor.parts
        ranges = len(slices.table) // summed
        splits = self._splits(ranges, cdiv(slices.widest, _EXPAND[rows]["COLUMNS"]))
        lora_matmuls.expand[splits, ranges, self._programs](
            y,
            residual,
            y.stride(0),
            lora_hidden,
            factor.parts,
            self.width,
            self.tables.tiles,
            self.tables.adapters,
            lora_tiles.values_field(factor.section),
            slices.table,
            factor.is_b,
            slices.align,
            overlaps,
            summed,
            rows,
            **_EXPAND[rows],
        )
        return y

    def accumulate(self, lora_hidden: Tensor, x: Tensor, factor: LoraFactor) -> None:
        slices = cut_slices(factor, _ACCUMULATE_COLUMNS, x.device, by_column=not factor.is_b)
        tables = self.tables
        is_wide = len(slices.table) > _ENOUGH_PROGRAMS // 8
        is_crowded = len(slices.table) * tables.range_programs > _ENOUGH_PROGRAMS // 4
        lora_matmuls.accumulate[len(slices.table), len(tables.edges), tables.range_programs](
            x,
            x.stride(0),
            lora_hidden,
            factor.parts,
            self.width,
            tables.adapter_ranges,
            tables.edges,
            tables.edges.stride(0),
            tables.first_expert,
            tables.adapters,
            lora_tiles.gradient_field(factor.section),
            slices.table,
            factor.is_b,
            slices.align,
            _ACCUMULATE_COLUMNS,
            STEP=64 if factor.has_experts or is_crowded else 128,
            num_stages=2 if factor.has_experts else 3 if is_crowded or is_wide else 4,
            enable_fp_fusion=False,
        )

    def backward_b(self, dy: Tensor, lora_hidden: Tensor, b: LoraFactor) -> Tensor:
        if len(dy) < _BUSY_ROWS:
            return super().backward_b(dy, lora_hidden, b)
        self.accumulate(lora_hidden, dy, b)
        return self.finish_shrink(dy, b, self.new_partials(dy, b), first_rank=0, overlaps=True)

    def backward_a(self, base_term: Callable[[], Tensor], d_hidden: Tensor, x: Tensor, a: LoraFactor) -> Tensor:
        if len(x) < _BUSY_ROWS:
            return super().backward_a(base_term, d_hidden, x, a)
        dx = base_term()
        self.accumulate(d_hidden, x, a)
        return self.expand(dx, d_hidden, a, overlaps=True)

    def overlap(self, main: Callable[[], T], side: Callable[[], U]) -> tuple[T, U]:
        # Outside a graph, switching streams costs the host more than it saves the device.
        if torch.is_grad_enabled() or not (self.tables.tiles.is_cuda and torch.cuda.is_current_stream_capturing()):
            # The side's input is still in the L2 cache before `main`, as is `main`'s result for the next kernel.
            second = side()
            return main(), second
        current = torch.cuda.current_stream()
        other = _side_stream()
        other.wait_stream(current)
        try:
            with torch.cuda.stream(other):
                second = side()
            return main(), second
        finally:
            # A capture that has run out of memory can end cleanly only if its streams have been joined.
            current.wait_stream(other)

    def activate(
        self,
        gate_up: Tensor,
        lora_hidden: Tensor,
        factors: tuple[LoraFactor, LoraFactor],
        activation: Activation,
        row_scales: Tensor | None = None,
        keeps_little: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if not activation.has_gate:
            return rows.SquaredRelu.apply(self.add_update(gate_up, lora_hidden, factors[0]), row_scales), None
        if torch.is_grad_enabled():
            return _Activate.apply(gate_up, lora_hidden, row_scales, self, factors, activation, keeps_little)  # type: ignore[no-any-return]
        inner = gate_up.new_empty(len(gate_up), factors[1].width)
        # With few rows the columns are split finer than a shrink's, so the shrink runs later, beside the next matmul.
        partials = self.new_partials(inner, factors[1]) if self.tables.tile_rows == MANY_ROWS else None
        self.launch_gated(gate_up, lora_hidden, row_scales, inner, partials, factors, activation)
        return inner, None if partials is None else self.finish_shrink(inner, factors[1], partials)

    def launch_gated(
        self,
        gate_up: Tensor,
        lora_hidden: Tensor,
        row_scales: Tensor | None,
        inner: Tensor | None,
        partials: Tensor | None,
        factors: tuple[LoraFactor, LoraFactor],
        activation: Activation,
        d_inner: Tensor | None = None,
        d_down_hidden: Tensor | None = None,
        d_gate_up: Tensor | None = None,
        d_row_scales: Tensor | None = None,
    ) -> None:
        """Launches `gated.activate`, which runs backward if it is given the gradients."""
        width = factors[1].width
        rows = self.tables.tile_rows
        slices = whole_slices(factors, self.tables.tiles.device)
        has_room = row_scales is None and SHARED_MEMORY_BYTES >= _GATED_BACKWARD_BYTES
        blocks = _GATED if d_gate_up is None or has_room else _NARROW_GATED
        program_width = shrink_columns(width)
        if rows == FEW_ROWS:
            least_width = blocks["COLUMNS"] * (2 if width >= _WIDE_MLP else 1)
            program_width //= self._splits(cdiv(width, program_width), program_width // least_width)
        if program_width == blocks["COLUMNS"]:
            blocks = blocks | {"STAGES": 1}
        gated.activate[cdiv(width, program_width), self._programs](
            gate_up,
            lora_hidden,
            row_scales,
            inner,
            partials,
            d_inner,
            d_down_hidden,
            d_gate_up,
            d_row_scales,
            width,
            program_width,
            self.width,
            self.tables.tiles,
            self.tables.adapters,
            lora_tiles.values_field(factors[0].section),
            slices.table,
            activation,
            slices.align,
            rows,
            **blocks,
            enable_fp_fusion=False,
        )

    def _splits(self, ranges: int, most: int) -> int:
        """Returns how many programs share a range of a tile's columns."""
        return min(most, next_power_of_2(cdiv(_ENOUGH_PROGRAMS, ranges * self._programs)))

    @property
    def _programs(self) -> int:
        return min(self.tables.tile_programs, MOST_PROGRAMS)


class _Activate(Function):
    @staticmethod
    def forward(
        ctx: Any,
        gate_up: Tensor,
        lora_hidden: Tensor,
        row_scales: Tensor | None,
        lora: TiledLora,
        factors: tuple[LoraFactor, LoraFactor],
        activation: Activation,
        keeps_little: bool,
    ) -> tuple[Tensor, Tensor | None]:
        inner, down_hidden = lora.activate(gate_up, lora_hidden, factors, activation, row_scales)
        ctx.lora = lora
        ctx.factors = factors
        ctx.activation = activation
        ctx.save_for_backward(gate_up, lora_hidden, row_scales, None if keeps_little else inner)
        return inner, down_hidden

    @staticmethod
    def backward(ctx: Any, d_inner: Tensor, d_down_hidden: Tensor) -> tuple[Tensor | None, ...]:
        lora = ctx.lora
        b, a = ctx.factors
        gate_up, lora_hidden, row_scales, kept_inner = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        d_down_hidden = d_down_hidden.contiguous()
        partials = lora.new_partials(d_gate_up, b)
        terms = None if row_scales is None else row_scales.new_empty(len(gate_up), partials.shape[1] // 2)
        d_inner = d_inner.contiguous()
        inner = None
        if kept_inner is None:
            inner = torch.empty_like(d_inner)
        else:
            lora.accumulate(d_down_hidden, kept_inner, a)
        lora.launch_gated(
            gate_up,
            lora_hidden,
            row_scales,
            inner,
            partials,
            ctx.factors,
            ctx.activation,
            d_inner=d_inner,
            d_down_hidden=d_down_hidden,
            d_gate_up=d_gate_up,
            d_row_scales=terms,
        )
        if inner is not None:
            lora.accumulate(d_down_hidden, inner, a)
        lora.accumulate(lora_hidden, d_gate_up, b)
        d_hidden = lora.finish_shrink(d_gate_up, b, partials, overlaps=True)
        if ctx.activation.interleaved:
            d_gate_up = rows.interleave(d_gate_up)
        return d_gate_up, d_hidden, None if terms is None else rows.row_sums(terms), None, None, None, None


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()

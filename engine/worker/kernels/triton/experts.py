"""Groups tokens by expert on the device, so that a mixture of experts runs inside a graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.autograd import LinearMap
from engine.worker.kernels.expert_weights import ExpertWeights, StackedExperts
from engine.worker.kernels.triton import fp8_experts, quantized_matmul
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.lora import FEW_ROWS, MANY_ROWS, TiledLora
from engine.worker.kernels.triton.lora_tiles import TILE_FIELDS
from engine.worker.kernels.triton.matmul import EXPERT_TILE_FIELDS, grouped_matmul
from engine.worker.kernels.triton.quantized_weights import TiledExperts
from engine.worker.kernels.triton.sizes import IS_HOPPER, cdiv, next_power_of_2

_SORT = {MANY_ROWS: {"TOKENS": 256, "num_warps": 4}, FEW_ROWS: {"TOKENS": 32, "num_warps": 1}}
_MOST_TILE_PROGRAMS = 2048
_DISPATCH_ROWS, _DISPATCH_COLUMNS = 32, 128


@triton.jit
def _matches(
    chosen: tl.tensor, tokens: tl.tensor, end: tl.tensor, expert: tl.tensor, CHOICES: tl.constexpr, WIDE: tl.constexpr
) -> tuple:
    """Returns whether each token of a block chose the expert, and which of its choices that was."""
    choices = tl.arange(0, WIDE)[None, :]
    found = tl.load(chosen + tokens[:, None] * CHOICES + choices, (tokens[:, None] < end) & (choices < CHOICES), -1)
    choice = tl.max(tl.where(found == expert, choices, -1), 1)
    return choice >= 0, choice


@launched_early
@triton.jit(do_not_specialize=["pairs", "first_expert", "edges_stride"])
def _sort(
    chosen: tl.tensor,
    pairs: tl.tensor,
    adapter_ranges: tl.tensor,
    segment_edges: tl.tensor,
    first_expert: tl.tensor,
    totals: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    edges: tl.tensor,
    edges_stride: tl.tensor,
    lora_tiles: tl.tensor,
    tiles: tl.tensor,
    PLACES: tl.constexpr,
    LORA_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Sorts the pairs by expert, as a counting sort in two launches. The grid is (experts,).

    The first launch fills `totals` with each expert's numbers of pairs and of LoRA tiles, and marks every pair as being
    in no tile. The second, with PLACES, writes `order`, its inverse `places`, the `edges` of each expert's segments,
    and two counted tables: `lora_tiles` of (start, end, segment, expert), and `tiles` of (start, end, expert).
    """
    await_inputs()
    own = tl.program_id(0)
    pair = 0
    lora_tile = 0
    # The last range of segments ends at the number of segments.
    segments = tl.load(adapter_ranges + 2 * tl.load(adapter_ranges)).to(tl.int32)
    if PLACES:
        others = tl.arange(0, EXPERTS)
        counts = tl.load(totals + 2 * others, others < own, 0)
        pair = tl.sum(counts)
        lora_tile = tl.sum(tl.load(totals + 2 * others + 1, others < own, 0))
        tile = tl.sum((counts + TILE_ROWS - 1) // TILE_ROWS)
        first_pair = pair
        tl.store(edges + own * edges_stride, pair)
    for segment in range(segments):
        end = tl.load(segment_edges + segment + 1).to(tl.int32)
        start = pair
        for at in range(tl.load(segment_edges + segment).to(tl.int32), end, TOKENS):
            tokens = at + tl.arange(0, TOKENS)
            hits, choice = _matches(chosen, tokens, end, first_expert + own, CHOICES, WIDE)
            if PLACES:
                place = pair + tl.cumsum(hits.to(tl.int32), 0) - 1
                flat = tokens * CHOICES + choice
                tl.store(order + place, flat, hits)
                tl.store(places + flat, place, hits)
            pair += tl.sum(hits.to(tl.int32))
        if PLACES:
            tl.store(edges + own * edges_stride + segment + 1, pair)
            for first in range(start, pair, LORA_ROWS):
                row = lora_tiles + 1 + 4 * (lora_tile + (first - start) // LORA_ROWS)
                tl.store(row, first)
                tl.store(row + 1, tl.minimum(first + LORA_ROWS, pair))
                tl.store(row + 2, segment)
                tl.store(row + 3, first_expert + own)
        lora_tile += (pair - start + LORA_ROWS - 1) // LORA_ROWS
    if PLACES:
        for first in range(first_pair, pair, TILE_ROWS):
            tl.store(tiles + 1 + 3 * tile, first)
            tl.store(tiles + 2 + 3 * tile, tl.minimum(first + TILE_ROWS, pair))
            tl.store(tiles + 3 + 3 * tile, own)
            tile += 1
        if own == tl.num_programs(0) - 1:
            tl.store(lora_tiles, lora_tile)
            tl.store(tiles, tile)
    else:
        tl.store(totals + 2 * own, pair)
        tl.store(totals + 2 * own + 1, lora_tile)
        for at in range(own * TOKENS, pairs, tl.num_programs(0) * TOKENS):
            offsets = at + tl.arange(0, TOKENS)
            tl.store(order + offsets, 0, offsets < pairs)
            tl.store(places + offsets, -1, offsets < pairs)


@triton.jit(do_not_specialize=["count"])
def _dispatch(
    x: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copies each pair's row. `index_select` launches a program for every row, which is slow for LoRA's short ones."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < width)
    own = tl.load(sources + rows, rows < count, 0)
    tl.store(out + rows * width + columns, tl.load(x + own * width + columns, inside), inside)


@launched_early
@triton.jit
def _combine(
    pairs: tl.tensor, places: tl.tensor, out: tl.tensor, width: tl.tensor, CHOICES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice)
        total += tl.load(pairs + place * width + columns, (columns < width) & (place >= 0), 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


class SortedGroups:
    """The `ExpertGroups` of the Triton kernels, which have a row for every choice.

    The choices of padding and those of other ranks' experts come last, and are in no tile.
    """

    def __init__(self, chosen: Tensor, experts: range, lora: TiledLora) -> None:
        rows, self._choices = chosen.shape
        pairs = chosen.numel()
        count = len(experts)
        tables = lora.tables
        segments = min(rows, tables.edges.shape[1] - 1)
        self._tile_rows = 128 if pairs > 48 * count else 64
        self._order = chosen.new_empty(pairs)
        self._places = chosen.new_empty(pairs)
        self._tiles = chosen.new_empty(1 + EXPERT_TILE_FIELDS * min(pairs, pairs // self._tile_rows + count))
        most_lora_tiles = min(pairs, pairs // tables.tile_rows + count * segments)
        edges = chosen.new_empty(count, segments + 1)
        lora_tiles = chosen.new_empty(1 + TILE_FIELDS * most_lora_tiles)
        totals = chosen.new_empty(count, 2, dtype=torch.int32)
        for places in (False, True):
            _sort[(count,)](
                chosen,
                pairs,
                tables.adapter_ranges,
                tables.edges,
                experts.start,
                totals,
                self._order,
                self._places,
                edges,
                segments + 1,
                lora_tiles,
                self._tiles,
                places,
                tables.tile_rows,
                self._tile_rows,
                next_power_of_2(count),
                self._choices,
                next_power_of_2(self._choices),
                **_SORT[tables.tile_rows],
            )
        # torch computes this, and its kernel waits for the sort, so later kernels may read the tiles early.
        self._sources = self._order // self._choices
        programs = min(most_lora_tiles, pairs // tables.tile_rows + count * tables.range_programs, _MOST_TILE_PROGRAMS)
        # The experts alone give `accumulate` enough programs, and a graph's spare ones would only be in their way.
        over_pairs = tables._replace(
            range_programs=1, tiles=lora_tiles, tile_programs=programs, edges=edges, first_expert=experts.start
        )
        self.lora = TiledLora(lora.segments, over_pairs, lora.width)

    def sort(self, by_choice: Tensor) -> Tensor:
        def unsort(by_pair: Tensor) -> Tensor:
            return torch.where(self._places >= 0, by_pair[self._places], 0)

        return LinearMap.of(by_choice.flatten(), lambda flat: flat[self._order], unsort)

    def dispatch(self, x: Tensor) -> Tensor:
        return LinearMap.of(x, self._dispatch, self._combine)

    def combine(self, pairs: Tensor) -> Tensor:
        return LinearMap.of(pairs, self._combine, self._dispatch)

    def dispatch_matmul(self, x: Tensor, weights: ExpertWeights) -> Tensor:
        return LinearMap.of(
            x,
            lambda x: self._matmul(x, self._sources, weights),
            lambda dy: self._combine(self._transposed_matmul(dy, None, weights)),
        )

    def combine_matmul(self, pairs: Tensor, weights: ExpertWeights, stand_in: Tensor | None = None) -> Tensor:
        return LinearMap.of(
            pairs,
            lambda pairs: self._combine(self._matmul(pairs, None, weights)) if stand_in is None else stand_in,
            lambda dy: self._transposed_matmul(dy, self._sources, weights),
        )

    def _matmul(self, x: Tensor, sources: Tensor | None, weights: ExpertWeights) -> Tensor:
        if isinstance(weights, TiledExperts):
            return quantized_matmul.grouped_matmul(
                x, sources, weights.tiled, weights.bias, self._tiles, self._tile_rows
            )
        assert isinstance(weights, StackedExperts)
        return self._stacked_matmul(x, sources, weights.values, (weights.scales, weights.bias))

    def _transposed_matmul(self, dy: Tensor, sources: Tensor | None, weights: ExpertWeights) -> Tensor:
        if isinstance(weights, TiledExperts):
            dx = dy.new_empty(len(self._order), weights.tiled.inputs)
            for values, tiles in weights.unpacked_in_turn(self._tiles):
                grouped_matmul(dy, sources, values.mT, (None, None), tiles, self._tile_rows, dx)
            return dx
        assert isinstance(weights, StackedExperts)
        return self._stacked_matmul(dy, sources, weights.values.mT, (weights.scales, None))

    def _stacked_matmul(
        self, x: Tensor, sources: Tensor | None, values: Tensor, epilogue: tuple[Tensor | None, Tensor | None]
    ) -> Tensor:
        if IS_HOPPER and fp8_experts.suits(values, self._tile_rows):
            return fp8_experts.grouped_matmul(x, sources, values, epilogue, self._tiles)
        return grouped_matmul(x, sources, values, epilogue, self._tiles, self._tile_rows)

    def _dispatch(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(self._sources), *x.shape[1:])
        count, width = len(out), out.stride(0)
        grid = cdiv(count, _DISPATCH_ROWS), cdiv(width, _DISPATCH_COLUMNS)
        _dispatch[grid](x, self._sources, out, count, width, _DISPATCH_ROWS, _DISPATCH_COLUMNS)
        return out

    def _combine(self, pairs: Tensor) -> Tensor:
        out = pairs.new_empty(len(pairs) // self._choices, *pairs.shape[1:])
        width = pairs.stride(0)
        _combine[len(out), cdiv(width, 1024)](
            pairs,
            self._places,
            out,
            width,
            self._choices,
            1024,
        )
        return out

"""Divides a batch's attention among the programs of a GPU.

A query's keys are summed in splits of SPLIT_TOKENS that start at fixed positions, and the splits are merged from left
to right. One program can therefore take all of a query's splits, or many programs one each, and the result has the
same bits. That lets a single long sequence use the whole GPU, and lets sequences that share a prompt read it once.
"""

from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.worker.batch.packed import Mode, PackedBatch
from engine.worker.kernels.tables import cut

SPLIT_TOKENS = 512
# The kernel can pause within a split at any multiple of this.
STEP_TOKENS = 64
# Sharing fewer keys saves less time than a further launch takes.
_FEWEST_SAVED_TOKENS = 2048
# With more partial results than this, the merge kernel is quicker.
_MOST_MERGED_IN_PASSING = 8
_FEWEST_SHARED_TOKENS = 128
NO_PARTIALS = -1
NO_SHARING = np.empty((0, 3), np.int64)


class QueryTiles(NamedTuple):
    """Consecutive rows that read the same keys. Each field is a column of the table that the kernels read."""

    first_rows: Array
    row_counts: Array
    # This is the position of the tile's first row.
    positions: Array
    # This is where the tile's page table starts.
    page_tables: Array
    # The tile reads the keys from `begins` up to `ends`.
    begins: Array
    ends: Array
    # This is where its first row stands in `PartialResults`, or NO_PARTIALS.
    entries: Array
    # This many of its rows' partial results cover keys before its own.
    ordinals: Array
    # The tile either writes its rows' output, or leaves one more partial result.
    finishes: Array

    def take(self, chosen: Array) -> "QueryTiles":
        return QueryTiles(*(column[chosen] for column in self))


class PartialResults(NamedTuple):
    """The rows whose keys are read by more than one tile."""

    rows: Array
    # This is where a row's partial results start in the buffer.
    starts: Array
    # The merge kernel takes this many, which is none if a tile finishes the row.
    counts: Array


class AttentionWork(NamedTuple):
    """A batch's tiles, after they have been cut for the GPU."""

    # These read the keys that several sequences share, and must run first.
    prompts: QueryTiles
    tiles: QueryTiles
    partials: PartialResults
    # The buffer must have room for this many partial results.
    partial_count: int


def whole_tiles(batch: PackedBatch, table_starts: Array, tile_tokens: int, window: int) -> QueryTiles:
    """Cuts the spans into tiles that each read all the keys that they can see."""
    spans, within = cut(batch.lengths, tile_tokens)
    positions, counts = batch.firsts[spans] + within, np.minimum(batch.lengths[spans] - within, tile_tokens)
    return QueryTiles(
        first_rows=batch.starts[spans] + within,
        row_counts=counts,
        positions=positions,
        page_tables=table_starts[spans],
        begins=np.maximum(positions - window + 1, 0),
        ends=positions + counts,
        entries=np.full_like(spans, NO_PARTIALS),
        ordinals=np.zeros_like(spans),
        finishes=np.ones_like(spans),
    )


def shared_prompts(batch: PackedBatch, shared: Array, tiles: QueryTiles, most_rows: int) -> Array:
    """Finds the groups of neighbouring decoding tiles that start with the same pages.

    Each row of the result is a group's first tile, its number of tiles, and the number of keys that they share.
    """
    spans = batch.owners[tiles.first_rows]
    # A span's later tiles share all that precedes the span with its first.
    firsts = batch.firsts[spans]
    common = np.where(tiles.positions > firsts, firsts, shared[spans])
    decodes = (batch.lengths[spans] == 1) | (batch.mode is Mode.DECODE)
    followers = 1 + np.flatnonzero((common[1:] >= _FEWEST_SHARED_TOKENS) & decodes[1:] & decodes[:-1])
    lengths = common[followers] // STEP_TOKENS * STEP_TOKENS
    edges = [*tiles.first_rows.tolist(), len(batch.tokens)]
    sharing: list[tuple[int, int, int]] = []
    for tile, length in zip(followers.tolist(), lengths.tolist(), strict=True):
        first, count, least = sharing[-1] if sharing else (0, 0, 0)
        if not sharing or first + count < tile:
            # With the largest heads, a wide tile may have no room even for two.
            if edges[tile + 1] - edges[tile - 1] <= most_rows:
                sharing.append((tile - 1, 2, length))
        elif edges[tile + 1] - edges[first] <= most_rows and (count + 1) * length > count * least:
            sharing[-1] = first, count + 1, min(least, length)
    pays = sum((count - 1) * length for _, count, length in sharing) >= _FEWEST_SAVED_TOKENS
    return np.array(sharing, np.int64) if pays else NO_SHARING


def divide(tiles: QueryTiles, sharing: Array, programs: int, most_partials: int) -> AttentionWork:
    """Cuts the tiles until `programs` have about equal work, as far as there is room for their partial results.

    `sharing` is what `shared_prompts` returns. It is given up if the partial results fit in no other way.
    """
    splits = _splits(tiles)
    while len(sharing) or splits.max() * programs > splits.sum() + programs:
        work = _divide_among(tiles, sharing, programs)
        if work.partial_count <= most_partials:
            return work
        programs, sharing = (programs // 2, sharing) if programs > 1 else (1, sharing[:0])
    nothing = tiles.ends[:0]
    return AttentionWork(tiles.take(nothing), tiles, PartialResults(nothing, nothing, nothing), 0)


def _divide_among(tiles: QueryTiles, sharing: Array, programs: int) -> AttentionWork:
    firsts, sizes, lengths = sharing.T
    prompt_of, member = cut(sizes, 1)
    followers, begins = firsts[prompt_of] + member, tiles.begins.copy()
    begins[followers] = lengths[prompt_of]
    rows = (tiles.first_rows + tiles.row_counts)[firsts + sizes - 1] - tiles.first_rows[firsts]
    prompts = tiles.take(firsts)._replace(row_counts=rows, positions=lengths, ends=lengths, finishes=0 * sizes)
    tiles = tiles._replace(begins=begins)

    # A prompt that ends within a split leaves that split open, as a result of its own, for each sequence to carry on.
    is_open = lengths % SPLIT_TOKENS > 0
    prompt_pieces = np.maximum(_piece_counts(prompts, programs), 1 + (is_open & (lengths > SPLIT_TOKENS)))
    ordinals, pieces = np.zeros_like(begins), _piece_counts(tiles, programs)
    ordinals[followers] = (prompt_pieces - is_open)[prompt_of]
    is_merged = (pieces > 1) | (ordinals > _MOST_MERGED_IN_PASSING)
    # Only a row's first partial result may cover several splits, because the merge goes from left to right.
    pieces = np.where(is_merged & (ordinals > 0), _splits(tiles), pieces)

    has_partials = is_merged.copy()
    has_partials[followers] = True
    row_counts = tiles.row_counts * has_partials
    entries = np.where(has_partials, row_counts.cumsum() - row_counts, NO_PARTIALS)
    owners, within = cut(row_counts, 1)
    counts = (ordinals + pieces)[owners]
    return AttentionWork(
        _cut_into(prompts._replace(entries=entries[firsts]), prompt_pieces),
        _cut_into(tiles._replace(entries=entries, ordinals=ordinals, finishes=~is_merged), pieces),
        PartialResults(tiles.first_rows[owners] + within, counts.cumsum() - counts, counts * is_merged[owners]),
        int(counts.sum()),
    )


def _splits(tiles: QueryTiles) -> Array:
    counts: Array = (tiles.ends - 1) // SPLIT_TOKENS + 1 - tiles.begins // SPLIT_TOKENS
    return counts


def _piece_counts(tiles: QueryTiles, programs: int) -> Array:
    """Returns how many pieces each tile is cut into.

    A tile's first piece is as long as a program's fair share, and each further piece is one split.
    """
    splits = _splits(tiles)
    counts: Array = 1 + np.maximum(splits - -(-int(splits.sum()) // programs), 0)
    return counts


def _cut_into(tiles: QueryTiles, counts: Array) -> QueryTiles:
    owners, piece = cut(counts, 1)
    whole = tiles.take(owners)
    edges = ((whole.ends - 1) // SPLIT_TOKENS + 1 - counts[owners] + piece) * SPLIT_TOKENS
    return whole._replace(
        begins=np.where(piece > 0, edges, whole.begins),
        ends=np.minimum(edges + SPLIT_TOKENS, whole.ends),
        ordinals=whole.ordinals + piece,
    )

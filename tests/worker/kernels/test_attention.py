"""However its keys are divided among programs, a query's attention has the same bits, and is right."""

import numpy as np
import pytest
import torch

from engine.worker.batch.packed import PAGE_TOKENS, CacheView, LayerCache, Mode, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.specs import NO_WINDOW, AttentionSpec, KvFormat, Rotation
from engine.worker.kernels.tables import FreshTables, StaticTables
from engine.worker.kernels.torch.attention import attention_for
from engine.worker.kernels.triton import attention, attention_tables, attention_tiling, query_tiles
from tests.worker.harness import launch_for
from tests.worker.kernels.interpreter import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SPLIT, LENGTH, SIZE = (query_tiles.SPLIT_TOKENS, 9000, 256) if ON_GPU else (128, 400, 16)
PAGES = -(-LENGTH // PAGE_TOKENS)


@pytest.fixture(scope="module", params=[NO_WINDOW, SPLIT + 50], ids=["full", "window"])
def layer(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(query_tiles, "SPLIT_TOKENS", SPLIT)
        patch.setattr(query_tiles, "_FEWEST_SAVED_TOKENS", 1)
        yield Layer(Device(launch_for("", tmp_path_factory.mktemp("device"), device="auto").settings), request.param)


class Layer:
    """One attention layer, whose cache holds one sequence."""

    def __init__(self, device, window):
        self.device, options = device, {"device": device.where, "dtype": device.dtype}
        torch.manual_seed(0)
        self.spec = AttentionSpec(
            0, 4, 1, SIZE, SIZE**-0.5, KvFormat(device.dtype), window, gated=True, sinks=torch.randn(4, **options)
        )
        self.qkv = 2 * torch.randn(LENGTH, 10 * SIZE, **options)
        self.cache = LayerCache(
            *torch.full((2, PAGES, PAGE_TOKENS, 1, SIZE), torch.nan, **options), 0, self.spec.window
        )
        self.trained = self.run([(0, LENGTH)], Mode.SCORE)
        self.prefilled = self.run([(0, LENGTH)], Mode.PREFILL)

    @torch.no_grad()
    def run(self, spans, mode, shared=0, tables=FreshTables, in_torch=False):
        firsts, lengths = np.array(spans).T
        view = None
        if mode is not Mode.SCORE:
            starts = np.zeros_like(firsts)
            view = CacheView([self.cache], np.arange(PAGES)[None], starts, starts + shared, [], [])
        qkv = torch.cat([self.qkv[first : first + length] for first, length in spans])
        batch = PackedBatch(mode, qkv[:, 0], lengths, firsts, [], view)
        angles = torch.zeros(len(qkv), 8, device=qkv.device)
        if in_torch:
            return attention_for(batch, self.device)(
                qkv.float(), self.spec, Rotation(angles.cos(), angles), keeps_little=False
            )
        attend = attention.TiledAttention(batch, len(qkv), self.spec, written := tables(self.device))
        if written.is_static:
            written.flush()
        return attend(qkv, self.spec, Rotation(angles.cos(), angles), keeps_little=False)

    def check(self, spans, mode, **options):
        expected = torch.cat([self.trained[first : first + length] for first, length in spans])
        assert torch.equal(self.run(spans, mode, **options), expected)


def test_training_matches_torch_and_prefill(layer):
    expected = layer.run([(0, LENGTH)], Mode.SCORE, in_torch=True)
    assert (layer.trained - expected).abs().max() < (0.05 if ON_GPU else 1e-4)
    assert torch.equal(layer.prefilled, layer.trained)


@pytest.mark.parametrize("programs", [1, 5, 400])
@pytest.mark.parametrize("tables", [FreshTables, StaticTables])
def test_decoding_and_short_prefills_have_the_bits_of_training(layer, programs, tables, monkeypatch):
    monkeypatch.setattr(attention_tables, "_BUSY_PROGRAMS", programs)
    layer.check([(LENGTH - 1, 1), (2 * SPLIT, 1), (SPLIT - 1, 1), (0, 1)], Mode.DECODE, tables=tables)
    layer.check([(2 * SPLIT - 3, 7), (LENGTH - 1, 1), (0, 2)], Mode.DECODE, tables=tables)
    layer.check([(3 * SPLIT - 9, 19), (LENGTH - 3, 3), (SPLIT + 5, 1)], Mode.PREFILL, tables=tables)


@pytest.mark.parametrize("shared", [SPLIT, SPLIT + 80, LENGTH - 48])
@pytest.mark.parametrize(("programs", "most_partials"), [(1, 4096), (400, 4096), (400, 12), (400, 2)])
def test_reading_a_shared_prompt_once_changes_no_bit(layer, shared, programs, most_partials, monkeypatch):
    monkeypatch.setattr(attention_tables, "_BUSY_PROGRAMS", programs)
    monkeypatch.setattr(attention_tables, "_MOST_PARTIALS", most_partials)
    layer.check([(LENGTH - 1, 1), (shared, 1), (shared + 30, 1), (LENGTH - 7, 1)], Mode.DECODE, shared=shared)


@pytest.mark.parametrize("programs", [1, 400])
def test_drafts_read_a_shared_prompt_once_and_change_no_bit(layer, programs, monkeypatch):
    monkeypatch.setattr(attention_tables, "_BUSY_PROGRAMS", programs)
    shared, runs, divide = SPLIT + 80, [], query_tiles.divide
    monkeypatch.setattr(query_tiles, "divide", lambda *arguments: runs.append(arguments[1]) or divide(*arguments))
    layer.check([(shared, 3), (2 * SPLIT - 2, 6), (shared + 30, 1), (LENGTH - 9, 9)], Mode.DECODE, shared=shared)
    assert runs[0][:, 1].sum() >= 5 if layer.spec.window == NO_WINDOW else not len(runs[0])


def test_the_partial_results_keep_to_their_bytes_however_large_the_heads_are(layer, monkeypatch):
    allowed, divide = [], query_tiles.divide
    monkeypatch.setattr(attention_tables, "_MOST_PARTIALS_BYTES", 4 * layer.spec.heads * SIZE * torch.float32.itemsize)
    monkeypatch.setattr(query_tiles, "divide", lambda *arguments: allowed.append(arguments[3]) or divide(*arguments))
    layer.check([(LENGTH - 1, 1)], Mode.DECODE)
    # Each has a few numbers beside its head's, so there is no room for a fourth.
    assert set(allowed) == {3}


def test_a_prompt_is_not_shared_by_more_rows_than_the_smallest_tile_holds(layer, monkeypatch):
    tiling = attention_tiling._HUGE_HEADS._replace(step=attention_tiling.tiling_for(SIZE).step)
    monkeypatch.setattr(attention_tables, "tiling_for", lambda _: tiling)
    layer.check([(SPLIT, 3), (SPLIT + 30, 3), (SPLIT + 9, 1)], Mode.DECODE, shared=SPLIT)


def test_one_long_sequence_is_spread_over_the_gpu():
    batch = PackedBatch(Mode.DECODE, torch.zeros(1), np.array([1]), np.array([30_000]), [])
    tiles = query_tiles.whole_tiles(batch, np.array([0]), 16, NO_WINDOW)

    work = query_tiles.divide(tiles, np.empty((0, 3), int), programs=400, most_partials=4096)

    assert (work.tiles.ends - work.tiles.begins).max() == query_tiles.SPLIT_TOKENS
    assert (work.tiles.ends - work.tiles.begins).sum() == 30_001

"""The cache grows into the memory that training is not using, and gives it back without changing any answer."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from engine.records.errors import Failure
from engine.records.sampling import Samples
from engine.records.training import AdamParams, OptimStep
from engine.worker.batch.packed import PAGE_TOKENS, Mode
from engine.worker.memory import kv_cache, training_graphs
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost
from engine.worker.model.stepwise import KEEP_ALL
from tests.worker.families import save_family
from tests.worker.harness import Rig, record_passes, rows_of, sample, tokens_of, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_memory_is_nan")]

SLAB_PAGES, MAX_SLABS = 16, 8


class ArenaCache(kv_cache.KvCache):
    """GPU kernels reach later blocks through the first one's pointer. torch can only if all lie in one tensor."""

    def __init__(self, model, plan, budget):
        self._arena = torch.full((plan.max_slabs + 1, plan.slab_bytes * 2), 255, dtype=torch.uint8)  # NaNs
        super().__init__(model, plan, budget)
        pages = self._arena.nbytes // self._page_bytes
        self.layers = self._layout.layer_caches(self._arena.view(pages, self._page_bytes))

    def reclaim(self, cost):
        has_shrunk = super().reclaim(cost)
        self._arena[len(self._slabs) :] = 255
        return has_shrunk

    def _grow(self):
        def empty(size, **_):
            return self._arena[len(self._slabs), :size]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kv_cache, "torch", SimpleNamespace(empty=empty, uint8=torch.uint8))
            super()._grow()


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_text"])
def roomy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    return Rig(save_family(folder / "model", request.param), folder, micro_batch_tokens=48)


@pytest.fixture
def cramped(roomy, tmp_path, monkeypatch):
    """A GPU's plan in small: the cache can grow to nearly all that it shares with slots and activations."""
    monkeypatch.setattr("engine.worker.worker.KvCache", ArenaCache)
    slab_bytes = roomy.worker.plan.slab_bytes // roomy.worker.plan.slab_pages * SLAB_PAGES
    plan = {"slab_pages": SLAB_PAGES, "slab_bytes": slab_bytes, "max_slabs": MAX_SLABS}
    plan |= {"shared_bytes": MAX_SLABS * slab_bytes + 200_000, "training_floor_bytes": 0}
    return Rig(roomy.base, tmp_path, plan | {"decode_steps": 2, "async_decode": True}, micro_batch_tokens=48)


def slabs_of(rig):
    return rig.worker.cache.device_bytes // rig.worker.plan.slab_bytes


def turn_until(rig, is_reached):
    while not is_reached():
        assert rig.worker.has_work
        rig.worker.step()


def test_the_cache_takes_an_idle_tenants_memory_and_training_takes_it_back(roomy, cramped):
    outcomes = []
    for rig in (roomy, cramped):
        name, _ = rig.tenant(rank=16)
        rig.do(train(name, [9]))
        before = slabs_of(rig), name in rig.worker.trainer.slots.resident
        tokens = tokens_of(rig.do(sample(None, (MAX_SLABS - 1) * SLAB_PAGES * PAGE_TOKENS + 50, num_samples=2)))
        between = slabs_of(rig), name in rig.worker.trainer.slots.resident
        rig.do(train(name, [12]))
        outcomes.append((tokens, rig.gradients(name)))

    assert (before, between) == ((1, True), (MAX_SLABS, False))
    pass_bytes = 12 * Activations.of(cramped.worker.model).token_bytes(KEEP_ALL)
    assert slabs_of(cramped) < MAX_SLABS and cramped.worker.budget.free_bytes >= pass_bytes
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("failures", [1, 1000], ids=["once", "for good"])
def test_a_slab_that_the_device_lacks_leaks_nothing_and_fails_at_most_its_own_request(cramped, monkeypatch, failures):
    """Another process can take the memory that the budget counts on."""
    worker, version, outcomes = cramped.worker, cramped.publish(*cramped.tenant()), []
    prompt = np.arange(2 * SLAB_PAGES * PAGE_TOKENS) % 256
    # The large request starts from cached pages, and in the hybrid from a cached state.
    cramped.do(sample(version, prompt[:40], max_tokens=1))
    errors, grow = [torch.OutOfMemoryError()] * failures, worker.cache._grow

    def grow_unless_taken():
        if errors:
            raise errors.pop()
        grow()

    monkeypatch.setattr(worker.cache, "_grow", grow_unless_taken)
    cramped.submit(*((sample(version, each, max_tokens=4), outcomes.append) for each in (3, prompt)))
    cramped.run()

    assert len(errors) >= failures - 2
    refusals = [each.message for each in outcomes if isinstance(each, Failure)]
    assert refusals == ["the server ran out of memory for this request"] * (failures > 1)
    assert sum(isinstance(each, Samples) for each in outcomes) == 2 - len(refusals)
    assert cramped.holds_no_pages
    assert (worker.cache.states.running, worker.versions.held[version.id].running) == (0, 0)


def test_no_page_is_lost_if_emptying_a_slab_runs_out_of_memory(cramped, monkeypatch):
    cache = cramped.worker.cache
    cache.pages.release(cache.take(2 * SLAB_PAGES))
    before = cache.pages.available, slabs_of(cramped)
    monkeypatch.setattr(cache, "copy", Mock(side_effect=[torch.OutOfMemoryError, None]))
    with pytest.raises(torch.OutOfMemoryError):
        cache.reclaim(Cost.NOTHING)
    assert (cache.pages.available, slabs_of(cramped)) == before
    assert cache.reclaim(Cost.NOTHING)
    assert (cache.pages.available, slabs_of(cramped)) == (before[0] - SLAB_PAGES, before[1] - 1)


def test_giving_back_moves_running_sequences_and_recomputes_none(roomy, cramped):
    request, answers = sample(None, 200, max_tokens=30, num_samples=2), []
    name, _ = cramped.tenant()
    batches = record_passes(cramped)
    cramped.submit((sample(None, 1400, max_tokens=1), answers.append), (request, answers.append))
    while not answers or len(cramped.worker.sampler.scheduler.admitted) < 2:
        cramped.worker.step()
    grown = slabs_of(cramped)
    addresses = cramped.worker.cache.addresses(
        pages := np.array(next(iter(cramped.worker.sampler.scheduler.admitted)).pages.groups[0].pages)
    )

    cramped.submit((train(name, [24]), answers.append))
    assert slabs_of(cramped) < grown and (cramped.worker.cache.addresses(pages) != addresses).any()
    cramped.run()
    assert rows_of(batches, Mode.PREFILL) == 1400 + 200
    assert tokens_of(answers[2]) == tokens_of(roomy.do(request))


def test_a_small_step_beside_a_paused_pass_takes_its_room_from_samples(cramped, monkeypatch):
    monkeypatch.setattr("engine.worker.training.long_pass._TURN_S", -1)
    (own, _), (other, _) = cramped.tenant(rank=1), cramped.tenant(rank=4)
    sampled, long, small, needed_bytes = [], [], [], cramped.worker.trainer.slots.size_of(other)
    cramped.submit(*((sample(None, 120 + at, max_tokens=90), sampled.append) for at in range(12)), users=["cyd"] * 12)
    turn_until(cramped, lambda: cramped.worker.budget.available_bytes(Cost.IDLE_SLOTS) < 3 * needed_bytes)
    cramped.submit((train(own, [25]), long.append), users=["ada"])
    turn_until(cramped, lambda: cramped.worker.trainer.long_pass)
    assert cramped.worker.budget.available_bytes(Cost.IDLE_SLOTS) < needed_bytes

    cramped.submit((train(other, [2]), small.append), (OptimStep(other, AdamParams()), small.append), users=["bob"] * 2)
    turn_until(cramped, lambda: len(small) == 2)

    assert small[1].step == 2 and not long
    cramped.run()
    assert [type(each).__name__ for each in (*long, *sampled)] == ["Logprobs", *["Samples"] * 12]


@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_long_pass_counts_idle_prefixes_as_room_for_its_scans_unless_samples_run(cramped, monkeypatch, is_sampling):
    (name, _), room, spare = cramped.tenant(rank=1), cramped.worker.budget.available_bytes, []
    monkeypatch.setattr(Activations, "fastest_within", lambda *_: KEEP_ALL)

    def noting(_, tokens, spare_bytes):
        spare.append((spare_bytes, room(Cost.NOTHING), room(Cost.IDLE_PREFIXES)))
        return 0

    monkeypatch.setattr(Activations, "scans_within", noting)
    cramped.do(train(name, [49]), OptimStep(name, AdamParams()))
    cramped.do(*(sample(None, 200 + at, max_tokens=1) for at in range(4)))
    if is_sampling:
        cramped.submit((sample(None, 300, max_tokens=50), lambda _: None))
        turn_until(cramped, lambda: room(Cost.RUNNING_SEQUENCES) > room(Cost.IDLE_SLOTS))
    cramped.do(train(name, [49]))

    (before, _, all_room), (after, free, with_idle) = spare
    assert free < with_idle
    assert before - after == pytest.approx(0.85 * (all_room - (free if is_sampling else with_idle)))


def test_a_pass_is_cut_to_what_fits_beside_its_gradients_and_recomputes_nothing(cramped, monkeypatch):
    worker, recomputed = cramped.worker, []
    names = [cramped.tenant(rank=8)[0] for _ in range(2)]
    gradient_bytes = worker.trainer.slots.get(names[0]).master.nbytes
    token_bytes = Activations.of(worker.model).token_bytes(KEEP_ALL)
    worker.budget.capacity_bytes += 30 * token_bytes + 2 * gradient_bytes - worker.budget.free_bytes
    forward = worker.model.forward

    def noting(batch, recompute):
        recomputed.append((len(batch.tokens), recompute.layers))
        return forward(batch, recompute)

    monkeypatch.setattr(worker.model, "forward", noting)
    vars(worker.plan).update(slot_bytes=1 << 30)

    cramped.do(*(train(name, [4] * 5) for name in names))

    assert recomputed == [(28, 0), (12, 0)]


@pytest.mark.parametrize(
    ("graphed", "overhead", "fitting", "budget"),
    [(0, 0.02, 99, 48), (0, 0.02, 31, 31), (0, 0.02, 13, 24), (16, 0.02, 14, 12), (48, 0.5, 31, 48)],
    ids=["ample", "what fits", "not tiny without a graph", "tiny with one", "experts recompute instead"],
)
def test_a_micro_batch_has_the_size_that_trains_fastest(cramped, graphed, overhead, fitting, budget):
    worker = cramped.worker
    # With this many layers, recomputing all of them saves most of the memory, as it does in a real model.
    worker.trainer.passes._activations = activations = Activations(32, 1000, 50, 1000, 0, 0, 1000)
    worker.trainer.passes._pass_overhead = overhead
    worker.budget.capacity_bytes += fitting * activations.token_bytes(KEEP_ALL) - worker.budget.free_bytes
    vars(worker.plan).update(most_graph_tokens=graphed)

    assert worker.trainer.token_budget == budget


@pytest.mark.parametrize(("budget", "sizes"), [(48, [33]), (30, [22, 11]), (18, [11, 11, 11])])
def test_a_small_job_is_never_left_half_done(roomy, monkeypatch, budget, sizes):
    names = [roomy.tenant(steps=0)[0] for _ in range(3)]
    monkeypatch.setattr(roomy.worker.trainer.passes, "token_budget", lambda: budget)
    monkeypatch.setattr(roomy.worker.model, "forward", roomy.worker.model.forward)
    batches = record_passes(roomy)

    roomy.do(*(train(name, [6, 5]) for name in names))

    assert [len(batch.tokens) for batch in batches] == sizes


@pytest.mark.parametrize(("tokens", "sizes"), [(13, [26, 13]), (4, [12])], ids=["half full", "nearly empty"])
def test_a_tenant_waits_for_the_next_micro_batch_if_its_gradient_would_cost_the_graphs(
    cramped, monkeypatch, tokens, sizes
):
    worker, graphs = cramped.worker, cramped.worker.trainer.passes.graphs
    names = [cramped.tenant(rank=1, steps=0)[0] for _ in range(3)]
    cramped.do(*(OptimStep(name, AdamParams()) for name in names))
    gradient_bytes = worker.trainer.slots.get(names[0]).row_bytes
    # This stands for a pool that has grown until it leaves room for two gradients.
    monkeypatch.setattr(training_graphs, "_GAPS_SHARE", 0)
    graphs._pool_bytes = worker.budget.free_bytes - 2 * gradient_bytes
    monkeypatch.setattr(graphs, "release", lambda: setattr(graphs, "_pool_bytes", 0))
    monkeypatch.setattr(worker.trainer.passes, "token_budget", lambda: 48)
    vars(worker.plan).update(slot_bytes=1 << 30, training_floor_bytes=1 << 30)
    batches = record_passes(cramped)

    cramped.do(*(each for name in names for each in (train(name, [tokens]), OptimStep(name, AdamParams()))))

    assert [len(batch.tokens) for batch in batches] == sizes
    assert bool(graphs.device_bytes) == (len(sizes) > 1)


def test_a_later_tenant_fills_the_room_that_the_next_one_is_too_large_for(cramped, monkeypatch):
    worker = cramped.worker
    names = [cramped.tenant(rank=1, steps=0)[0] for _ in range(4)]
    cramped.do(*(OptimStep(name, AdamParams()) for name in names))
    monkeypatch.setattr(worker.trainer.passes, "token_budget", lambda: 24)
    vars(worker.plan).update(slot_bytes=1 << 30, training_floor_bytes=1 << 30)
    batches = record_passes(cramped)

    cramped.do(*(train(name, [tokens]) for name, tokens in zip(names, [14, 13, 9, 12], strict=True)))

    # The tenant that was passed over is the first in the next micro-batch.
    assert [batch.lengths.tolist() for batch in batches] == [[14, 9], [13], [12]]


CROWDING = {
    "samples": lambda names: [sample(None, 9, max_tokens=2, num_samples=100)],
    "a long sequence": lambda names: [train(names[-1], [40])],
    "a pass that could keep its activations": lambda names: [train(names[-1], [24])],
    "tenants that were paged out": lambda names: [train(name, [2]) for name in names[:12]],
}


@pytest.mark.parametrize("load", CROWDING)
def test_no_turn_pages_out_more_than_a_few_tenants(cramped, monkeypatch, load):
    monkeypatch.setattr("engine.worker.training.long_pass._TURN_S", -1)
    worker, names = cramped.worker, []
    while worker.trainer.slots.paged_out < 12:
        names.append(cramped.tenant(rank=1, steps=0)[0])
        cramped.do(OptimStep(names[-1], AdamParams()))
    size_bytes, activations = worker.trainer.slots.size_of(names[0]), Activations.of(worker.model)
    # As on a GPU, the workspace holds a pass that recomputes.
    floor_bytes = 24 * activations.token_bytes(activations.choices[-1])
    vars(worker.plan).update(paging_bytes=size_bytes, slot_bytes=1 << 30, training_floor_bytes=floor_bytes)
    paged, answers = [worker.budget.paged_bytes], []

    cramped.submit(*((command, answers.append) for command in CROWDING[load](names)))
    paged.append(worker.budget.paged_bytes)
    while worker.has_work:
        worker.step()
        paged.append(worker.budget.paged_bytes)

    assert answers and not any(isinstance(each, Failure) for each in answers)
    assert max(np.diff(paged)) <= 4 * size_bytes + worker.plan.slab_bytes * (load == "samples")


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_gets_the_answers_that_it_gets_with_memory_to_spare(roomy, cramped, seed):
    def run(rig):
        rng, answers = np.random.default_rng(seed), {}
        tenants, text = [rig.tenant(rank=rank) for rank in (2, 16)], rng.integers(0, 256, 900)
        versions = [None, *(rig.publish(*tenant) for tenant in tenants)]
        for at in range(24):
            if at % 4 == 3:
                name = tenants[rng.integers(2)][0]
                commands = [train(name, [rng.integers(1, 120)], seed=at), OptimStep(name, AdamParams(eps=1e-3))]
            else:
                prompt = [*text[: rng.choice([0, 33, 300, 900])], *rng.integers(0, 256, rng.choice([1, 16, 17, 150]))]
                sizes = {"max_tokens": int(rng.integers(1, 24)), "num_samples": int(rng.integers(1, 4))}
                commands = [sample(versions[rng.integers(3)], prompt, f"user-{at % 3}", seed=at, **sizes)]
            rig.submit(*((each, lambda done, at=at: answers.setdefault(at, done)) for each in commands))
            assert rig.worker.budget.free_bytes >= 0
        rig.run()
        return [
            answer.logprobs if at % 4 == 3 else [each.logprobs for each in answer.completions]
            for at, answer in sorted(answers.items())
        ]

    torch.testing.assert_close(run(cramped), run(roomy), atol=2e-4, rtol=0)
    assert cramped.holds_no_pages

"""A large request runs as sub-batches, also on a replica that is alone."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.training import Attach
from engine.records.weights import AdapterSpec, Peer
from engine.records.wire import Cancel
from engine.worker.batch.packed import Mode
from engine.worker.request import Request
from engine.worker.training import lanes
from engine.worker.training.dealer import Dealer
from engine.worker.training.job import TrainingJob
from engine.worker.training.sub_batches import SubBatch, cut
from engine.worker.training.units import UnitLimits, plan_units, units_of
from tests.worker.harness import Rig, backpropagate, gradient_error, record_passes, train, with_tokens

LENGTHS = [70, 61, 90, 33, 85, 50, 77, 96, 64, 12, 88, 71]


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    return Rig(tiny_model, tmp_path_factory.mktemp("sub-batches"), micro_batch_tokens=128, max_resident_adapters=2)


def job_of(command):
    return TrainingJob(Request(0, "", command, print), command)


def test_their_sum_is_added_to_the_gradient_before_them_and_matches_peft(rig):
    tenant = rig.tenant()
    commands = [train(tenant[0], lengths, seed) for seed, lengths in enumerate([[9], LENGTHS, LENGTHS, [7]])]
    oracle = rig.oracle(*tenant)
    for command, result in zip(commands, rig.run(*commands), strict=True):
        np.testing.assert_allclose(result.logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


def test_a_sum_that_is_paged_out_between_sub_batches_keeps_its_bits(rig):
    (calm, _), (paged, _) = rig.tenant(), rig.tenant()
    rig.do(train(calm, LENGTHS))
    rig.submit((train(paged, LENGTHS), lambda _: None))
    held = []
    while rig.worker.has_work:
        held.append(rig.worker.trainer.splits.device_bytes)
        rig.worker.trainer.free_memory()
        assert not rig.worker.trainer.splits.device_bytes
        rig.worker.step()
    assert max(held) == rig.worker.trainer.slots.get(paged).master.nbytes
    torch.testing.assert_close(rig.gradients(paged), rig.gradients(calm), atol=0, rtol=0)


def test_a_waiting_request_neither_pages_its_tenant_in_nor_takes_its_gradient_when_cancelled(rig, monkeypatch):
    names = [rig.tenant()[0] for _ in range(6)]
    rig.do(train(names[-1], [9]))
    before = rig.gradients(names[-1])
    slots, used = rig.worker.trainer.slots, set()
    monkeypatch.setattr(slots, "get", lambda name, get=slots.get, **options: used.add(name) or get(name, **options))

    ids = rig.submit(*((train(name, LENGTHS), lambda _: None) for name in names))
    assert len(used) <= 2
    rig.submit((Cancel(ids[-1]), None))
    rig.run()
    torch.testing.assert_close(rig.gradients(names[-1]), before, atol=0, rtol=0)


def test_the_cut_adds_no_pass(rig, monkeypatch):
    name, _ = rig.tenant()
    command, passes = train(name, np.random.default_rng(0).integers(1, 128, 60).tolist()), record_passes(rig)
    rig.do(command)
    with_cut = [len(batch.tokens) for batch in passes]
    passes.clear()
    monkeypatch.setattr(lanes.CommandQueues, "_is_large", lambda *_: False)
    rig.do(command)
    assert with_cut == [len(batch.tokens) for batch in passes if batch.mode is Mode.TRAIN]


def test_a_full_fine_tune_is_never_cut(rig):
    rig.do(Attach("full", AdapterSpec(0, 0)))
    rig.submit((train("full", LENGTHS), lambda _: None))
    assert rig.worker.has_work and not rig.worker.trainer.splits
    rig.run()


def test_groups_of_long_episodes_stay_whole_and_reach_a_helper_as_the_same_units():
    rng = np.random.default_rng(0)
    prompts = rng.integers(0, 256, (3, 1024))
    episodes = [np.concatenate([prompt, rng.integers(0, 256, 2496)]) for _ in range(8) for prompt in prompts]
    limits = UnitLimits(32, 8192, kept_tokens=16384, longest_sequence=1 << 20)
    units = plan_units(job_of(with_tokens(train("run", [3520] * 24), episodes)).data, limits)

    sub_batches = cut(units, least=13_000, micro_batch_tokens=8192)

    assert [sum(len(unit.tokens) for unit in own) for own in sub_batches] == [1024 + 8 * 2496] * 3
    for own in sub_batches:
        sent = SubBatch(0, own).command_for("guest", None)
        rebuilt = units_of(job_of(sent).data, sent.sub_batch.units, limits)
        assert list(map(layout_of, rebuilt)) == list(map(layout_of, own))


def test_near_the_end_the_largest_sub_batch_is_dealt_first_but_only_among_several_replicas():
    def dealt(lengths, helpers):
        job = job_of(replace(train("run", lengths), helpers=helpers))
        limits = UnitLimits(None, 64, kept_tokens=0, longest_sequence=1024)
        sub_batches = [SubBatch(number, plan_units([datum], limits)) for number, datum in enumerate(job.data)]
        dealer = Dealer(model=None, network=None, user="", spec=None)
        dealer.deal(sub_batches, home_is_free=False)
        dealer._invited.update(helpers)
        order = []
        while own := dealer.deal([], home_is_free=True):
            dealer.remove(own)
            order.append(lengths[own.number])
        return order

    lengths = [5, 6, 10, 30, 20, 60, 40, 50]
    assert dealt(lengths, helpers=()) == lengths
    assert dealt(lengths, helpers=(Peer(1, "tcp://127.0.0.1:0"),)) == [5, 6, 60, 50, 40, 30, 20, 10]


def layout_of(unit):
    arrays = [unit.tokens, unit.lengths, unit.firsts, unit.parents, unit.has_gradient, *unit.sources]
    return [each.tolist() for each in arrays], unit.prefix_tokens, list(map(layout_of, unit.parts))

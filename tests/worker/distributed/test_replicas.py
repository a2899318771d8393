"""Replicas, as real processes, share a large batch and copy versions, and give one replica's bits whatever fails."""

import itertools
import os
import signal
import socket
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.errors import CANCELLED, Failure
from engine.records.replicas import OpenGuest, SubBatchOrder, UnitShape
from engine.records.training import LOSSES, AdamParams, Attach, Detach, OptimStep
from engine.records.weights import AdapterSpec, Version
from engine.records.wire import Call, Cancel, Inspect, frame
from engine.worker.distributed.network import Network
from tests import tiny
from tests.photos import photo
from tests.server import wait_until
from tests.worker.distributed import faulty_worker
from tests.worker.distributed.ranks import Ranks
from tests.worker.families import save_family
from tests.worker.harness import Rig, sample, train, with_tokens
from tests.worker.images import training

pytestmark = pytest.mark.slow

SPEC = AdapterSpec(rank=2, seed=0)
STEP = AdamParams(1e-2, eps=1e-6)
LENGTHS = [70, 61, 90, 33, 85, 50, 77, 96, 64, 12, 88, 71]

_names = (f"run-{number}" for number in itertools.count())


def forked(model, folder, orders, index, ranks=1, **settings):
    return Ranks(model, folder, ranks, partial(faulty_worker.prepare, orders), index, **settings)


@contextmanager
def replicas(model, folder, count, start=forked, **settings):
    with ExitStack() as stack:
        started = [
            start(model, folder, folder / f"fault-{index}", index, micro_batch_tokens=96, **settings)
            for index in range(count)
        ]
        yield [stack.enter_context(each) for each in started]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A home and two helpers. The last tests kill the helpers, one each."""
    folder = tmp_path_factory.mktemp("replicas")
    with replicas(tiny.save_qwen3_5(folder / "model"), folder, 3) as started:
        yield started


@contextmanager
def fault(replica, order):
    file = replica.folder / f"fault-{replica.replica}"
    file.write_text(order)
    try:
        yield
        assert not file.exists(), "the fault never happened"
    finally:
        file.unlink(missing_ok=True)
        with suppress(ProcessLookupError):
            os.kill(replica.processes[0].pid, signal.SIGCONT)


def helped(command, tenant, helpers):
    return replace(command, tenant=tenant, helpers=tuple(each.peer for each in helpers))


def life(home, requests, helpers=(), steps=2):
    """Returns every number of a run that sends the requests in each step, and leaves their gradient unstepped."""
    name = next(_names)
    batches = [helped(each, name, helpers) for each in requests]
    home.do(Attach(name, SPEC))
    outcomes = home.run(*[*batches, OptimStep(name, STEP)] * (steps - 1), *batches)
    assert not [each for each in outcomes if isinstance(each, Failure)]
    scores = [(each.logprobs, each.loss) for each in outcomes if hasattr(each, "loss")]
    state = home.state(name)
    home.do(Detach(name))
    return scores, state


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def trained_tokens(replica):
    return replica.do(Inspect()).trained_tokens


def groups_with_idle_data():
    """Groups that share prompts, of which one has no advantages, and one has them in only some episodes."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(0, 256, (4, 64))
    episodes = [np.concatenate([prompt, rng.integers(0, 256, 40)]) for prompt in prompts for _ in range(5)]
    command = with_tokens(train("", list(map(len, episodes)), loss="ppo"), episodes)
    command.batch.inputs["advantages"][: 7 * 104] = 0
    return command


def kinds_of_requests(home):
    text = np.random.default_rng(0).integers(0, 256, (8, 20)).tolist()
    pictures = [[text[index], photo(index % 5, 29, 41), text[index][:3]] for index in range(8)]
    return {
        **{loss: [train("", LENGTHS, loss=loss)] for loss in LOSSES},
        "custom loss": [train("", LENGTHS, width=3, forward_only=True), train("", LENGTHS, width=3)],
        "shared prefixes": [groups_with_idle_data()],
        "images": [training(home, "", [*pictures, [text[0]]])],
        "large and small": [train("", LENGTHS, 1), train("", [60, 60], 2), train("", [9], 3), train("", LENGTHS, 4)],
    }


@pytest.mark.parametrize("kind", [*LOSSES, "custom loss", "shared prefixes", "images", "large and small"])
def test_helpers_change_no_bit(node, kind):
    home, *helpers = node
    requests = kinds_of_requests(home)[kind]
    before = sum(map(trained_tokens, helpers))

    assert_same_bits(life(home, requests, helpers), life(home, requests))
    assert sum(map(trained_tokens, helpers)) > before


def test_requests_that_are_too_small_to_cut_are_spread_over_the_helpers(node):
    home, helper, _ = node
    requests = [train("", [100], seed) for seed in range(12)]
    before = trained_tokens(helper)

    assert_same_bits(life(home, requests, [helper], steps=1), life(home, requests, steps=1))
    assert trained_tokens(helper) > before


def test_a_request_is_charged_for_its_helpers_time(node):
    home, *helpers = node
    name, _ = home.tenant(rank=2, steps=0)

    def busy_s():
        return sum(each.do(Inspect()).busy_s.get("train", 0) for each in node)

    before_s = busy_s()
    [call] = home.send(helped(train("", LENGTHS * 2), name, helpers))
    assert home.reply_to(call).device_s >= busy_s() - before_s - 1e-6


@pytest.mark.parametrize(
    "order", ["receive error", "pass error", "send error", "receive SIGSTOP", "pass SIGSTOP", "send SIGSTOP"]
)
def test_what_a_helper_fails_at_or_hangs_in_is_computed_at_home(node, order):
    home, helper, _ = node
    requests = [train("", LENGTHS)]
    with fault(helper, order):
        found = life(home, requests, [helper], steps=1)

    assert_same_bits(found, life(home, requests, steps=1))
    wait_until(lambda: not guests_of(helper))


def guests_of(replica):
    return replica.do(Inspect()).guests


def test_a_home_that_stops_reading_does_not_hold_up_its_helper(node, monkeypatch):
    """The test plays the home, and asks for more scores than the sockets' buffers hold."""
    monkeypatch.setattr("engine.worker.distributed.network.PIECE_BYTES", faulty_worker.PIECE_BYTES)
    _, helper, _ = node
    name, spec = helper.tenant(rank=2, steps=0)
    weights = torch.zeros(Rig(helper.base, helper.folder / "unsplit").worker.model.layout.size(spec))
    network = Network("127.0.0.1", helper._launch.secret)
    with closing(network.connect(helper.peer, "")) as connection:
        lending = network.transfer()
        connection.call(OpenGuest("guest", spec, len(weights), lending.rendezvous), 60)
        lending.send([weights])
        order = SubBatchOrder((UnitShape((1,), 0),), None)
        command = replace(train("guest", [90], width=25_000, forward_only=True), sub_batch=order)
        connection._socket.sendall(frame(Call(1, command, "")))
        connection._socket.recv(1, socket.MSG_PEEK)

        assert helper.do(train(name, [5])).loss


def test_a_cancelled_request_stops_its_helpers_and_leaves_the_others_whole(node):
    home, *helpers = node
    name, _ = home.tenant(rank=2, steps=0)
    kept = [train("", LENGTHS, seed) for seed in (1, 2)]
    requests = [helped(each, name, helpers) for each in (kept[0], train("", LENGTHS * 3), kept[1])]
    first, cancelled, last = home.send(*requests)
    home.send(Cancel(cancelled))

    assert home.reply_to(cancelled).outcome == Failure("user", CANCELLED)
    scores = [home.reply_to(call).outcome for call in (first, last)]
    found = [(each.logprobs, each.loss) for each in scores], home.state(name)
    assert_same_bits(found, life(home, kept, steps=1))
    wait_until(lambda: not any(map(guests_of, helpers)))


def test_a_request_that_is_cancelled_half_way_takes_the_run_with_it(node):
    home, helper, _ = node
    name, _ = home.tenant(rank=2, steps=0)
    before = trained_tokens(home)
    cancelled, later = home.send(*(helped(train("", LENGTHS * 20), name, [helper]) for _ in range(2)))
    wait_until(lambda: trained_tokens(home) > before + 400)
    home.send(Cancel(cancelled))

    assert home.reply_to(cancelled).outcome == Failure("aborted", CANCELLED)
    assert "has no slot" in home.reply_to(later).outcome.message
    wait_until(lambda: not guests_of(helper))


def test_a_sub_batch_that_does_not_fit_at_home_fails_its_request_and_the_step(node):
    home, *helpers = node
    name, _ = home.tenant(rank=2, steps=0)
    before = home.state(name)
    with fault(home, "pass error"):
        failed, _ = home.run(helped(train("", LENGTHS), name, helpers), OptimStep(name, STEP, needs=(0,)))

    assert "does not fit" in failed.message
    assert_same_bits(home.state(name), before)


def logprobs_of(replica, version, source=None):
    [outcome] = replica.run(sample(version, 20, source=source))
    return outcome if isinstance(outcome, Failure) else outcome.completions[0].logprobs


def test_a_version_is_copied_to_where_it_is_sampled_and_nowhere_else(node):
    home, sampler, other = node
    version = home.publish(*home.tenant())

    assert_same_bits(logprobs_of(sampler, version, home.peer), logprobs_of(home, version))
    assert [version.id in each.do(Inspect()).versions for each in node] == [True, True, False]
    assert not Path(version.folder).exists()
    assert "weights are gone" in logprobs_of(other, Version("gone", SPEC, "/gone"), home.peer).message


def test_a_version_that_has_left_its_source_is_read_from_its_folder(node):
    home, sampler, _ = node
    name, spec = home.tenant()
    version = home.publish(name, spec, write=True)
    home.do(Detach(name))

    assert_same_bits(logprobs_of(sampler, version, home.peer), logprobs_of(home, version))


def test_a_source_that_hangs_holds_up_only_the_samples_that_need_it(node):
    home, source, _ = node
    version, on_disk = source.publish(*source.tenant()), source.publish(*source.tenant(seed=1), write=True)
    with fault(source, "send SIGSTOP"):
        [waiting] = home.send(sample(version, 20, source=source.peer), user="waits")
        wait_until(lambda: not (source.folder / "fault-1").exists())
        home.do(sample(on_disk, 20), sample(None, 20), user="goes on")

    assert_same_bits(home.reply_to(waiting).outcome.completions[0].logprobs, logprobs_of(source, version))


def test_a_source_that_dies_has_its_samples_sent_again(node):
    home, _, source = node
    version = source.publish(*source.tenant())
    with fault(source, "send SIGKILL"):
        [call] = home.send(sample(version, 20, source=source.peer))
        source.processes[0].join()

    assert home.reply_to(call).outcome.kind == "stale"
    assert logprobs_of(home, version, source.peer).kind == "stale"


def test_a_helper_that_dies_or_is_dead_changes_no_bit(node):
    home, *helpers = node
    requests = [train("", LENGTHS)]
    with fault(helpers[0], "pass SIGKILL"):
        found = life(home, requests, helpers, steps=3)

    assert_same_bits(found, life(home, requests, steps=3))


def test_replicas_of_two_shards_share_a_batch_and_a_version(tmp_path):
    with replicas(save_family(tmp_path / "model", "llama"), tmp_path, 2, ranks=2) as (home, helper):
        requests = [train("", LENGTHS), train("", LENGTHS, 1)]
        assert_same_bits(life(home, requests, [helper]), life(home, requests))
        assert trained_tokens(helper)

        version = home.publish(*home.tenant())
        assert_same_bits(logprobs_of(helper, version, home.peer), logprobs_of(home, version))

"""The router's choices, over links that only hold what they are sent until the test answers it."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from engine.records.errors import UserError, WorkerLostError
from engine.records.sampling import Completion, Progress, PromptScoring, Sample, Samples, SamplingParams
from engine.records.training import Detach, Publish
from engine.records.weights import NEWEST_VERSIONS, AdapterSpec, Version
from engine.records.wire import Ok
from engine.runtime.processes.link import PendingCall
from engine.runtime.replicas import router as routing
from engine.runtime.replicas.home import HomeLink
from engine.runtime.replicas.replica import Replica
from engine.runtime.runtime import GroupRuntime
from tests.scheduling.rig import batch, idle
from tests.server import until

pytestmark = pytest.mark.anyio


def reply(replica, place=0):
    """Returns a sequence's tokens, which say where in its request it was and who drew it."""
    return [place, replica] * 20


class HoldingLink:
    def __init__(self, index):
        self.index = index
        self.url = f"tcp://replica-{index}"
        self.is_open = True
        self.calls = []
        self.cancelled = []

    def send(self, command, on_progress=None, *, user=""):
        call = PendingCall(on_progress, lambda: self.cancelled.append(command))
        self.calls.append((command, call))
        if not self.is_open:
            call.settle(WorkerLostError("gone"))
        return call

    @property
    def samples(self):
        return [command for command, _ in self.calls if isinstance(command, Sample)]

    def answer(self, error=None):
        calls, self.calls = self.calls, []
        for command, call in calls:
            call.device_s = 1.0
            if not call.is_settled:
                call.settle(error or (Samples(self.completions(command)) if isinstance(command, Sample) else Ok()))

    def completions(self, command):
        places = range(command.first_index, command.first_index + command.num_samples)
        return tuple(Completion(np.array(reply(self.index, place), np.int32), None, "length") for place in places)

    def die(self):
        self.is_open = False
        self.answer(WorkerLostError("gone"))


class Node:
    def __init__(self, count):
        self.replicas = [Replica(index, timeout_s=1) for index in range(count)]
        self.links = [HoldingLink(index) for index in range(count)]
        for replica, link in zip(self.replicas, self.links, strict=True):
            replica.link, replica._is_connected = link, True
        self.router = routing.Router(self.replicas)
        self.homes = [HomeLink(replica, self.replicas, self.router.publishes) for replica in self.replicas]

    def sample(self, prompt, count=1, version=None, on_progress=None, **options):
        command = Sample("t", version, np.array(prompt, np.int32), SamplingParams(128, seed=0), count, **options)
        return self.router.send(command, on_progress, user="ada")

    def publish(self, home, name, run="run"):
        version = Version(name, AdapterSpec(1, 0), name)
        self.homes[home].send(Publish(run, version))
        return version

    def places(self, prompt):
        """Counts the unanswered sequences that begin with this prompt, by replica."""
        return Counter(
            index
            for index, link in enumerate(self.links)
            for command in link.samples
            if command.prompt[: len(prompt)].tolist() == prompt
            for _ in range(command.num_samples)
        )

    def answer(self):
        for link in self.links:
            link.answer()


def text(seed, length):
    return np.random.default_rng(seed).integers(1000, size=length).tolist()


@pytest.mark.parametrize("shuffled", [False, True])
async def test_agents_spread_evenly_by_task_and_later_turns_stay(shuffled):
    node, order = Node(8), random.Random(0)
    episodes = [text(99, 600) + text(task, 400) for task in range(64) for _ in range(8)]
    first, moves = {}, 0
    for turn in range(3):
        for index in order.sample(range(512), 512) if shuffled else range(512):
            before = [replica.sequences for replica in node.replicas]
            node.sample(episodes[index])
            (place,) = [each.index for each in node.replicas if each.sequences > before[each.index]]
            moves += first.setdefault(index, place) != place
            episodes[index] = episodes[index] + reply(place) + text(1000 * turn + index + 100, 200)
        assert max(replica.sequences for replica in node.replicas) <= 72
        node.answer()
    assert moves <= 16
    # Few tasks are prefilled on more than one replica.
    assert len({(index // 8, place) for index, place in first.items()}) <= 80
    assert not any(replica.load or replica.sequences for replica in node.replicas)


async def test_next_turns_stay_while_another_replicas_agents_only_wait_for_their_tools():
    node = Node(2)
    prompts = [text(seed, 200) for seed in range(64)]
    for prompt in prompts:
        node.sample(prompt)
    on_first = [prompt for prompt in prompts if node.places(prompt) == {0: 1}]
    node.answer()
    for prompt in on_first:
        node.sample([*prompt, *reply(0), 7])
    assert [replica.sequences for replica in node.replicas] == [32, 0]


async def test_a_burst_on_one_prompt_uses_every_replica():
    node, prompt = Node(4), text(0, 300)
    for _ in range(256):
        node.sample(prompt)
    assert all(56 <= count <= 72 for count in node.places(prompt).values())


async def test_a_large_group_is_cut_and_joined_in_order_and_each_reply_is_found_again():
    node, prompt, streamed = Node(4), text(0, 50), []
    pending = node.sample(prompt, 35, on_progress=streamed.append, scoring=PromptScoring())
    assert sorted(node.places(prompt).values()) == [8, 9, 9, 9]
    assert [each.first_index for link in node.links for each in link.samples if each.scoring] == [0]
    ((last, call),) = node.links[3].calls
    call.on_progress(Progress(1, None))
    for link in reversed(node.links):
        link.answer()
    assert [int(each.tokens[0]) for each in (await pending.result()).completions] == list(range(35))
    assert (streamed, pending.device_s) == ([Progress(last.first_index + 1, None)], 4)

    next_turn = [*prompt, *reply(3, last.first_index), 7]
    node.sample(next_turn)
    assert node.places(next_turn) == {3: 1}


async def test_a_piece_that_fails_cancels_the_others_and_all_their_time_is_charged():
    node = Node(2)
    pending = node.sample(text(0, 50), 16)
    node.links[0].answer(UserError("too long"))
    assert len(node.links[1].cancelled) == 1
    node.links[1].answer(UserError("cancelled"))
    with pytest.raises(UserError, match="too long"):
        await pending.result()
    assert pending.device_s == 2


async def test_a_version_is_sampled_at_its_home_until_that_is_overloaded_and_then_copied_from_there():
    node = Node(3)
    version = node.publish(1, "v")
    for seed in range(9):
        node.sample(text(seed, 30), version=version)
    assert [[each.source for each in link.samples] for link in node.links] == [[node.replicas[1].peer], [None] * 8, []]

    node.answer()
    node.homes[1].send(Detach("run"))
    node.sample(text(0, 30), 24, version=version)
    assert not any(each.source for link in node.links for each in link.samples), "it is read from its folder"


@pytest.mark.parametrize("seed", range(4))
async def test_tenants_that_sample_in_waves_stay_at_their_homes_in_whatever_order_they_come(seed):
    node, order = Node(2), random.Random(seed)
    for wave in range(3):
        versions = [node.publish(tenant % 2, f"v{tenant}-{wave}", run=f"run-{tenant}") for tenant in range(4)]
        # The first wave alternates between the homes. In later ones, each tenant's samples come in a row.
        arrivals = [version for version in order.sample(versions, 4) for _ in range(12)] if wave else versions * 12
        for number, version in enumerate(arrivals):
            node.sample(text(number, 30), version=version)
        assert [replica.sequences for replica in node.replicas] == [24, 24]
        assert not any(each.source for link in node.links for each in link.samples)
        node.answer()

    node.sample(text(99, 30), 16, version=versions[0])
    assert node.places(text(99, 30)) == {0: 8, 1: 8}, "a large group spreads all the same"


async def test_one_tenants_waves_spread_evenly_every_time():
    node = Node(2)
    for wave in range(3):
        version = node.publish(0, f"v{wave}")
        for seed in range(4):
            node.sample(text(seed, 30), 8, version=version)
        assert [replica.sequences for replica in node.replicas] == [16, 16]
        node.answer()


async def test_a_version_whose_home_is_lost_is_not_looked_for_on_the_disk():
    node = Node(2)
    version = node.publish(0, "v")
    node.links[0].die()
    assert node.sample(text(0, 30), version=version).is_lost and not node.links[1].samples
    assert not node.sample(text(0, 30)).is_lost


async def test_a_lost_replica_is_released_only_once_those_that_died_with_it_have_been_reported(monkeypatch):
    monkeypatch.setattr("engine.runtime.runtime._PROBE_TIMEOUT_S", 60)
    node = Node(3)
    runtime = SimpleNamespace(_replicas=node.replicas, _router=node.router)
    node.links[0].die()
    release = asyncio.create_task(GroupRuntime.release_replica(runtime, 0))
    await until(lambda: node.links[1].calls and node.links[2].calls)
    node.links[1].answer()
    node.links[2].die()
    await idle()
    assert not release.done(), "its runs would be placed on the other dead replica"
    node.replicas[2]._report_loss("it was killed")
    await asyncio.wait_for(release, 10)


async def test_a_home_learns_that_an_old_version_is_still_sampled():
    node = Node(2)
    old, *_ = [node.publish(0, f"v{number}") for number in range(NEWEST_VERSIONS + 1)]
    node.sample(text(0, 30), 16, version=old)
    assert node.places(text(0, 30)) == {0: 16}
    node.sample(text(1, 30), version=old)
    assert node.places(text(1, 30)) == {1: 1}


async def test_a_replica_that_stops_answering_holds_up_no_sample_and_helps_no_batch(monkeypatch):
    monkeypatch.setattr(routing, "PROBE_S", 0.01)
    node, prompt = Node(2), text(0, 30)
    pending = node.sample(prompt)
    await until(lambda: node.links[1].samples)
    node.links[1].answer()
    assert len((await pending.result()).completions) == 1 and node.links[0].cancelled == node.links[0].samples

    node.homes[1].send(batch("run", 0))
    assert node.links[1].calls[-1][0].helpers == ()
    node.sample(prompt)
    assert len(node.links[1].samples) == 1
    node.links[1].answer()
    with anyio.fail_after(10):
        await node.router.send(Detach("t")).result()

    node.links[0].answer()
    node.homes[1].send(batch("run", 0))
    assert node.links[1].calls[-1][0].helpers == (node.replicas[0].peer,)


async def test_a_suspect_goes_to_one_replica_and_an_isolated_one_has_its_replica_to_itself(monkeypatch):
    monkeypatch.setattr(routing, "PROBE_S", 0.01)
    node = Node(3)
    node.sample(text(0, 30), 48, is_suspect=True)
    await until(lambda: node.replicas[0].is_stalled)
    assert node.places(text(0, 30)) == {0: 48}
    node.answer()

    node.sample(text(0, 30), 48, is_suspect=True, isolated_on=2)
    node.sample(text(1, 30), 480)
    assert node.places(text(0, 30)) == {2: 48} and set(node.places(text(1, 30))) == {0, 1}
    node.answer()
    node.sample(text(2, 30), 48)
    assert len(node.places(text(2, 30))) == 3

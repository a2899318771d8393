"""Requests that crash replicas, on a node of scripted workers whose restarts take until nothing else can happen."""

import random

import pytest

from engine.records.errors import Failure
from engine.records.sampling import Sample
from engine.records.training import Detach, ForwardBackward
from tests.scheduling.rig import SPEC, Rig, Worker, batch, history, idle, sample

pytestmark = pytest.mark.anyio

POISON = 666
STRUCK_OUT = "stopped the worker 2 times while it ran alone"


def is_poison(command):
    if isinstance(command, ForwardBackward):
        return command.batch.tokens[0] == POISON
    return isinstance(command, Sample) and command.prompt[0] == POISON


class Node:
    """Stands in for the router, which it does by chance, and for the state machine."""

    def __init__(self, rig, seed, count=6):
        self.rig, self.tenants, self.dice = rig, rig.tenants, random.Random(seed)
        self.workers = {index: Worker(rig.epoch) for index in range(count)}
        self.crashed, self.homes = [], {}
        self.tenants.route_samples(rig.epoch, self)

    @property
    def up(self):
        return [index for index, worker in self.workers.items() if not worker.is_dead]

    def send(self, command, on_progress=None, *, user=""):
        assert not isinstance(command, Detach)
        index = self.dice.choice(self.up) if command.isolated_on is None else command.isolated_on
        return self.workers[index].send(command, on_progress, user=user)

    async def new_run(self, owner):
        request = await self.rig.lanes.training.create(await self.rig.new_session(owner), 0, SPEC)
        await self.work()
        return (await self.outcome(request)).run_id

    async def outcome(self, request):
        return (await self.rig.future(request)).outcome

    async def grant(self):
        await idle()
        while self.tenants.lifecycle_requests.statistics().current_buffer_used:
            tenant = self.tenants.find(self.tenants.lifecycle_requests.receive_nowait().tenant)
            if not tenant.is_open:
                home = min(self.up, key=list(self.homes.values()).count)
                if tenant.training:
                    self.homes[tenant.id] = home
                await self.tenants.attach(tenant.id, self.workers[home] if tenant.training else None)

    async def crash(self, index):
        self.crashed.append(index)
        self.workers[index].die()
        await idle()
        runs = [run for run, home in self.homes.items() if home == index]
        self.homes = {run: home for run, home in self.homes.items() if home != index}
        await self.tenants.evict(index, runs)

    async def work(self):
        """Runs commands until the running replicas have none."""
        await self.grant()
        while busy := [index for index in self.up if self.workers[index].calls]:
            worker = self.workers[index := self.dice.choice(busy)]
            if any(is_poison(call.command) for call in worker.calls):
                await self.crash(index)
            else:
                worker.answer(worker.calls.popleft())
            await self.grant()

    async def work_through_restarts(self):
        await self.work()
        while len(self.up) < len(self.workers):
            for index in self.workers.keys() - self.up:
                self.workers[index] = Worker(self.rig.epoch)
                self.tenants.note_restart(index, is_up=True)
            await self.work()


@pytest.mark.parametrize("seed", range(4))
async def test_a_sample_crashes_two_replicas_at_most_and_holds_up_no_later_one(tmp_path, seed):
    async with Rig(tmp_path) as rig:
        node = Node(rig, seed)
        sampler = await rig.lanes.sampling.create(await rig.new_session(), 0, None)
        requests = [await rig.ask(sampler, sample(mark)) for mark in [*range(40), POISON, *range(40)]]
        await node.work()
        assert len(node.crashed) == 2 and await node.outcome(requests[40]) is None

        later = [await rig.ask(sampler) for _ in range(20)]
        assert sum(len(worker.calls) for worker in node.workers.values()) == len(later)
        await node.work_through_restarts()

        outcomes = [await node.outcome(request) for request in requests + later]
        assert STRUCK_OUT in outcomes.pop(40).message and all(history(each) == [] for each in outcomes)
        assert len(set(node.crashed)) == 2 and len(node.crashed) <= 5


@pytest.mark.parametrize("seed", range(4))
async def test_a_batch_stops_the_runs_of_one_other_replica_at_most(tmp_path, seed):
    async with Rig(tmp_path) as rig:
        node = Node(rig, seed)
        guilty, *others = [await node.new_run(f"user-{number}") for number in range(6)]
        requests = [await rig.submit(guilty, batch(guilty, mark)) for mark in (1, POISON, 2)]
        for run in others:
            await rig.submit(run, batch(run, 3))
        await node.work()
        assert len(node.crashed) == 2 and not any(rig.tenants.find(run).is_needed for run in others)

        await node.work_through_restarts()
        first, failed, last = [await node.outcome(request) for request in requests]
        assert STRUCK_OUT in failed.message and (history(first), history(last)) == ([1], [1, 2])
        assert len(set(node.crashed)) == 2


async def test_many_poisonous_samples_all_fail_and_no_other_does(tmp_path):
    async with Rig(tmp_path) as rig:
        node = Node(rig, 0, count=40)
        sampler = await rig.lanes.sampling.create(await rig.new_session(), 0, None)
        marks = [POISON, 1, 2, 3, 4] * 4
        requests = [await rig.ask(sampler, sample(mark)) for mark in marks]
        await node.work_through_restarts()

        outcomes = [await node.outcome(request) for request in requests]
        assert None not in outcomes
        assert [isinstance(each, Failure) for each in outcomes] == [mark == POISON for mark in marks]


async def test_a_bystander_of_two_losses_goes_on_elsewhere_if_its_replica_cannot_start(tmp_path):
    async with Rig(tmp_path) as rig:
        node = Node(rig, 0)
        run = await node.new_run("ada")
        request = await rig.submit(run, batch(run, 1))
        for _ in range(2):
            await node.crash(node.homes[run])
            await node.grant()
        assert run not in node.homes

        rig.tenants.note_restart(node.crashed[-1], is_up=False)
        await node.work()
        assert history(await node.outcome(request)) == [1]

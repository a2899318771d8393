"""A placement, a scheduler and a store that only keep books, so that the real queue can run thousands of events."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import anyio

from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.settings import LifecycleSettings
from engine.records.errors import ServerError, StartupError, WorkerLostError


class Backend:
    """Each slow step takes the next of `script`: how many turns of the loop it lasts, and whether it fails."""

    can_prewarm = True
    epoch = 0

    def __init__(self, script=(), replicas=1):
        self.replicas = replicas
        self.script = iter(script)
        self.breaches = []  # kept, since the runner turns an effect's own assertion into a `Failed`
        self.allocated = {}
        self.published = []
        self.url = self.route = None
        self.slots = {}  # Each tenant is mapped to its home's link, or to None.
        self.disk_is_full = False

    @contextmanager
    def lifecycle(self, **settings):
        requests, self.lifecycle_requests = anyio.create_memory_object_stream(math.inf)
        with requests, self.lifecycle_requests:
            yield Lifecycle.open(LifecycleSettings(**settings), self, self, self)

    def expect(self, holds, breach):
        if not holds:
            self.breaches.append(breach)

    async def step(self, error=None):
        turns, fails = next(self.script, (0, False))
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        if fails and error:
            raise error

    # Placement

    async def start(self, epoch, ask_for_trainer):
        self.expect(not self.allocated, "runtimes overlap")
        await self.step(StartupError("no room"))
        self.allocated[epoch] = runtime = Runtime(self, epoch, ask_for_trainer)
        with anyio.CancelScope(shield=True):  # a start that ends after it was cancelled
            await self.step()
        return runtime

    # The store's proxy URL

    def publish(self, epoch, url):
        if self.disk_is_full:
            raise ServerError("the disk is full")
        self.expect(epoch in self.allocated and epoch not in self.published, "a stale or second URL")
        self.published.append(epoch)
        self.url = url

    def retract(self):
        self.url = None

    # The scheduler's tenants

    def __iter__(self):
        return iter(())

    def owner_of(self, tenant):
        return None

    def route_samples(self, epoch, link):
        self.expect(link.proxy_url == self.url, "samples go past the published URL")
        self.route = link

    def stop_samples(self):
        self.route = None

    async def attach(self, tenant, trainer):
        self.expect(tenant not in self.slots, "two slots for one tenant")
        await self.step(ServerError("a damaged snapshot"))
        self.expect(not (trainer and trainer.is_released), "attached to a released replica")
        self.slots[tenant] = trainer

    async def detach(self, tenant, *, save):
        await self.step(WorkerLostError("the worker died"))
        self.slots.pop(tenant, None)

    async def evict(self, replica, runs):
        await self.step()
        for run in runs:
            self.slots.pop(run, None)

    def note_restart(self, replica, *, is_up):
        pass

    async def close_all(self, *, save):
        await self.step()
        self.slots.clear()

    def refuse(self, tenant, error, rival):
        pass

    async def remove_versions(self, tenant):
        pass

    def forget(self, tenant):
        self.expect(tenant not in self.slots, "forgotten with a slot")


class Runtime:
    worker_pids = ()

    def __init__(self, backend, epoch, ask_for_trainer):
        self.ask_for_trainer = ask_for_trainer
        self.backend = backend
        self.epoch = epoch
        self.placement_group, self.proxy_url = f"group-{epoch}", f"tcp://proxy-{epoch}"
        self.sampler = self
        self.has_trainer = False
        self.crashed = anyio.Event()
        self.homes = [
            SimpleNamespace(crashed=anyio.Event(), is_released=False, send=self.send) for _ in range(backend.replicas)
        ]

    def send(self, command, *, user):
        return SimpleNamespace(result=anyio.lowlevel.checkpoint)

    async def start_trainer(self):
        self.backend.expect(not self.has_trainer, "two trainers")
        await self.backend.step(RuntimeError("a bug in placement"))
        self.has_trainer = True
        return self.homes

    async def stop_trainer(self):
        await self.backend.step(WorkerLostError("the worker died"))
        self.has_trainer = False

    async def lost(self):
        await self.crashed.wait()
        return "the worker was killed"

    async def replica_lost(self, replica):
        await self.homes[replica].crashed.wait()
        return "the replica was killed"

    async def release_replica(self, replica):
        home = self.homes[replica]
        self.backend.expect(not any(each is home for each in self.backend.slots.values()), "released under a run")
        home.is_released = True
        home.crashed.set()  # This ends a watcher that a failed command has overtaken.
        home.crashed = anyio.Event()
        await self.backend.step()

    async def start_replica(self, replica):
        self.backend.expect(self.homes[replica].is_released, "a replica was started twice")
        await self.backend.step(StartupError("no room"))
        self.backend.expect(self.epoch in self.backend.allocated, "a replica was started after the release")
        self.homes[replica].is_released = False

    async def release(self):
        backend = self.backend
        backend.expect(not (backend.url or backend.route or backend.slots), "released while in use")
        await backend.step()
        del backend.allocated[self.epoch]

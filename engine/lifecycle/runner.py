"""Carries out the state machine's effects, and makes no decisions of its own.

Quick effects run in the queue's consumer, in order. Each slow effect runs as a task of its own, and reports back
through the queue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.lifecycle.devices import DeviceClaim
from engine.lifecycle.queue import EventQueue, error_of
from engine.records.errors import OverloadedError, ServerError, WarmloopError, WorkerLostError
from engine.runtime.interface import Link, Placement, Runtime
from engine.scheduling.tenants import Tenants
from engine.store.proxy import Proxy
from statemachine import effects as fx
from statemachine.events import Create, NeedFallback, Resume
from statemachine.reports import Done, Failed, ReplicaLost, RuntimeLost
from statemachine.terms import Outcome, ReplicaId, RuntimeInfo

log = structlog.get_logger()


@dataclass
class _Running:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Allocation:
    runtime: Runtime
    # These are the scopes of the tasks that wait to report a loss.
    watchers: set[anyio.CancelScope] = field(default_factory=set)
    # While the trainer is up, this has a link for each replica.
    trainers: Sequence[Link] = ()


class EffectRunner:
    def __init__(
        self,
        placement: Placement,
        tenants: Tenants,
        proxy: Proxy,
        *,
        queue: EventQueue,
        tasks: TaskGroup,
        drain_timeout_s: float,
        claim: DeviceClaim | None,
    ) -> None:
        self._placement = placement
        self._tenants = tenants
        self._proxy = proxy
        self._queue = queue
        self._tasks = tasks
        self._drain_timeout_s = drain_timeout_s
        self._claim = claim
        self._running: dict[fx.SlowEffect, _Running] = {}
        # Each runtime is kept here under its epoch, from the end of its start until it is freed.
        self._allocations: dict[int, _Allocation] = {}
        self._freeing = anyio.Lock()

    def runtime(self, epoch: int) -> Runtime | None:
        allocation = self._allocations.get(epoch)
        return allocation.runtime if allocation else None

    def carry_out(self, effect: fx.Effect) -> None:
        match effect:
            case fx.SlowEffect():
                self._running[effect] = _Running()
                self._tasks.start_soon(self._run, effect)
            case fx.CancelEffect(slow):
                if running := self._running.get(slow):
                    running.scope.cancel()
            case fx.Discard(epoch):
                self._tasks.start_soon(self._discard, epoch)
            case fx.PublishUrl(runtime):
                self._publish(runtime)
            case fx.RetractUrl():
                self._retract()
            case fx.Forget(tenant):
                self._tenants.forget(tenant)
                self._tasks.start_soon(self._tenants.remove_versions, tenant)
            # `UNAVAILABLE` is left out, because at a shutdown pending requests stay in the journal for the next server.
            case fx.Answer(Create(tenant) | Resume(tenant), Outcome.GONE | Outcome.CONFLICT | Outcome.FAILED):
                self._tenants.refuse(tenant, error_of(effect), effect.rival)

    def _publish(self, runtime: RuntimeInfo) -> None:
        try:
            self._proxy.publish(runtime.epoch, runtime.proxy_url)
        except ServerError as error:
            self._queue.post(RuntimeLost(runtime.epoch, cause=f"the proxy URL could not be published: {error}"))
        else:
            self._tenants.route_samples(runtime.epoch, self._allocations[runtime.epoch].runtime.sampler)

    def _retract(self) -> None:
        self._tenants.stop_samples()
        try:
            self._proxy.retract()
        except ServerError as error:
            # Samples have stopped all the same, and the next runtime's URL overwrites this one.
            log.warning("the old proxy URL is still in the store", reason=str(error))

    async def _run(self, effect: fx.SlowEffect) -> None:
        running = self._running[effect]
        try:
            with running.scope:
                self._queue.post(Done(effect, await self._do(effect)))
                self._watch_what_started(effect)
        except WorkerLostError as error:
            if isinstance(effect, fx.Attach | fx.Detach) and effect.home:
                self._queue.post(ReplicaLost(effect.epoch, effect.home, cause=str(error)))
            else:
                self._queue.post(RuntimeLost(effect.epoch, cause=str(error)))
        except WarmloopError as error:
            self._queue.post(Failed(effect, cause=str(error)))
        except Exception as error:
            if isinstance(effect, fx.Release):
                # No row takes a failed release, so the machine would stay in DRAINING for ever.
                raise
            log.exception("an effect crashed", effect=effect)
            self._queue.post(Failed(effect, cause=f"the server failed unexpectedly: {error!r}"))
        finally:
            del self._running[effect]
            running.ended.set()

    async def _do(self, effect: fx.SlowEffect) -> RuntimeInfo | None:
        match effect:
            case fx.StartRuntime():
                return await self._start(effect.epoch)
            case fx.StartTrainer() | fx.StartFallback():
                allocation = self._allocations[effect.epoch]
                allocation.trainers = await allocation.runtime.start_trainer()
            case fx.StopTrainer():
                allocation = self._allocations[effect.epoch]
                allocation.trainers = ()
                await allocation.runtime.stop_trainer()
            case fx.Attach():
                trainers = self._allocations[effect.epoch].trainers
                await self._tenants.attach(effect.tenant, trainers[effect.home.index] if effect.home else None)
            case fx.Detach():
                await self._tenants.detach(effect.tenant, save=effect.save)
            case fx.Release():
                await self._release(effect)
            case fx.ReleaseReplica():
                await self._until_cancelled_effects_end()
                await self._tenants.evict(effect.replica.index, effect.runs)
                await self._allocations[effect.epoch].runtime.release_replica(effect.replica.index)
            case fx.StartReplica():
                await self._start_replica(effect.epoch, effect.replica.index)
            case fx.IdleTimer() | fx.Backoff() | fx.ReplicaBackoff() | fx.BalanceTimer():
                await anyio.sleep(effect.delay_s)
        return None

    async def _start(self, epoch: int) -> RuntimeInfo:
        if self._claim:
            await self._claim.take(await self._placement.demand())
        runtime = await self._placement.start(epoch, partial(self._need_fallback, epoch))
        self._allocations[epoch] = _Allocation(runtime)
        return RuntimeInfo(epoch, runtime.placement_group, runtime.proxy_url)

    async def _start_replica(self, epoch: int, replica: int) -> None:
        try:
            await self._allocations[epoch].runtime.start_replica(replica)
        except Exception:
            self._tenants.note_restart(replica, is_up=False)
            raise
        self._tenants.note_restart(replica, is_up=True)

    async def _need_fallback(self, epoch: int) -> None:
        try:
            await self._queue.submit(NeedFallback(epoch))
        except OverloadedError as error:
            raise WorkerLostError(str(error)) from error

    def _watch_what_started(self, effect: fx.SlowEffect) -> None:
        """Begins to watch for losses. That follows the start's `Done`, or the machine would take them for stale."""
        if isinstance(effect, fx.StartRuntime):
            watched = [None, *map(ReplicaId, range(self._placement.replicas))]
        elif isinstance(effect, fx.StartReplica):
            watched = [effect.replica]
        else:
            return
        allocation = self._allocations[effect.epoch]
        for replica in watched:
            scope = anyio.CancelScope()
            allocation.watchers.add(scope)
            self._tasks.start_soon(self._watch, allocation, replica, scope)

    async def _watch(self, allocation: _Allocation, replica: ReplicaId | None, scope: anyio.CancelScope) -> None:
        runtime = allocation.runtime
        with scope:
            if replica:
                self._queue.post(ReplicaLost(runtime.epoch, replica, cause=await runtime.replica_lost(replica.index)))
            else:
                self._queue.post(RuntimeLost(runtime.epoch, cause=await runtime.lost()))
        allocation.watchers.discard(scope)

    async def _until_cancelled_effects_end(self) -> None:
        """Waits for the cancelled effects, so that none of them allocates or attaches after a release."""
        for running in [running for running in self._running.values() if running.scope.cancel_called]:
            await running.ended.wait()

    async def _release(self, release: fx.Release) -> None:
        async with self._freeing:
            await self._until_cancelled_effects_end()
            with anyio.move_on_after(self._drain_timeout_s) as deadline:
                await self._tenants.close_all(save=release.save)
            if deadline.cancelled_caught:
                log.warning("saving ran past --drain-timeout; the journal will restore the rest")
            await self._free(release.epoch)
            # Every start ends in a release, even one that failed or never got room on its devices.
            if self._claim:
                self._claim.give_back()

    async def _discard(self, epoch: int) -> None:
        async with self._freeing:
            await self._free(epoch)

    async def _free(self, epoch: int) -> None:
        if allocation := self._allocations.pop(epoch, None):
            for watcher in allocation.watchers:
                watcher.cancel()
            await allocation.runtime.release()

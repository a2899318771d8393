"""All open tenants, and what the lifecycle does to them. The state machine decides when."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import anyio

from engine.records.errors import NotFoundError, ServerError, UserError, WarmloopError
from engine.records.training import Attach, Detach
from engine.runtime.interface import Link
from engine.scheduling.accounts.presence import Client
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.tenant import LifecycleRequest, Tenant
from engine.store import Run

_STRIKES = 2
_REPLAY_STRIKES = 5  # it has succeeded before, so bad luck is likelier


class _Slot(NamedTuple):
    owner: str
    trainer: Link | None  # None for a sampler


class Tenants:
    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._store = context.store
        self._tenants: dict[str, Tenant] = {}
        self._slots: dict[str, _Slot] = {}  # by tenant; a closed one keeps its slot until it is detached
        self._requests, self.lifecycle_requests = anyio.create_memory_object_stream[LifecycleRequest](math.inf)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._tenants.values()))

    def find(self, tenant_id: str | None) -> Tenant | None:
        return self._tenants.get(tenant_id or "")

    def owner_of(self, tenant_id: str) -> str | None:
        """Also of one that is closed, for as long as its session is listed."""
        if tenant := self.find(tenant_id):
            return tenant.client.owner
        with suppress(NotFoundError):
            return self._store.sessions.get(tenant_id.partition(":")[0]).owner
        return None

    def add(self, tenant_id: str, client: Client, run: Run | None = None) -> Tenant:
        tenant = Tenant(tenant_id, client, run, self._requests.send_nowait, self._is_held_back, self._context)
        self._tenants[tenant_id] = tenant
        client.tenants.add((self._context.base_model, tenant_id))
        return tenant

    def for_samples(self, client: Client, run_id: str | None) -> Tenant:
        """Sampling a full fine-tuning run belongs to that run; all other sampling to its session."""
        source = self.find(run_id)
        if source and source.kind == "full":
            if source.is_dormant:
                source.wake()
            return source
        tenant_id = f"{client.session_id}:sampling"
        return self.find(tenant_id) or self.add(tenant_id, client)

    def route_samples(self, epoch: int, link: Link) -> None:
        self._context.route.epoch, self._context.route.link = epoch, link
        for tenant in self:
            tenant.sampling.offer()

    def stop_samples(self) -> None:
        self._context.route.link = None

    async def attach(self, tenant_id: str, trainer: Link | None) -> None:
        """Give it a slot, pristine or from its snapshot, and open its lanes. A sampler needs no `trainer`.

        Raises `WorkerLostError`, or another `WarmloopError` for the tenant's own trouble. If it is cancelled,
        `close_all` must follow.
        """
        tenant = self.find(tenant_id)
        if tenant is None:
            raise NotFoundError(f"there is no tenant {tenant_id!r}")
        if tenant.training:
            assert trainer is not None
            run = self._store.runs.get(tenant_id)
            snapshot = self._store.folders.get(run.snapshot) if run.snapshot else None
            await trainer.send(Attach(tenant_id, run.spec, snapshot), user=run.owner).result()
        self._slots[tenant_id] = _Slot(tenant.client.owner, trainer if tenant.training else None)
        if self.find(tenant_id) is not tenant:
            return
        if tenant.training and trainer:
            tenant.training.open(trainer)
        tenant.sampling.open()

    async def detach(self, tenant_id: str, *, save: bool) -> None:
        """Free its slot, and take its versions out of the sampler if one is up. Raises `WorkerLostError`."""
        if tenant := self.find(tenant_id):
            await self._park([tenant], save=save)
        owner, trainer = self._slots.pop(tenant_id, ("", None))
        for call in [link.send(Detach(tenant_id), user=owner) for link in {trainer, self._context.route.link} if link]:
            await call.result()

    async def close_all(self, *, save: bool) -> None:
        """Park every tenant. Without `save`, the runtime has crashed. Never fails, and may be cancelled."""
        culprit = None if save else self._context.admission.quarantine.crashed()
        self._slots.clear()
        await self._park(list(self), save=save)
        if culprit:
            self._fail_if_struck_out(culprit)

    def refuse(self, tenant_id: str, error: WarmloopError, rival_id: str | None = None) -> None:
        """It gets no slot, so the requests that waited for one fail. Its stored state stays."""
        if rival := self.find(rival_id):
            error = type(error)(f"{error}. That run belongs to {rival.client.owner}; an admin can `warmloop stop` it")
        if tenant := self.find(tenant_id):
            for lane in tenant.lanes:
                lane.fail_pending(error)

    def forget(self, tenant_id: str) -> None:
        """Drop a deleted tenant's lanes, journal and snapshot. Its checkpoints stay."""
        if tenant := self.find(tenant_id):
            self.close(tenant, UserError(f"{tenant_id} was unloaded"))

    async def remove_versions(self, tenant_id: str) -> None:
        await self._store.folders.remove([self._store.folders.versions_of(tenant_id)])

    def close(self, tenant: Tenant, error: WarmloopError) -> None:
        """Fail its pending requests, and take no more. Its slot stays until it is detached."""
        del self._tenants[tenant.id]
        tenant.client.tenants.discard((self._context.base_model, tenant.id))
        for lane in tenant.lanes:
            lane.recall()
            lane.fail_pending(error)
        if tenant.training:
            # On a full disk the run stays stored, until its session ends.
            with suppress(ServerError), self._store.database.transaction():
                tenant.training.erase()
                self._store.runs.close(tenant.id)

    def silent(self, timeout_s: float) -> list[str]:
        """The tenants whose clients have all been silent that long. Their pending work is to be parked with them."""
        return [tenant.id for tenant in self if all(each.is_silent(timeout_s) for each in self._clients_of(tenant))]

    def defer_if_unwanted(self, tenant: Tenant, timeout_s: float) -> bool:
        """If no client has been heard for that long, the tenant's work waits, and it asks again when one returns."""
        clients = self._clients_of(tenant)
        tenant.is_dormant = tenant.is_needed and all(client.is_unheard(timeout_s) for client in clients)
        if tenant.is_dormant:
            for client in clients:
                client.on_return.add(tenant.wake)
        return tenant.is_dormant

    def shut(self) -> None:
        self._requests.close()
        self.lifecycle_requests.close()

    async def _park(self, tenants: list[Tenant], *, save: bool) -> None:
        attached = [tenant for tenant in tenants if tenant.is_open]
        for tenant in attached:
            for lane in tenant.lanes:
                lane.pause()
        try:
            if save:
                async with anyio.create_task_group() as saving:
                    for tenant in attached:
                        if tenant.snapshotter:
                            saving.start_soon(tenant.snapshotter.take, True)
        finally:
            for tenant in attached:
                if self.find(tenant.id) is tenant:
                    for lane in tenant.lanes:
                        lane.recall()
                    if tenant.is_needed:
                        tenant.wake()

    def _clients_of(self, tenant: Tenant) -> list[Client]:
        clients = self._context.presence.clients
        return [clients[session_id] for session_id in tenant.served_sessions if session_id in clients]

    def _is_held_back(self, sample: Job) -> bool:
        source = self.find(sample.entry.run_id)
        if not (source and source.training and source.training.holds_back(sample)):
            return False
        if source.is_dormant:
            source.wake()
        return True

    def _fail_if_struck_out(self, culprit: Job) -> None:
        error = ServerError(f"this request stopped the worker {culprit.strikes} times while it ran alone")
        tenant = self.find(culprit.lane.tenant)
        if culprit.pending and culprit.strikes >= _STRIKES:
            culprit.lane.fail(culprit, error)
        elif culprit.strikes >= _REPLAY_STRIKES and tenant and tenant.training:
            tenant.training.give_up(error)

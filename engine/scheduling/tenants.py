"""This module holds a model's open tenants, and carries out what the state machine decides for them."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import anyio

from engine.records.errors import NotFoundError, ServerError, UserError, WarmloopError
from engine.records.training import Detach
from engine.runtime.interface import Link
from engine.scheduling.accounts.presence import Client
from engine.scheduling.queue.commands import attach_command
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.sampling.lane import SamplingLane
from engine.scheduling.tenant import LifecycleRequest, Tenant
from engine.store import Run

# A request fails once it has crashed the worker this many times while it ran alone.
_STRIKES = 2
# A replayed request gets more tries: it has succeeded before, so bad luck is the likelier cause.
_REPLAY_STRIKES = 5


class _Slot(NamedTuple):
    owner: str
    # A tenant that only samples has no trainer.
    trainer: Link | None


class Tenants:
    """The open tenants of one base model. They ask the lifecycle for slots through `lifecycle_requests`."""

    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._store = context.store
        self._quarantine = context.admission.quarantine
        self._tenants: dict[str, Tenant] = {}
        # The key is the tenant's id. A closed tenant keeps its slot until it is detached.
        self._slots: dict[str, _Slot] = {}
        # These parked runs have isolated jobs, and ask for no slot until the replica for those has been started again.
        self._isolated: list[Tenant] = []
        self._requests, self.lifecycle_requests = anyio.create_memory_object_stream[LifecycleRequest](math.inf)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._tenants.values()))

    def find(self, tenant_id: str | None) -> Tenant | None:
        return self._tenants.get(tenant_id or "")

    def owner_of(self, tenant_id: str) -> str | None:
        """Returns the tenant's owner. A closed tenant's owner is known for as long as its session is stored."""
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
        """Returns the tenant that a sample belongs to: the run if that is a full fine-tune, or else the session's."""
        source = self.find(run_id)
        if source and source.kind == "full":
            if source.is_dormant:
                source.wake()
            return source
        tenant_id = f"{client.session_id}:sampling"
        return self.find(tenant_id) or self.add(tenant_id, client)

    def route_samples(self, epoch: int, link: Link) -> None:
        """Starts sending samples to the runtime of this epoch."""
        self._context.route.epoch = epoch
        self._context.route.link = link
        for tenant in self:
            tenant.sampling.offer()

    def stop_samples(self) -> None:
        self._context.route.link = None

    async def attach(self, tenant_id: str, trainer: Link | None) -> None:
        """Gives the tenant a slot, fresh or from its snapshot, and opens its lanes.

        A tenant that only samples needs no `trainer`. This raises `WorkerLostError`, or another `WarmloopError` if the
        trouble is the tenant's own. If the call is cancelled, `close_all` must follow.
        """
        tenant = self.find(tenant_id)
        if tenant is None:
            raise NotFoundError(f"there is no tenant {tenant_id!r}")
        if tenant.training:
            assert trainer is not None
            await trainer.send(attach_command(tenant_id, self._store), user=tenant.training.owner).result()
        self._slots[tenant_id] = _Slot(tenant.client.owner, trainer if tenant.training else None)
        if self.find(tenant_id) is not tenant:
            return
        if tenant.training and trainer:
            tenant.training.open(trainer)
        tenant.sampling.open()
        self._context.admission.stop_waiting_for(tenant_id)

    async def detach(self, tenant_id: str, *, save: bool) -> None:
        """Frees the tenant's slot, and takes its versions out of the sampler if one is up. Raises `WorkerLostError`."""
        if tenant := self.find(tenant_id):
            await self._park([tenant], save=save)
        owner, trainer = self._slots.pop(tenant_id, ("", None))
        links = dict.fromkeys([trainer, self._context.route.link])
        for call in [link.send(Detach(tenant_id), user=owner) for link in links if link]:
            await call.result()

    async def close_all(self, *, save: bool) -> None:
        """Parks every tenant.

        Without `save`, the runtime is taken to have crashed. This never fails, and may be cancelled.
        """
        culprit = None if save else self._quarantine.crashed()
        self._slots.clear()
        self._quarantine.isolation.resume(None)
        self._wake_isolated()
        await self._park(list(self), save=save)
        if culprit:
            self._fail_if_struck_out(culprit)
        waiting = (tenant for tenant in self if tenant.training and tenant.is_needed and not tenant.is_dormant)
        self._quarantine.waiting_runs = {tenant.id for tenant in waiting}

    async def evict(self, replica: int, run_ids: Collection[str]) -> None:
        """Parks the runs of a replica that has been lost, and has its samples sent again."""
        runs = [tenant for run_id in run_ids if (tenant := self.find(run_id))]
        lost = {job for tenant in self for job in tenant.sampling.resend_lost()}
        lost.update(job for run in runs if run.training for job in run.training.in_flight)
        culprit = self._quarantine.replica_crashed(replica, lost)
        for run_id in run_ids:
            self._slots.pop(run_id, None)
        await self._park(runs, save=False)
        if culprit:
            self._fail_if_struck_out(culprit)

    def note_restart(self, replica: int, *, is_up: bool) -> None:
        """Sends the isolated jobs that wait for this replica's start: to it, or to any other if it has failed.

        Their runs get their homes as usual. A replica that has just started has no runs, so no other has fewer.
        """
        if replica == self._quarantine.isolation.replica:
            self._quarantine.isolation.resume(replica if is_up else None)
            self._wake_isolated()
            self._context.admission.offer_isolated()

    def refuse(self, tenant_id: str, error: WarmloopError, rival_id: str | None = None) -> None:
        """Fails the requests that waited for a slot which the tenant will not get. Its stored state stays."""
        if rival := self.find(rival_id):
            error = type(error)(f"{error}. That run belongs to {rival.client.owner}; an admin can `warmloop stop` it")
        if tenant := self.find(tenant_id):
            for lane in tenant.lanes:
                lane.fail_pending(error)
        self._context.admission.stop_waiting_for(tenant_id)

    def forget(self, tenant_id: str) -> None:
        """Drops a deleted tenant's lanes, journal and snapshot. Its checkpoints stay."""
        if tenant := self.find(tenant_id):
            self.close(tenant, UserError(f"{tenant_id} was unloaded"))

    async def remove_versions(self, tenant_id: str) -> None:
        """Removes a deleted run's unnamed versions. If the disk fails, housekeeping tries again."""
        with suppress(ServerError):
            await self._store.folders.remove([self._store.folders.versions_of(tenant_id)])

    def close(self, tenant: Tenant, error: WarmloopError) -> None:
        """Fails the tenant's pending requests, and takes no more. Its slot stays until it is detached."""
        del self._tenants[tenant.id]
        tenant.client.tenants.discard((self._context.base_model, tenant.id))
        for lane in tenant.lanes:
            lane.recall()
            lane.fail_pending(error)
        self._context.admission.stop_waiting_for(tenant.id)
        if tenant.training:
            tenant.training.journal.jobs.clear()
            # On a full disk the run stays stored, until its session ends.
            with suppress(ServerError):
                self._store.close_run(tenant.training.run)

    def silent(self, timeout_s: float) -> list[str]:
        """Returns the tenants whose clients have all been silent that long.

        Their pending work is to be parked with them.
        """
        return [tenant.id for tenant in self if all(each.is_silent(timeout_s) for each in self._clients_of(tenant))]

    def defer_if_unwanted(self, tenant: Tenant, timeout_s: float) -> bool:
        """Makes the tenant dormant if none of its clients has been heard for that long, and returns whether it is.

        Its work then waits, and it asks for a slot again when a client returns.
        """
        clients = self._clients_of(tenant)
        tenant.is_dormant = tenant.is_needed and all(client.is_unheard(timeout_s) for client in clients)
        if tenant.is_dormant:
            for client in clients:
                client.on_return.add(tenant.wake)
            self._context.admission.stop_waiting_for(tenant.id)
        return tenant.is_dormant

    def shut(self) -> None:
        self._requests.close()
        self.lifecycle_requests.close()

    async def _park(self, tenants: list[Tenant], *, save: bool) -> None:
        """Closes the tenants' lanes, after a snapshot if `save` is set. Those with work left ask for a slot again."""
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
                    if self._awaits_replica(tenant):
                        self._isolated.append(tenant)
                    elif tenant.is_needed:
                        tenant.wake()

    def _awaits_replica(self, tenant: Tenant) -> bool:
        isolation = self._quarantine.isolation
        return isolation.awaits_replica and any(job.lane is tenant.training for job in isolation.jobs)

    def _wake_isolated(self) -> None:
        isolated, self._isolated = self._isolated, []
        for tenant in isolated:
            if self.find(tenant.id) is tenant and tenant.is_needed:
                tenant.wake()

    def _clients_of(self, tenant: Tenant) -> list[Client]:
        clients = self._context.presence.clients
        return [clients[session_id] for session_id in tenant.served_sessions if session_id in clients]

    def _is_held_back(self, sample: Job) -> bool:
        """Returns whether the lane of the sample's run has taken it over, until its version is published again."""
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
            if isinstance(culprit.lane, SamplingLane):
                # After the loss of one replica, its lane is still open and has it in flight.
                culprit.lane.cancel(culprit, error)
            else:
                culprit.lane.fail(culprit, error)
        elif culprit.strikes >= _REPLAY_STRIKES and tenant and tenant.training:
            tenant.training.give_up(error)

"""A guest is a copy of the weights of another replica's run, on which this replica computes sub-batches for it.

To the lanes and the slots it is a tenant like any other, so its user gets no more of this device than their share.
"""

from concurrent.futures import Future
from functools import partial

from torch import Tensor

from engine.records.errors import ServerError
from engine.records.replicas import OpenGuest, SubBatchScores
from engine.records.weights import AdapterSpec
from engine.worker.distributed.network import Network, in_background
from engine.worker.distributed.peers import Peers
from engine.worker.model.model import Model
from engine.worker.training.job import TrainingJob
from engine.worker.weights.parcel import Parcel
from engine.worker.weights.slot import Slot


class Guests:
    """Receives guests' weights and sends their gradients back, in the background."""

    def __init__(self, model: Model, peers: Peers, network: Network) -> None:
        self._model = model
        self._peers = peers
        self._network = network
        self._names: set[str] = set()
        # These guests' weights are on their way. Only the leader has the futures.
        self.arriving: dict[str, Future[Parcel] | None] = {}
        # These guests are yet to be attached. One whose weights were lost on the way has None.
        self._arrived: dict[str, Parcel | None] = {}

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._names

    def __len__(self) -> int:
        return len(self._names)

    def open(self, command: OpenGuest) -> None:
        def receive() -> Parcel:
            weights = Parcel.empty(self._model, command.elements, self._model.device.dtype)
            self._network.transfer(command.rendezvous).receive(weights.tensors())
            return weights

        self._names.add(command.tenant)
        self.arriving[command.tenant] = in_background("receiving weights", receive) if self._peers.leads else None

    def close(self, tenant: str) -> None:
        self._names.discard(tenant)
        self.arriving.pop(tenant, None)
        self._arrived.pop(tenant, None)

    def note_arrivals(self) -> None:
        """Lets the guests whose weights have reached the leader be attached, on all ranks in the same turn."""
        if not self.arriving:
            return
        ended = {tenant: not each.exception() for tenant, each in self.arriving.items() if each and each.done()}
        for tenant, is_whole in self._peers.from_leader(ended).items():
            future = self.arriving.pop(tenant)
            self._arrived[tenant] = (future.result() if future else Parcel([])) if is_whole else None

    def slot_of(self, tenant: str, spec: AdapterSpec, is_offloaded: bool) -> Slot:
        if (weights := self._arrived[tenant]) is None:
            raise ServerError("the run's weights did not arrive")
        slot = Slot.holding(self._model, spec, partial(weights.copy_to, shard=self._model.shard), is_offloaded)
        del self._arrived[tenant]
        return slot

    def send_back(self, job: TrainingJob, gradient: Tensor | None) -> None:
        """Answers a sub-batch once the device has computed it, and then sends its gradient."""
        order = job.command.sub_batch
        assert order
        parcel = None if gradient is None else Parcel.of(gradient, self._model.shard)

        def send() -> None:
            job.request.answer(SubBatchScores(job.logprobs, job.centering_losses))
            if order.rendezvous and parcel:
                self._network.transfer(order.rendezvous).send(parcel.tensors())

        if self._peers.leads:
            # A large answer blocks until it is read, so a home that hangs would otherwise hang this replica too.
            self._model.device.then(partial(in_background, "sending a sub-batch's results", send))

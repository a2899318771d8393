"""Deals one run's sub-batches to its home and to the replicas that help it. Each takes the next one when it is free.

Helpers only make a run faster. Whatever one of them fails at, or is late with, is computed at home. It is not offered
to another helper, because a request that kills a worker would then kill them all.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from engine.records.replicas import OpenGuest, SubBatchScores
from engine.records.weights import AdapterSpec, Peer
from engine.records.wire import Reply
from engine.worker.distributed.network import TIMEOUT_S, Connection, Network, Transfer, in_background
from engine.worker.model.model import Model
from engine.worker.training.sub_batches import SubBatch
from engine.worker.weights.parcel import Parcel

# Gradients wait in host memory until those before them have been added. So for each replica, only this many sub-batches
# are dealt beyond the last that was added.
_AHEAD_PER_REPLICA = 3
# A helper is late once it has taken this many times as long as the home would, and a little longer.
_LATE_TIMES = 3
_LATE_S = 1.0


class _Place(Enum):
    """Where a sub-batch is, unless it is with a helper."""

    WAITING = auto()
    WAITING_FOR_HOME = auto()
    TAKEN = auto()


class _Loan(NamedTuple):
    """The helper that has a sub-batch, and since when."""

    connection: Connection
    since_s: float


class HelperResult(NamedTuple):
    """The results of a sub-batch that a helper has computed."""

    sub_batch: SubBatch
    scores: SubBatchScores
    gradient: Parcel | None
    device_s: float


class Dealer:
    """Keeps track of where each sub-batch is. The worker's thread calls it, and each helper has a thread here.

    Among several ranks only the leader's dealer has helpers, and only its choices count.
    """

    def __init__(self, model: Model, network: Network, user: str, spec: AdapterSpec) -> None:
        self._model = model
        self._network = network
        self._user = user
        self._spec = spec
        # This guards all that follows.
        self._changed = threading.Condition()
        # These are the sub-batches that have not been added to the run's gradient, in the order in which they will be.
        self._places: dict[SubBatch, _Place | _Loan] = {}
        self._arrivals: list[HelperResult] = []
        self._invited: set[Peer] = set()
        self._is_closed = False
        # This is the home's time for each token of a sub-batch's cost, or 0 until it has computed one.
        self._cost_s = 0.0

    def deal(self, new: Iterable[SubBatch], home_is_free: bool) -> SubBatch | None:
        """Adds sub-batches, and returns the one that the home is to compute next, if it is free and there is one."""
        with self._changed:
            before = len(self._places)
            self._places |= dict.fromkeys(new, _Place.WAITING)
            own = None
            if home_is_free:
                own = self._first(lambda _, place: place in (_Place.WAITING, _Place.WAITING_FOR_HOME)) or self._late()
            if own:
                self._recall(own)
                self._places[own] = _Place.TAKEN
            if len(self._places) > before:
                self._changed.notify_all()
            return own

    def invite(self, weights: Parcel, elements: int) -> None:
        """Sends the run's weights to one more helper for each sub-batch that waits, as far as there are helpers."""
        with self._changed:
            for sub_batch, place in self._places.items():
                peer = next((peer for peer in sub_batch.job.command.helpers if peer not in self._invited), None)
                if peer and place is _Place.WAITING:
                    self._invited.add(peer)
                    in_background("a helper", partial(self._work_with, peer, weights, elements))

    def take_arrivals(self) -> list[HelperResult]:
        with self._changed:
            arrivals, self._arrivals = self._arrivals, []
            return [arrival for arrival in arrivals if arrival.sub_batch in self._places]

    def note_home_time(self, sub_batch: SubBatch, since_s: float) -> None:
        self._cost_s = (time.monotonic() - since_s) / sub_batch.cost

    def remove(self, sub_batch: SubBatch) -> None:
        """Forgets a sub-batch that has been added to the gradient, or is not wanted any more."""
        with self._changed:
            self._recall(sub_batch)
            del self._places[sub_batch]
            self._changed.notify_all()

    def close(self) -> None:
        """Lets the helpers go. No sub-batch may be left."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _first(self, is_wanted: Callable[[SubBatch, _Place | _Loan], bool]) -> SubBatch | None:
        """Returns the wanted sub-batch that is next to be computed.

        They are dealt in order until all are within reach. Then the largest go first, so that replicas end together.
        """
        reach = _AHEAD_PER_REPLICA * (1 + len(self._invited))
        wanted = (sub_batch for sub_batch, place in islice(self._places.items(), reach) if is_wanted(sub_batch, place))
        if self._invited and len(self._places) <= reach:
            return max(wanted, key=lambda sub_batch: sub_batch.cost, default=None)
        return next(wanted, None)

    def _late(self) -> SubBatch | None:
        def is_late(sub_batch: SubBatch, place: _Place | _Loan) -> bool:
            allowed_s = _LATE_S + _LATE_TIMES * self._cost_s * sub_batch.cost if self._cost_s else TIMEOUT_S
            return isinstance(place, _Loan) and time.monotonic() - place.since_s > allowed_s

        return self._first(is_late)

    def _recall(self, sub_batch: SubBatch) -> None:
        """Hangs up on the helper that has the sub-batch, if one does, which makes it stop."""
        if isinstance(loan := self._places[sub_batch], _Loan):
            loan.connection.interrupt()

    def _work_with(self, peer: Peer, weights: Parcel, elements: int) -> None:
        """Sends a helper the weights, and then one sub-batch after another until it fails or none is left."""
        guest = f"guest-{secrets.token_hex(8)}"
        with closing(self._network.connect(peer, self._user)) as connection:
            lending = self._network.transfer()
            connection.call(OpenGuest(guest, self._spec, elements, lending.rendezvous), TIMEOUT_S)
            lending.send(weights.tensors())
            while sub_batch := self._lend_next(connection):
                try:
                    transfer = self._network.transfer() if sub_batch.learns else None
                    command = sub_batch.command_for(guest, transfer.rendezvous if transfer else None)
                    reply = connection.call(command, timeout_s=None)
                except BaseException:
                    self._end_loan(sub_batch, None)
                    raise
                # The helper goes on with the next sub-batch while this one's gradient travels.
                in_background("receiving a gradient", partial(self._receive, sub_batch, reply, transfer, elements))

    def _lend_next(self, connection: Connection) -> SubBatch | None:
        """Waits for a sub-batch that this helper may compute, or returns None once the dealer has closed."""

        def is_free(sub_batch: SubBatch, place: _Place | _Loan) -> bool:
            return place is _Place.WAITING and connection.peer in sub_batch.job.command.helpers

        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._first(is_free))
            if sub_batch := self._first(is_free):
                self._places[sub_batch] = _Loan(connection, time.monotonic())
            return sub_batch

    def _receive(self, sub_batch: SubBatch, reply: Reply, transfer: Transfer | None, elements: int) -> None:
        arrival = None
        try:
            assert isinstance(reply.outcome, SubBatchScores)
            gradient = None
            if transfer:
                gradient = Parcel.empty(self._model, elements, torch.float32)
                transfer.receive(gradient.tensors())
            arrival = HelperResult(sub_batch, reply.outcome, gradient, reply.device_s)
        finally:
            self._end_loan(sub_batch, arrival)

    def _end_loan(self, sub_batch: SubBatch, arrival: HelperResult | None) -> None:
        """Keeps the results, or without any leaves the sub-batch to the home. A recalled one is ignored."""
        with self._changed:
            if isinstance(self._places.get(sub_batch), _Loan):
                self._places[sub_batch] = _Place.TAKEN if arrival else _Place.WAITING_FOR_HOME
                self._arrivals += [arrival] if arrival else []

"""Spreads the forward and backward pass over one long unit across several turns, so that others run in between."""

import time

from engine.worker.device import Device
from engine.worker.distributed.peers import Peers
from engine.worker.model.stepwise import Pausing
from engine.worker.training.lanes import PreparedJob

_TURN_S = 0.1


class LongPass:
    """A pass that runs a few layers in each of its user's turns, and keeps its activations while it is paused."""

    def __init__(self, work: PreparedJob, tenant: str, layers: Pausing[None]) -> None:
        self.work = work
        self.tenant = tenant
        self._layers = layers
        self.user = work.request.user

    def advance(self, device: Device, peers: Peers) -> bool:
        """Runs layers for about one turn, and returns whether the pass has ended."""
        deadline = time.perf_counter() + _TURN_S
        for _ in self._layers:
            device.wait()
            if peers.from_leader(time.perf_counter() > deadline):
                return False
        return True

    def abort(self) -> None:
        """Frees the activations, and takes out what the pass has added to the gradient."""
        self._layers.close()

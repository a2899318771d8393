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

    def advance(self, device: Device, peers: Peers, is_shared: bool) -> bool:
        """Runs layers for about one turn, and returns whether the pass has ended.

        Unless other users would wait for it, the host stays one layer ahead, which leaves the device no gaps.
        """
        deadline = time.perf_counter() + _TURN_S
        wait_for_previous = device.mark()
        for _ in self._layers:
            wait_for_layer = device.mark()
            (wait_for_layer if is_shared else wait_for_previous)()
            wait_for_previous = wait_for_layer
            if peers.from_leader(time.perf_counter() > deadline):
                return False
        return True

    def abort(self) -> None:
        """Frees the activations, and takes out what the pass has added to the gradient."""
        self._layers.close()

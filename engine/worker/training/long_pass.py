"""A pass whose one sequence is longer than a turn allows. It runs a few layers in each of its user's turns."""

import time

from engine.worker.device import Device
from engine.worker.distributed.peers import Peers
from engine.worker.model.stepwise import Pausing
from engine.worker.training.lanes import PreparedJob

_TURN_S = 0.1


class LongPass:
    def __init__(self, work: PreparedJob, tenant: str, layers: Pausing[None]) -> None:
        self.work, self.tenant, self._layers = work, tenant, layers
        self.user = work.request.user

    def advance(self, device: Device, peers: Peers) -> bool:
        """Returns whether it has ended."""
        deadline = time.perf_counter() + _TURN_S
        for _ in self._layers:
            device.wait()
            if peers.from_leader(time.perf_counter() > deadline):
                return False
        return True

    def abort(self) -> None:
        """Frees its activations, and takes out what it has added to the gradient."""
        self._layers.close()

"""Spreads the forward and backward pass over one long unit across several turns, so that others run in between."""

import time
from collections import deque
from collections.abc import Callable

from engine.worker.device import Device
from engine.worker.distributed.peers import Peers
from engine.worker.model.stepwise import Pausing
from engine.worker.training.lanes import PreparedJob
from engine.worker.training.units import Unit

# A turn ends with the first layer that is launched after this time.
_TURN_S = 0.1
# The host may be ahead of the device by this many tokens times layers, which is about one turn at 9B parameters.
_LEAD_TOKENS = 1 << 17


class LongPass:
    """A pass that runs a few layers in each of its user's turns, and keeps its activations while it is paused."""

    def __init__(self, work: PreparedJob, unit: Unit, layers: Pausing[None]) -> None:
        self.work = work
        self.tenant = unit.tenant
        self._layers = layers
        self.user = work.request.user
        self._lead_layers = max(_LEAD_TOKENS // max(len(each.tokens) for each in unit.parts or [unit]), 1)
        # Each of these waits for one of the layers that were launched last.
        self._launched: deque[Callable[[], None]] = deque()

    def advance(self, device: Device, peers: Peers, is_shared: bool) -> bool:
        """Runs layers for about one turn, and returns whether the pass has ended.

        Unless other users would wait for it, the host stays several layers ahead. That keeps the device busy while the
        host prepares the next part, or launches layers that are quicker to run than to launch.
        """
        deadline = time.perf_counter() + _TURN_S
        for _ in self._layers:
            self._launched.append(device.mark())
            while len(self._launched) > (0 if is_shared else self._lead_layers):
                self._launched.popleft()()
            if peers.from_leader(time.perf_counter() > deadline):
                return False
        return True

    def abort(self) -> None:
        """Frees the activations, and takes out what the pass has added to the gradient."""
        self._layers.close()

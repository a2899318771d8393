"""A device that computes nothing, but keeps time as a GPU does: work is launched at once, and ends later."""

import threading
import time
from collections.abc import Callable
from functools import partial

from engine.records.launch import WorkerSettings
from engine.worker.device import Device


class SimulatedDevice(Device):
    """The CPU, with the clock of a GPU's stream. It idles whenever the host has launched nothing for it to do."""

    def __init__(self, settings: WorkerSettings, index: int = 0) -> None:
        super().__init__(settings, index)
        self._done_at_s = 0.0
        threading.Thread(target=self._call_back, name="callbacks", daemon=True).start()

    def launch(self, duration_s: float) -> None:
        """Queues work of this length behind what was launched before."""
        self._done_at_s = max(self._done_at_s, time.perf_counter()) + duration_s

    def then(self, callback: Callable[[], object]) -> None:
        self._callbacks.put((self.mark(), callback))

    def mark(self) -> Callable[[], None]:
        return partial(sleep_until, self._done_at_s)

    def wait(self) -> None:
        sleep_until(self._done_at_s)

    def _call_back(self) -> None:
        while True:
            wait, callback = self._callbacks.get()
            wait()
            callback()


def sleep_until(moment_s: float) -> None:
    if (left_s := moment_s - time.perf_counter()) > 0:
        time.sleep(left_s)

"""How a child process tells its parent that it makes progress: a line on stdout, after which it carries on.

Whoever does the work calls `beat`. A thread that beat by itself would go on doing so beside a hung one.
"""

import os
import time
from contextlib import suppress

BEAT = b"beat\n"
# From then on, the CPU time of running processes is no sign of progress: a thread that waits for a hung GPU spins.
SPINS = b"spins\n"
IDLE_BEAT_S = 0.25  # between the beats of a process that owes no answer

_SHORTEST_GAP_S = 0.05


class Heartbeat:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._due_at = 0.0

    def connect(self, descriptor: int) -> None:
        """Until then, as in a process without a parent, beats go nowhere."""
        os.set_blocking(descriptor, False)  # a parent that is paused must not stop the work
        self._descriptor = descriptor

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + _SHORTEST_GAP_S
            self._send(BEAT)

    def discount_cpu_time(self) -> None:
        self._send(SPINS)

    def _send(self, line: bytes) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.write(self._descriptor, line)


heartbeat = Heartbeat()

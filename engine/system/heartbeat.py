"""Lets a child process tell its parent that it makes progress, by writing a line to stdout.

The thread that does the work calls `beat`. A separate heartbeat thread would keep beating beside a hung one.
"""

import os
import time
from contextlib import suppress

BEAT = b"beat\n"
# After this line, CPU time is no sign of progress, because a thread that waits for a hung GPU spins.
SPINS = b"spins\n"
# A process that has no work beats at this interval.
IDLE_BEAT_S = 0.25

_SHORTEST_GAP_S = 0.05


class Heartbeat:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._due_at = 0.0

    def connect(self, descriptor: int) -> None:
        """Sends beats to this descriptor. Before that, as in a process without a parent, they go nowhere."""
        # A parent that is paused must not block the work.
        os.set_blocking(descriptor, False)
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

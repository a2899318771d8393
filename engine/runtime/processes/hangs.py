"""Tells a process that hangs from one whose work merely takes long.

Progress is a heartbeat, or reading and writing, as in a download. Between two heartbeats a process may also only
compute, as a compiler does. But so does an endless loop, so computing counts for a limited time.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

LOOKS_PER_TIMEOUT = 10

_COUNTS_IO = hasattr(psutil.Process, "io_counters")  # macOS does not
_COMPUTING_TIMEOUTS = 10
_COMPUTING_AT_START_S = 1800  # at least; vLLM compiles and captures without a heartbeat
# Less than these is what waiting costs: polling a lock or a port, or logging.
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_S = 50_000


class Vitals(NamedTuple):
    """Totals for a process and its descendants."""

    beats: int = 0
    cpu_s: float = 0
    io_bytes: int = 0


def measure(pid: int, beats: int, spins: bool) -> Vitals:
    """If it `spins`, only the CPU time of descendants that have ended counts, as a compiler's does."""
    cpu_s, io_bytes, processes = 0.0, 0, []
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        processes = [leader, *leader.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            cpu_s += times.children_user + times.children_system
            cpu_s += 0 if spins else times.user + times.system
            if _COUNTS_IO:  # `read_bytes` has what is read through a memory map
                moved = process.io_counters()
                io_bytes += moved.read_chars + moved.write_chars + moved.read_bytes
    if not (_COUNTS_IO or beats) and (traffic := psutil.net_io_counters()):
        io_bytes = traffic.bytes_recv  # the whole machine's, but the only sign of a download
    return Vitals(beats, cpu_s, io_bytes)


class HangDetector:
    """For processes that wait for each other, and so hang only when all do.

    Its clock is the count of looks, so a server that was itself paused blames nobody.
    """

    def __init__(self, timeout_s: float, processes: int) -> None:
        self._watches = [_ProcessWatch(timeout_s) for _ in range(processes)]
        self._latest = [Vitals()] * processes

    def is_hung(self, readings: Sequence[Vitals | None], *, starting: bool) -> bool:
        """Call it `LOOKS_PER_TIMEOUT` times in each timeout. A reading is None if it could not be taken."""
        self._latest = [new or old for new, old in zip(readings, self._latest, strict=True)]
        beats = sum(vitals.beats for vitals in self._latest)
        pairs = zip(self._watches, self._latest, strict=True)
        looks = [watch.is_hung(vitals._replace(beats=beats), starting) for watch, vitals in pairs]
        return all(looks)


class _ProcessWatch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._seen = Vitals()  # at the last sign of life
        self._still_looks = self._computing_looks = 0

    def is_hung(self, now: Vitals, starting: bool) -> bool:
        seen, timeout_s = self._seen, self._timeout_s
        self._still_looks += 1
        self._computing_looks += 1
        if now.beats > seen.beats or now.io_bytes - seen.io_bytes >= _BUSY_BYTES_PER_S * timeout_s:
            self._seen, self._still_looks, self._computing_looks = now, 0, 0
        elif now.cpu_s - seen.cpu_s >= _BUSY_CORES * timeout_s:
            self._seen, self._still_looks = seen._replace(cpu_s=now.cpu_s), 0
        elif now.cpu_s < seen.cpu_s:  # a descendant has left the tree, or the process has begun to spin
            self._seen = seen._replace(cpu_s=now.cpu_s)
        timeouts = max(_COMPUTING_TIMEOUTS, _COMPUTING_AT_START_S / timeout_s if starting else 0)
        return self._still_looks >= LOOKS_PER_TIMEOUT or self._computing_looks >= LOOKS_PER_TIMEOUT * timeouts

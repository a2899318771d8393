"""Tells a process that hangs from one whose work merely takes long.

Progress is a heartbeat, or reading and writing, as in a download. Between two heartbeats a process may also only
compute, as a compiler does. But so does an endless loop, so computing counts for a limited time.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

CHECKS_PER_TIMEOUT = 10

# macOS does not count a process's reads and writes.
_COUNTS_IO = hasattr(psutil.Process, "io_counters")
_COMPUTING_TIMEOUTS = 10
# A starting process may compute for at least this long, because vLLM compiles and captures without a heartbeat.
_COMPUTING_AT_START_S = 1800
# Anything below these rates is only the cost of waiting, such as polling a lock or a port, or logging.
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_S = 50_000


class Vitals(NamedTuple):
    """The running totals of heartbeats, CPU time and I/O of a process and its descendants."""

    beats: int = 0
    cpu_s: float = 0
    io_bytes: int = 0


def measure(pid: int, beats: int, spins: bool) -> Vitals:
    """Returns the vitals of a process tree.

    A process that `spins` burns CPU time while it waits for its GPU. Then only the time of descendants that have ended
    counts, such as a compiler's.
    """
    cpu_s = 0.0
    io_bytes = 0
    processes = []
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        processes = [leader, *leader.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            cpu_s += times.children_user + times.children_system
            cpu_s += 0 if spins else times.user + times.system
            if _COUNTS_IO:
                # `read_bytes` includes what is read through a memory map.
                moved = process.io_counters()
                io_bytes += moved.read_chars + moved.write_chars + moved.read_bytes
    if not (_COUNTS_IO or beats) and (traffic := psutil.net_io_counters()):
        # This is the whole machine's traffic, but it is the only sign of a download.
        io_bytes = traffic.bytes_recv
    return Vitals(beats, cpu_s, io_bytes)


class HangDetector:
    """Detects a hang of processes that wait for each other, and so are hung only when all of them are.

    It counts checks instead of reading a clock, so a server that was itself paused blames nobody.
    """

    def __init__(self, timeout_s: float, processes: int) -> None:
        self._watches = [_ProcessWatch(timeout_s) for _ in range(processes)]
        self._latest = [Vitals()] * processes

    def is_hung(self, readings: Sequence[Vitals | None], *, starting: bool) -> bool:
        """Takes a reading of each process, or None where there is none, and returns whether they hang.

        Call it `CHECKS_PER_TIMEOUT` times in each timeout.
        """
        self._latest = [new or old for new, old in zip(readings, self._latest, strict=True)]
        beats = sum(vitals.beats for vitals in self._latest)
        pairs = zip(self._watches, self._latest, strict=True)
        checks = [watch.is_hung(vitals._replace(beats=beats), starting) for watch, vitals in pairs]
        return all(checks)


class _ProcessWatch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        # These were the vitals at the last sign of progress.
        self._seen = Vitals()
        self._still_checks = self._computing_checks = 0

    def is_hung(self, now: Vitals, starting: bool) -> bool:
        seen, timeout_s = self._seen, self._timeout_s
        self._still_checks += 1
        self._computing_checks += 1
        if now.beats > seen.beats or now.io_bytes - seen.io_bytes >= _BUSY_BYTES_PER_S * timeout_s:
            self._seen = now
            self._still_checks = self._computing_checks = 0
        elif now.cpu_s - seen.cpu_s >= _BUSY_CORES * timeout_s:
            self._seen = seen._replace(cpu_s=now.cpu_s)
            self._still_checks = 0
        elif now.cpu_s < seen.cpu_s:
            # A descendant has left the tree, or the process has begun to spin.
            self._seen = seen._replace(cpu_s=now.cpu_s)
        timeouts = max(_COMPUTING_TIMEOUTS, _COMPUTING_AT_START_S / timeout_s if starting else 0)
        return self._still_checks >= CHECKS_PER_TIMEOUT or self._computing_checks >= CHECKS_PER_TIMEOUT * timeouts

"""Chooses how many threads torch computes with on a CPU.

torch's threads meet after every operation, so one that has to wait for a core holds up all of them. Beside a busy
program, one thread fewer is several times as fast.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

# The number of threads is chosen again after this much work.
_WINDOW_S = 0.5


class Cores:
    """Gives torch one thread for each core that other programs leave free."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._most_threads = torch.get_num_threads()
        self._worked_s = self._others_s = 0.0
        # One core is taken to be busy until the first measurement.
        self._leave(1)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Measures how many cores others use during the block, and adjusts the threads after it.

        Only time inside the block counts, because a client that computes while the worker idles takes nothing from it.
        """
        started_s = time.monotonic()
        before_s = self._used_by_others_s()
        yield
        self._worked_s += time.monotonic() - started_s
        self._others_s += self._used_by_others_s() - before_s
        if self._worked_s >= _WINDOW_S:
            self._leave(round(self._others_s / self._worked_s))
            self._worked_s = self._others_s = 0.0

    def _used_by_others_s(self) -> float:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return sum(times.user + times.nice + times.system for times in cores) - time.process_time()

    def _leave(self, busy_cores: int) -> None:
        threads = max(1, min(self._most_threads, len(self._cores) - busy_cores))
        # Setting the number empties oneDNN's cache of kernels, so it is set only when it changes.
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

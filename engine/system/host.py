"""Finds the memory and open files that this process may use, which in a container is less than the machine has."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# macOS reports an infinite hard limit, and then refuses more than the second of these.
_MOST_OPEN_FILES = (1 << 20, 10240)


def memory_bytes(root: Path = Path("/")) -> int:
    """Returns the size of RAM, or the tightest limit of this process's control group and those above it."""
    limits = [psutil.virtual_memory().total]
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        # Only version 1 of control groups names its controllers.
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        # A container may have its own group mounted as the root.
        for folder in (group, *group.parents):
            # A group without a limit has the word `max` in its file.
            with suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return int(min(limits))


def usable_cores() -> int:
    """Returns the number of cores that this process may run on. macOS cannot confine a process to some."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def raise_open_files() -> int:
    """Raises the limit on open files as far as allowed, for child processes too, and returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _MOST_OPEN_FILES:
        wanted = most if hard == resource.RLIM_INFINITY else min(most, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft

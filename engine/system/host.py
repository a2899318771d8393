"""What the machine allows this process, which in a container is less than the machine has."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

_MOST_OPEN_FILES = (1 << 20, 10240)  # macOS calls its hard limit infinite, and then refuses more than the second


def memory_bytes(root: Path = Path("/")) -> int:
    """RAM, or the tightest limit on this process's control group and those above it."""
    limits, groups = [psutil.virtual_memory().total], []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # version 1 or 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):  # a container may have its own group mounted as the root
            with suppress(OSError, ValueError):  # no limit is written as `max`
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return int(min(limits))


def raise_open_files() -> int:
    """To the hard limit, for this process and those that it starts. Returns the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _MOST_OPEN_FILES:
        wanted = most if hard == resource.RLIM_INFINITY else min(most, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft

"""Works out how much memory a worker may use, and refuses a model whose weights are over that before it is read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from engine.records.errors import StartupError
from engine.records.launch import DEFAULT_GPU_SHARE, DEFAULT_RAM_SHARE, WorkerSettings
from engine.system.host import memory_bytes
from engine.worker.device import Device
from engine.worker.memory.plan import GIB
from engine.worker.model.sizes import flags_that_fit

# A model is refused unless so many times its weights fit, or its weights and a margin.
_HEADROOM = 1.1


class GpuRoom(NamedTuple):
    """The memory of a GPU."""

    free_bytes: int
    total_bytes: int


def memory_limit(settings: WorkerSettings, device: Device, base_bytes: int, planned: GpuRoom | None = None) -> int:
    """Returns the bytes that the worker may use, and refuses a model that is over them.

    On a GPU the limit is made binding, unless that GPU is only `planned` for.
    """
    if device.is_gpu:
        free, total = planned or GpuRoom(*torch.cuda.mem_get_info())
        most = free - _driver_bytes(total)
        limit = min(int(total * (settings.memory_fraction or DEFAULT_GPU_SHARE)), most)
        if not planned:
            torch.cuda.set_per_process_memory_fraction(max(limit, 0) / total)
    else:
        most = host_bytes_per_rank(settings, memory_bytes())
        limit = host_bytes_per_rank(settings, memory_bytes() * (settings.memory_fraction or DEFAULT_RAM_SHARE))
    if base_bytes > _most_weight_bytes(limit):
        ways = _ways_to_fit(partial(flags_that_fit, settings, device), base_bytes, limit, most)
        raise StartupError(
            f"{settings.base_model} is too large: its weights take {base_bytes / GIB:.2f} GiB of the "
            f"{limit / GIB:.2f} GiB it may use on the {'GPU' if device.is_gpu else 'CPU'}; {ways}"
        )
    return limit


def _most_weight_bytes(limit_bytes: int) -> float:
    return max(limit_bytes / _HEADROOM, limit_bytes - min(2 * GIB, GIB + limit_bytes // 80))


def _driver_bytes(total_bytes: int) -> int:
    """Returns what is left of a GPU for kernels and the graphs' own records, which torch's allocator does not count.

    They took up to 1.2 GiB under the plan for a card of 24 GB, and 1.7 GiB under that for 80 GB, which has more graphs.
    """
    return min(2 * GIB, 5 * GIB // 4 + total_bytes // 80)


def _ways_to_fit(flags_within: Callable[[float], list[str]], base_bytes: int, limit_bytes: int, most_bytes: int) -> str:
    """Returns advice that names only what would work. `most_bytes` is the limit at a --memory-fraction of 1."""
    ways = [f"use {flags}" for flags in flags_within(_most_weight_bytes(limit_bytes))]
    if base_bytes <= _most_weight_bytes(most_bytes):
        ways.insert(0, "raise --memory-fraction")
    elif not ways:
        ways = [f"raise --memory-fraction and use {flags}" for flags in flags_within(_most_weight_bytes(most_bytes))]
    return ", or ".join([*ways, "choose a smaller model"])


def host_bytes_per_rank(settings: WorkerSettings, host_bytes: float) -> int:
    """Returns one rank's part of the host's memory, assuming that all ranks share one machine."""
    return int(host_bytes / (settings.trainer_replicas * settings.tensor_parallel_size))

"""Checks the driver, the compiler, the limits and the disk. It changes nothing, so a server may be running."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from platformdirs import user_cache_path

from engine.cli.doctor.finding import Finding, in_gib
from engine.config import Config
from engine.records.errors import StartupError
from engine.runtime.plan import PlacementPlan
from engine.system import toolchain
from engine.system.host import memory_bytes, raise_open_files
from engine.system.toolchain import find_vllm

# One SDK client keeps up to a thousand connections open.
_AMPLE_OPEN_FILES = 16384
_AMPLE_DISK_BYTES = 20 << 30
_LEAST_DISK_BYTES = 100 << 20
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "fuse.sshfs")
_WITHOUT_KERNELS = "; until then the server runs plain torch, which is several times slower"


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    # The machine of a GPU that was only described is taken to have what the kernels need.
    is_in_this_machine: bool = True


def find_gpus() -> list[Gpu]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = map(torch.cuda.get_device_properties, range(count))
    return [Gpu(each.name, each.total_memory, (each.major, each.minor)) for each in found]


def examine_machine(config: Config, plan: PlacementPlan, gpus: list[Gpu]) -> Iterator[Finding]:
    if config.device != "cpu":
        yield _check_driver(config, gpus)
        yield from _check_gpus(config, plan, gpus)
    yield from _check_toolchain(is_needed=bool(gpus) and config.device != "cpu")
    if config.sampler == "vllm":
        try:
            yield Finding("ok", "vLLM", find_vllm(config.vllm_executable))
        except StartupError as error:
            yield Finding("fail", "vLLM", str(error))
    yield from _check_limits()
    yield from _check_data_folder(config.data_dir)
    if gpus and config.device != "cpu":
        cache = config.compile_cache_dir or user_cache_path("warmloop")
        yield _unwritable("compile cache", cache, "--compile-cache-dir") or Finding("ok", "compile cache", str(cache))


def _driver_version() -> str | None:
    """Returns the latest version of CUDA that the driver can run, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _check_driver(config: Config, gpus: list[Gpu]) -> Finding:
    driver = _driver_version()
    built_for = torch.version.cuda
    if gpus:
        return Finding("ok", "driver", f"CUDA {driver}, and torch {torch.__version__} is built for CUDA {built_for}")
    if not driver:
        lack = "there is no NVIDIA driver"
    elif not built_for:
        lack = f"torch {torch.__version__} is built without CUDA: install a CUDA build"
    elif int(driver.partition(".")[0]) < int(built_for.partition(".")[0]):
        lack = f"the driver runs CUDA {driver}, but torch is built for {built_for}: update the driver"
    else:
        lack = "torch sees no GPU: check CUDA_VISIBLE_DEVICES, and in a container --gpus"
    if config.ray_address:
        return Finding("ok", "driver", f"{lack}; run this on the nodes that have the GPUs too")
    if config.device == "cuda":
        return Finding("fail", "driver", lack)
    return Finding("warn", "driver", f"{lack}; the server will use the CPU")


def _check_gpus(config: Config, plan: PlacementPlan, gpus: list[Gpu]) -> Iterator[Finding]:
    for index, gpu in enumerate(gpus):
        described = f"{gpu.name}, {in_gib(gpu.memory_bytes)}"
        if lack := toolchain.lacks_generation(gpu.capability):
            yield Finding("warn", f"GPU {index}", f"{described}; {lack}, so the server runs plain torch")
        else:
            yield Finding("ok", f"GPU {index}", "{}, compute capability {}.{}".format(described, *gpu.capability))
    needed = 1 + max(max(plan.devices_of(bundle)) for bundle in range(plan.bundles))
    if gpus and needed > len(gpus) and not config.ray_address:
        yield Finding("fail", "GPUs", f"these settings need {needed}, and there are {len(gpus)}")


def _check_toolchain(is_needed: bool) -> Iterator[Finding]:
    for topic, lack, found in [
        ("Triton", toolchain.lacks_triton(), "installed"),
        ("compiler", toolchain.lacks_compiler(), toolchain.find_compiler()),
        ("Python.h", toolchain.lacks_python_header(), toolchain.python_header()),
    ]:
        if lack and is_needed:
            yield Finding("warn", topic, lack + _WITHOUT_KERNELS)
        else:
            yield Finding("ok", topic, "missing, but only a GPU needs it" if lack else str(found))


def _check_limits() -> Iterator[Finding]:
    if (open_files := raise_open_files()) >= _AMPLE_OPEN_FILES:
        yield Finding("ok", "open files", f"{open_files:,}")
    else:
        lack = "with more samples than half of that in flight, results come late: raise `ulimit -Hn` or LimitNOFILE"
        yield Finding("warn", "open files", f"{open_files:,}; {lack}")
    allowed = memory_bytes()
    installed = psutil.virtual_memory().total
    limit = f", a limit on the machine's {in_gib(installed)}" if allowed < installed else ""
    yield Finding("ok", "memory", in_gib(allowed) + limit)


def _check_data_folder(folder: Path) -> Iterator[Finding]:
    if finding := _unwritable("disk", folder, "--data-dir"):
        yield finding
        return
    existing = _nearest_existing(folder)
    free_bytes = shutil.disk_usage(existing).free
    text = f"{in_gib(free_bytes)} free for {folder}"
    if free_bytes >= _AMPLE_DISK_BYTES:
        yield Finding("ok", "disk", text)
    else:
        yield Finding("fail" if free_bytes < _LEAST_DISK_BYTES else "warn", "disk", f"only {text}")
    mounts = [each for each in psutil.disk_partitions(all=True) if existing.is_relative_to(each.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        yield Finding("warn", "disk", f"{folder} is on {kind}, where SQLite is not safe: use a local disk")
    elif kind == "tmpfs":
        yield Finding("warn", "disk", f"{folder} is in memory, and is lost when the machine restarts")


def _unwritable(topic: str, folder: Path, flag: str) -> Finding | None:
    existing = _nearest_existing(folder)
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return None
    return Finding("fail", topic, f"{existing} is not a folder that can be written to: pass another {flag}")


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path)).resolve()

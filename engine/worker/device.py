"""The device that the worker computes on, and how to feed it and read from it without waiting for it."""

import ctypes
import mmap
import platform
import queue
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import structlog
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.system.heartbeat import heartbeat
from engine.system.host import memory_bytes
from engine.system.toolchain import ADA, check_fp8, why_no_kernels

log = structlog.get_logger()

# Copies are made in pieces, because torch rounds pinned memory up to a power of two, and reuses pieces of one size.
PIECE_BYTES = 1 << 26

# `fetch_later` copies through a pinned buffer of this size.
_STAGING_BYTES = 1 << 24
# So many threads take the page faults of a large new mapping.
_FAULTING_THREADS = 8


class Device:
    """One GPU, or the CPU. Work on a GPU is only launched, and a thread calls back when it has finished.

    `busy_s` adds up the device's time for each kind of work.
    """

    def __init__(self, settings: WorkerSettings, index: int = 0) -> None:
        gpus = torch.cuda.device_count()
        self.is_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
        if self.is_gpu and index >= gpus:
            raise StartupError(
                f"this set-up needs at least {index + 1} GPU(s) but torch {torch.__version__} sees {gpus}: "
                "check the driver and CUDA_VISIBLE_DEVICES, or pass --device cpu"
            )
        self.where = torch.device("cuda", index) if self.is_gpu else torch.device("cpu")
        is_bfloat16 = settings.dtype == "bfloat16" or (settings.dtype == "auto" and self.is_gpu)
        self.dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        self.has_kernels = self.is_gpu and is_bfloat16 and _can_run_kernels(index)
        if self.has_kernels and "fp8" in (settings.quantize, settings.kv_cache_dtype):
            check_fp8(torch.cuda.get_device_capability(index))
        # Plain torch computes FP8 on any device.
        self.has_fp8 = not self.has_kernels or torch.cuda.get_device_capability(index) >= ADA
        self.has_graphs = self.is_gpu
        self.busy_s: defaultdict[str, float] = defaultdict(float)
        self._last_done = 0.0
        # These are the starts and ends of the `uncharged` blocks within the latest `timing`.
        self._uncharged: list[tuple[float, float]] = []
        self._callbacks: queue.SimpleQueue[tuple[Callable[[], None], Callable[[], object]]] = queue.SimpleQueue()
        if self.is_gpu:
            torch.cuda.set_device(self.where)
            self._copy_stream = torch.cuda.Stream()
            heartbeat.discount_cpu_time()
            threading.Thread(target=self._call_back, name="callbacks", daemon=True).start()
        elif platform.libc_ver()[0] == "glibc":
            _keep_freed_memory()

    def upload(self, array: Array) -> Tensor:
        """Returns the array as a tensor on the device. On a CPU the two share their memory."""
        # A copy from pageable memory would wait for all earlier work.
        host = torch.from_numpy(array)
        return host.pin_memory().to(self.where, non_blocking=True) if self.is_gpu else host

    def move_to_host(self, parameter: Tensor) -> None:
        """Moves a parameter to pinned host memory, where the GPU's kernels then read it over the bus."""
        host = torch.empty_like(parameter, device="cpu", pin_memory=True).copy_(parameter)
        parameter.data = _seen_from_gpu(host, self.where)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts a copy to the host, which may be read in a callback of `then`, or after `wait` or a later `mark`."""
        return tensor.to("cpu", non_blocking=True)

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once the work launched so far is done. Callbacks run in the order they were given."""
        if self.is_gpu:
            self._callbacks.put((self.mark(), callback))
        else:
            callback()

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work launched so far, and for none after it."""
        return torch.cuda.current_stream().record_event().synchronize if self.is_gpu else lambda: None

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream().synchronize()

    def unreserved_bytes(self) -> int:
        """Empties the allocator's cache, and returns how much more of the GPU's memory it could then take.

        On a CPU, the allocator has no limit.
        """
        if not self.is_gpu:
            return sys.maxsize
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        cap_bytes = int(torch.cuda.get_per_process_memory_fraction() * total_bytes)
        return min(free_bytes, cap_bytes - torch.cuda.memory_reserved())

    def fetch_later(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function with which another thread copies the tensor to the host, beside the device's work."""
        if not tensor.is_cuda:
            return lambda: tensor
        wait = self.mark()

        def fetch() -> Tensor:
            # A new thread starts on GPU 0, where it would open a context, though another model may have filled it.
            torch.cuda.set_device(self.where)
            wait()
            host = torch.empty(tensor.shape, dtype=tensor.dtype)
            staging = torch.empty(_STAGING_BYTES // tensor.itemsize, dtype=tensor.dtype, pin_memory=True)
            # The copy goes through pinned pieces, because one long copy to pageable memory would hold up every other
            # call into the driver.
            with torch.cuda.stream(self._copy_stream):
                for piece, place in zip(*(whole.view(-1).split(len(staging)) for whole in (tensor, host)), strict=True):
                    place.copy_(staging[: len(piece)].copy_(piece))
            return host

        return fetch

    @contextmanager
    def timing(self, kind: str, charge: Callable[[float], None]) -> Iterator[None]:
        """Returns a context that measures the work launched inside it, and calls `charge` with the seconds it took.

        Time for which the device was still busy with earlier work is not counted, nor is that in `uncharged` blocks.
        """
        started = time.perf_counter()
        uncharged = self._uncharged = []
        yield

        def account() -> None:
            now = time.perf_counter()
            since = max(started, self._last_done)
            self._last_done = now
            self.busy_s[kind] += now - since
            uncharged_s = sum(max(end - max(start, since), 0) for start, end in uncharged)
            charge(max(now - since - uncharged_s, 0))

        # Later blocks may end before `account` runs, and must not be taken off this charge.
        self._uncharged = []
        self.then(account)

    @contextmanager
    def uncharged(self) -> Iterator[None]:
        """Returns a context for set-up that serves later requests too, whose host time `timing` charges to nobody.

        Any request may be the first to need such set-up. If it paid, even a request for a few tokens could use up its
        user's share, and their next request would wait for seconds.
        """
        started = time.perf_counter()
        yield
        self._uncharged.append((started, time.perf_counter()))

    def _call_back(self) -> None:
        torch.cuda.set_device(self.where)
        while True:
            wait, callback = self._callbacks.get()
            wait()
            callback()
            # The callback may hold device memory, which must not stay allocated until the next one comes.
            del callback


def _keep_freed_memory() -> None:
    """Tells glibc to reuse freed memory.

    By default it maps each large tensor afresh, so every forward pass would pay for the same page faults again.
    """
    mallopt = ctypes.CDLL(None).mallopt
    # These are the numbers of M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h.
    trim_threshold, mmap_threshold = -1, -3
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_threshold, 1 << 28)


def _can_run_kernels(index: int) -> bool:
    if why := why_no_kernels(torch.cuda.get_device_capability(index)):
        log.warning("serving without GPU kernels, which is several times slower", why=why)
    return not why


def empty_on_host(shape: torch.Size, dtype: torch.dtype, where: torch.device) -> Tensor:
    """Returns a tensor on that device whose values lie in the host's memory, however large it is."""
    if where.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=where)
    size_bytes = shape.numel() * dtype.itemsize
    fault = f"this model keeps {size_bytes / 2**30:.1f} GiB of its weights in the host's memory"
    if size_bytes > memory_bytes():
        raise StartupError(f"{fault}, of which there is only {memory_bytes() / 2**30:.1f} GiB")
    # It is pinned in place, because torch's allocator would round its size up to a power of two. As a mapping of its
    # own, it shares no page with other pinned memory.
    mapping = _resident_mapping(size_bytes)
    host = torch.frombuffer(mapping, dtype=dtype).view(shape)
    runtime: Any = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(host.data_ptr(), size_bytes, 0)):
        raise StartupError(f"{fault}, and the driver could not pin so much")
    weakref.finalize(host, lambda address, _mapping: runtime.cudaHostUnregister(address), host.data_ptr(), mapping)
    return _seen_from_gpu(host, where)


def _resident_mapping(size_bytes: int) -> mmap.mmap:
    """Returns zeros whose pages all exist. The driver would take their page faults one by one, 4 KiB at a time."""
    mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    # A kernel without transparent huge pages refuses this advice.
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    pieces = torch.frombuffer(mapping, dtype=torch.uint8).split(PIECE_BYTES)
    with ThreadPoolExecutor(_FAULTING_THREADS) as threads:
        for _ in threads.map(lambda piece: piece[:: mmap.PAGESIZE].zero_(), pieces):
            heartbeat.beat()
    return mapping


def _seen_from_gpu(host: Tensor, where: torch.device) -> Tensor:
    """Returns a view of pinned memory as a tensor on the GPU. The view keeps `host` alive."""
    # With unified addressing, a pointer to pinned memory is valid on the GPU too.
    interface = {"shape": (host.nbytes,), "typestr": "|u1", "data": (host.data_ptr(), False), "version": 2}
    mapped = torch.as_tensor(SimpleNamespace(host=host, __cuda_array_interface__=interface), device=where)
    return mapped.view(host.dtype).view(host.shape)

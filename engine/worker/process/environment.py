"""Sets the environment variables that a worker's libraries read. That must be done before torch is imported."""

import os
import sys

from platformdirs import user_cache_path

from engine.records.launch import Launch


def configure_libraries(launch: Launch) -> None:
    cache = launch.settings.compile_cache_dir or user_cache_path("warmloop")
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if launch.logs.format == "json" or not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # torch would print a C++ stack trace for each transfer between replicas that is called off, which is no fault.
    if launch.settings.trainer_replicas > 1:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Threads that spin between operations need no waking, but crawl on busy cores.
    # `Cores` keeps a lone rank on a CPU off those. Several ranks cannot use it, so they spin less.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000" if launch.rendezvous else "30000")
    configure_allocator()


def configure_allocator() -> None:
    """Sets up torch's allocators of GPU and pinned memory as the memory plan assumes, unless the user has."""
    # Tenants' buffers and activations of all sizes would fragment fixed segments. Paging out waits for host memory to
    # be pinned, which several threads do twice as fast as one.
    pinning = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:True,{pinning}")
    # In a CUDA graph NCCL would register each buffer with its peers, which is unsafe with expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")

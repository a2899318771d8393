"""The memory plan says what is set aside on a device for good, and which limits follow from that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from engine.records.errors import StartupError
from engine.records.launch import DEFAULT_GPU_SHARE, DEFAULT_HOST_CACHE_SHARE, DEFAULT_RAM_SHARE, WorkerSettings
from engine.system.host import memory_bytes
from engine.system.toolchain import ADA
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.device import Device
from engine.worker.memory import kv_layout
from engine.worker.memory.activations import Activations
from engine.worker.model.model import Model
from engine.worker.model.sizes import flags_that_fit
from engine.worker.model.stepwise import KEEP_ALL

GIB = 1 << 30

# Shares of what the base weights leave.
WORKSPACE_SHARE = 0.2  # at most; for logits, the sampler's passes and copies on their way to the host
GRAPH_SHARE = 0.17  # at most; graphs hold a training pass's activations for good
FIXED_CACHE_SHARE = 0.25  # without the kernels, the cache cannot grow
VERSION_SHARE = 0.1  # beyond it, idle versions leave the device even if nobody needs the room
IMAGE_SHARE = 0.05  # beyond it, the features of past images are dropped

MOST_SEQUENCES = 512

_HEADROOM = 1.1  # a model is refused unless so many times its weights fit
_WORKSPACE_BYTES = 5 * GIB
_BLOCK_BYTES = 1 << 29
_PAGING_BYTES = GIB  # takes a few tenths of a second, while the host's memory has yet to be pinned
_BURST_BYTES = 1 << 35  # of weights read in one burst of decoding: about 12 ms of an H100's bandwidth


@dataclass(frozen=True)
class MemoryPlan:
    limit_bytes: int
    base_bytes: int
    graph_bytes: int
    shared_bytes: int  # the memory budget's
    training_floor_bytes: int  # of the workspace, which a training pass can always count on
    slot_bytes: int  # for the tenants of one pass
    version_bytes: int
    image_cache_bytes: int
    largest_image: int  # tokens
    host_bytes: int
    paging_bytes: int  # of tenants; having paged out so much, a turn takes on no more work
    block_pages: int
    block_bytes: int
    most_blocks: int
    micro_batch_tokens: int
    graph_tokens: int  # a larger training pass runs without a graph
    longest_sequence: int
    max_sequences: int
    burst_steps: int
    runs_ahead: bool  # a burst is launched before the last one is read

    @property
    def longest_prompt(self) -> int:
        """The tokens of a sequence that, alone in the cache, has room for an unread burst and the next."""
        return (self.block_pages * self.most_blocks - 1) * PAGE_TOKENS - 2 * self.burst_steps

    @property
    def longest_context(self) -> int:
        """The tokens of the longest sequence that can be both trained on and sampled from."""
        return min(self.longest_sequence, self.longest_prompt)


class GpuRoom(NamedTuple):
    free_bytes: int
    total_bytes: int
    capability: tuple[int, int]


def memory_limit(settings: WorkerSettings, device: Device, base_bytes: int, planned: GpuRoom | None = None) -> int:
    """Returns the bytes that the worker may use, and refuses a model that is over them.

    On a GPU the limit is made binding, unless that GPU is only `planned` for.
    """
    if device.is_gpu:
        free, total, capability = planned or GpuRoom(*torch.cuda.mem_get_info(), torch.cuda.get_device_capability())
        most = free - 2 * GIB
        limit = min(int(total * (settings.memory_fraction or DEFAULT_GPU_SHARE)), most)
        if not planned:
            torch.cuda.set_per_process_memory_fraction(max(limit, 0) / total)
    else:
        most = _each_rank(settings, memory_bytes())
        limit = _each_rank(settings, memory_bytes() * (settings.memory_fraction or DEFAULT_RAM_SHARE))
    if base_bytes * _HEADROOM > limit:
        has_fp8 = not device.has_kernels or capability >= ADA
        ways = _ways_to_fit(partial(flags_that_fit, settings, device, has_fp8), base_bytes, limit, most)
        raise StartupError(
            f"{settings.base_model} is too large: its weights take {base_bytes / GIB:.2f} GiB of the "
            f"{limit / GIB:.2f} GiB it may use on the {'GPU' if device.is_gpu else 'CPU'}; {ways}"
        )
    return limit


def _ways_to_fit(flags_within: Callable[[float], list[str]], base_bytes: int, limit_bytes: int, most_bytes: int) -> str:
    """Returns advice that names only what would work. `most_bytes` is the limit at a --memory-fraction of 1."""
    ways = [f"use {flags}" for flags in flags_within(limit_bytes / _HEADROOM)]
    if base_bytes * _HEADROOM <= most_bytes:
        ways.insert(0, "raise --memory-fraction")
    elif not ways:
        ways = [f"raise --memory-fraction and use {flags}" for flags in flags_within(most_bytes / _HEADROOM)]
    return ", or ".join([*ways, "choose a smaller model"])


def make_plan(settings: WorkerSettings, model: Model, limit_bytes: int, base_bytes: int, samples: bool) -> MemoryPlan:
    spare, on_gpu = limit_bytes - base_bytes, model.device.is_gpu
    with model.on_trial():
        activations = Activations.of(model)
        page_bytes = kv_layout.page_bytes(model)
    micro_batch = settings.micro_batch_tokens or (8192 if on_gpu else 1024)
    workspace, token_bytes = int(min(_WORKSPACE_BYTES, spare * WORKSPACE_SHARE)), activations.token_bytes(KEEP_ALL)
    # A model that leaves little room is one whose passes are too slow to need graphs.
    graph_room = spare * GRAPH_SHARE * min(1, spare / base_bytes)
    graph_tokens = min(micro_batch, int(graph_room / token_bytes)) // 128 * 128 if model.graphs else 0
    shared = spare - workspace - graph_tokens * token_bytes

    if model.has_kernels:
        block_pages = max(4, min(_BLOCK_BYTES, shared // 16) // page_bytes)
        block_pages = min(block_pages, 1 << 12)
        most_blocks = max(1, min(int(shared * 0.9) // (block_pages * page_bytes), 256))
    else:
        useful_pages = settings.max_sequence_length * ((64 if on_gpu else 4) if samples else 1) // PAGE_TOKENS
        block_pages, most_blocks = min(int(spare * FIXED_CACHE_SHARE / page_bytes), useful_pages) + 3, 1
    beside_cache, host_gb = shared - block_pages * page_bytes, settings.host_cache_gb
    return MemoryPlan(
        limit_bytes=limit_bytes,
        base_bytes=base_bytes,
        graph_bytes=graph_tokens * token_bytes,
        shared_bytes=shared,
        training_floor_bytes=workspace // 4,
        slot_bytes=int(beside_cache * 0.5),
        version_bytes=int(spare * VERSION_SHARE),
        image_cache_bytes=int(spare * IMAGE_SHARE),
        largest_image=int(beside_cache * 0.5 / model.tower.working_bytes) if model.tower else 0,
        host_bytes=_each_rank(
            settings, memory_bytes() * DEFAULT_HOST_CACHE_SHARE if host_gb is None else host_gb * GIB
        ),
        paging_bytes=_PAGING_BYTES,
        block_pages=block_pages,
        block_bytes=block_pages * page_bytes,
        most_blocks=most_blocks,
        micro_batch_tokens=micro_batch,
        graph_tokens=graph_tokens,
        longest_sequence=int(beside_cache * 0.95 / activations.token_bytes(activations.choices[-1])),
        max_sequences=min(model.head.chunk_rows, MOST_SEQUENCES) if on_gpu else 128,
        burst_steps=max(2, min(4, _BURST_BYTES // base_bytes)) if model.graphs else 1,
        runs_ahead=model.graphs is not None,
    )


def _each_rank(settings: WorkerSettings, host_bytes: float) -> int:
    """As if all ranks shared one machine."""
    return int(host_bytes / (settings.trainer_replicas * settings.tensor_parallel_size))


def state_shape(model: Model) -> torch.Size:
    """Of one sequence's recurrent state, in float32."""
    specs = model.native.recurrent if model.native else []
    return torch.Size([len(specs), specs[0].state_floats if specs else 0])

"""The memory plan says what is set aside on a device for good, and which limits follow from that."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch

from engine.records.errors import StartupError
from engine.records.launch import DEFAULT_GPU_SHARE, DEFAULT_HOST_CACHE_SHARE, DEFAULT_RAM_SHARE, WorkerSettings
from engine.system.host import memory_bytes
from engine.system.toolchain import ADA
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.device import Device
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.memory.activations import Activations
from engine.worker.memory.kv_layout import KvLayout
from engine.worker.memory.pages import first_kept_page, pages_for
from engine.worker.model.model import Model
from engine.worker.model.sizes import flags_that_fit
from engine.worker.model.stepwise import KEEP_ALL

GIB = 1 << 30

# The following are shares of the memory that the base weights leave.
# The workspace takes at most this share, for logits, the sampler's forward passes, and copies on their way to the host.
WORKSPACE_SHARE = 0.2
# CUDA graphs take at most this share, since they hold a training micro-batch's activations for good.
GRAPH_SHARE = 0.17
# Without the Triton kernels the KV cache cannot grow, so it gets this share from the start.
FIXED_CACHE_SHARE = 0.25
# Beyond this share, idle versions leave the device even if nothing else needs the room.
VERSION_SHARE = 0.1
# Beyond this share, the features of past images are dropped.
IMAGE_SHARE = 0.05

MOST_SEQUENCES = 512

# A model is refused unless so many times its weights fit.
_HEADROOM = 1.1
_WORKSPACE_BYTES = 5 * GIB
_SLAB_BYTES = 1 << 29
# Paging out this much takes a few tenths of a second, while the host's memory has yet to be pinned.
_PAGING_BYTES = GIB
# One multi-step decode reads about this much of weights, which takes 12 ms at an H100's bandwidth.
_DECODE_READ_BYTES = 1 << 35


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes and limits that a worker fixes at its start. All ranks use the leader's."""

    limit_bytes: int
    base_bytes: int
    graph_bytes: int
    # This is the capacity of the memory budget, which the caches, the tenants and activations share.
    shared_bytes: int
    # A training micro-batch can always count on this much of the workspace.
    training_floor_bytes: int
    # The tenants of one micro-batch may take this much together.
    slot_bytes: int
    version_bytes: int
    image_cache_bytes: int
    # The vision tower has room to encode an image of so many tokens.
    largest_image: int
    # Paged-out tenants may take this much host memory, and so may versions.
    host_bytes: int
    # A turn takes on no more work once it has paged out this much of tenants.
    paging_bytes: int
    # The KV cache grows by slabs of this size.
    slab_pages: int
    slab_bytes: int
    max_slabs: int
    # Each group of layers has this window, and takes one page for every 16 tokens that it keeps.
    windows: tuple[int, ...]
    micro_batch_tokens: int
    # A training micro-batch with more tokens than this runs without a CUDA graph.
    graph_tokens: int
    # A training sequence of so many tokens fits, with as much recomputation as there can be.
    longest_sequence: int
    max_sequences: int
    # A multi-step decode has at most so many steps.
    decode_steps: int
    # This says whether a multi-step decode is launched before the previous one has been read back.
    async_decode: bool

    def pages_held(self, tokens: int, shared_tokens: int = 0) -> int:
        """Returns the pages of a decoding sequence of so many tokens, less those of a prefix that it shares."""
        pages, shared = pages_for(tokens), shared_tokens // PAGE_TOKENS
        if self.windows == (NO_WINDOW,):
            # The scheduler asks this of every sequence at every step.
            return pages - shared
        return sum(pages - max(shared, first_kept_page(tokens, window)) for window in self.windows)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds at its largest, if no sequence is longer than a sliding window."""
        return (self.slab_pages * self.max_slabs - 1) // len(self.windows) * PAGE_TOKENS

    @cached_property
    def longest_prompt(self) -> int:
        """The length of a sequence that, alone in the KV cache, still has room for two multi-step decodes."""
        # Beside its window, a group holds the tokens that are being computed.
        ahead = max(self.micro_batch_tokens, 2 * self.decode_steps) + PAGE_TOKENS

        def most_held(pages: int) -> int:
            return sum(pages - first_kept_page(pages * PAGE_TOKENS - ahead, window) for window in self.windows)

        lengths = range(1, NO_WINDOW // PAGE_TOKENS)
        pages = bisect_right(lengths, self.slab_pages * self.max_slabs - 1, key=most_held)
        return pages * PAGE_TOKENS - 2 * self.decode_steps

    @property
    def longest_context(self) -> int:
        """The tokens of the longest sequence that can be both trained on and sampled from."""
        return min(self.longest_sequence, self.longest_prompt)


class GpuRoom(NamedTuple):
    """The memory and compute capability of a GPU."""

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
    """Returns the plan for a loaded model. `samples` says whether this worker is the one that serves sampling."""
    spare = limit_bytes - base_bytes
    on_gpu = model.device.is_gpu
    with model.on_trial():
        activations = Activations.of(model)
        page_bytes, groups = KvLayout.of(model)
    micro_batch = settings.micro_batch_tokens or (8192 if on_gpu else 1024)
    workspace = int(min(_WORKSPACE_BYTES, spare * WORKSPACE_SHARE))
    token_bytes = activations.token_bytes(KEEP_ALL)
    # A model that leaves little room is one whose forward passes are too slow to need graphs.
    graph_room = spare * GRAPH_SHARE * min(1, spare / base_bytes)
    graph_tokens = min(micro_batch, int(graph_room / token_bytes)) // 128 * 128 if model.graphs else 0
    shared = spare - workspace - graph_tokens * token_bytes

    if model.has_kernels:
        slab_pages = max(4 * len(groups), min(_SLAB_BYTES, shared // 16) // page_bytes)
        slab_pages = min(slab_pages, len(groups) << 12)
        max_slabs = max(1, min(int(shared * 0.9) // (slab_pages * page_bytes), 256))
    else:
        useful_pages = settings.max_sequence_length * ((64 if on_gpu else 4) if samples else 1) // PAGE_TOKENS
        slab_pages = min(int(spare * FIXED_CACHE_SHARE / page_bytes), useful_pages * len(groups)) + 3 * len(groups)
        max_slabs = 1
    beside_cache = shared - slab_pages * page_bytes
    host_gb = settings.host_cache_gb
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
        slab_pages=slab_pages,
        slab_bytes=slab_pages * page_bytes,
        max_slabs=max_slabs,
        windows=tuple(group.window for group in groups),
        micro_batch_tokens=micro_batch,
        graph_tokens=graph_tokens,
        longest_sequence=int(beside_cache * 0.95 / activations.token_bytes(activations.choices[-1])),
        max_sequences=min(model.head.chunk_rows, MOST_SEQUENCES) if on_gpu else 128,
        decode_steps=max(2, min(4, _DECODE_READ_BYTES // base_bytes)) if model.graphs else 1,
        async_decode=model.graphs is not None,
    )


def _each_rank(settings: WorkerSettings, host_bytes: float) -> int:
    """Returns one rank's part of the host's memory, assuming that all ranks share one machine."""
    return int(host_bytes / (settings.trainer_replicas * settings.tensor_parallel_size))


def state_shape(model: Model) -> torch.Size:
    """Returns the shape of one sequence's recurrent state, which is float32."""
    specs = model.native.recurrent if model.native else []
    return torch.Size([len(specs), specs[0].state_floats if specs else 0])

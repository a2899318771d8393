"""The memory plan: what is set aside on a device for good, and the limits that follow. The ledger shares the rest."""

from dataclasses import dataclass

import torch

from engine.host import memory_bytes
from engine.records.errors import StartupError
from engine.records.launch import DEFAULT_GPU_SHARE, DEFAULT_HOST_CACHE_SHARE, DEFAULT_RAM_SHARE, WorkerSettings
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.device import Device
from engine.worker.memory.activations import Activations
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL

GIB = 1 << 30

# Shares of what the base weights leave.
WORKSPACE_SHARE = 0.2  # at most; for logits, the sampler's passes and copies on their way to the host
GRAPH_SHARE = 0.17  # at most; graphs hold a training pass's activations for good
FIXED_CACHE_SHARE = 0.25  # without the kernels, the cache cannot grow
VERSION_SHARE = 0.1  # beyond it, idle versions leave the device even if nobody needs the room
IMAGE_SHARE = 0.05  # beyond it, the features of past images are dropped

MOST_SEQUENCES = 512

_WORKSPACE_BYTES = 5 * GIB
_BLOCK_BYTES = 1 << 29
_PAGING_BYTES = GIB  # takes a few tenths of a second, while the host's memory has yet to be pinned
_BURST_BYTES = 1 << 35  # of weights read in one burst of decoding: about 12 ms of an H100's bandwidth


@dataclass(frozen=True)
class Plan:
    limit_bytes: int
    base_bytes: int
    graph_bytes: int
    shared_bytes: int  # the ledger's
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


def memory_limit(settings: WorkerSettings, device: Device, base_bytes: int, idle_gpu_bytes: int | None = None) -> int:
    """Refuses a model that is over it. On a GPU it is made binding, unless that one is only planned for."""
    if device.is_gpu:
        free, total = (idle_gpu_bytes, idle_gpu_bytes) if idle_gpu_bytes else torch.cuda.mem_get_info()
        limit = min(int(total * (settings.memory_fraction or DEFAULT_GPU_SHARE)), free - 2 * GIB)
        if not idle_gpu_bytes:
            torch.cuda.set_per_process_memory_fraction(max(limit, 0) / total)
    else:
        limit = _each_rank(settings, memory_bytes() * (settings.memory_fraction or DEFAULT_RAM_SHARE))
    if base_bytes * 1.1 > limit:
        raise StartupError(
            f"{settings.base_model} is too large: its weights take {base_bytes / GIB:.2f} GiB of the "
            f"{limit / GIB:.2f} GiB it may use on the {'GPU' if device.is_gpu else 'CPU'}; "
            "raise --memory-fraction or --tensor-parallel-size, "
            "use --dtype bfloat16 or --quantize fp8, or choose a smaller model"
        )
    return limit


def make_plan(settings: WorkerSettings, model: Model, limit_bytes: int, base_bytes: int, samples: bool) -> Plan:
    spare, on_gpu, activations = limit_bytes - base_bytes, model.device.is_gpu, Activations.of(model)
    micro_batch = settings.micro_batch_tokens or (8192 if on_gpu else 1024)
    workspace, token_bytes = int(min(_WORKSPACE_BYTES, spare * WORKSPACE_SHARE)), activations.token_bytes(KEEP_ALL)
    # A model that leaves little room is one whose passes are too slow to need graphs.
    graph_room = spare * GRAPH_SHARE * min(1, spare / base_bytes)
    graph_tokens = min(micro_batch, int(graph_room / token_bytes)) // 128 * 128 if model.graphs else 0
    shared = spare - workspace - graph_tokens * token_bytes

    page_bytes = cache_shape(model, 1).numel() * model.cache_dtype.itemsize or 1
    if model.has_kernels:
        block_pages = max(4, min(_BLOCK_BYTES, shared // 16) // page_bytes)
        block_pages = min(block_pages, 1 << 12)
        most_blocks = max(1, min(int(shared * 0.9) // (block_pages * page_bytes), 256))
    else:
        useful_pages = settings.max_sequence_length * ((64 if on_gpu else 4) if samples else 1) // PAGE_TOKENS
        block_pages, most_blocks = min(int(spare * FIXED_CACHE_SHARE / page_bytes), useful_pages) + 3, 1
    beside_cache, host_gb = shared - block_pages * page_bytes, settings.host_cache_gb
    return Plan(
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


def cache_shape(model: Model, pages: int) -> torch.Size:
    """[attention layers, 2, cells, kv heads, head size]"""
    if model.packed:
        specs = model.packed.attention
        layers, heads, size = (len(specs), specs[0].kv_heads, specs[0].head_size) if specs else (0, 1, 1)
    else:
        config = model.config
        layers, heads = (
            config.num_hidden_layers,
            getattr(config, "num_key_value_heads", 0) or config.num_attention_heads,
        )
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return torch.Size([layers, 2, pages * PAGE_TOKENS, heads, size])


def state_shape(model: Model) -> torch.Size:
    """Of one sequence's recurrent state, in float32."""
    specs = model.packed.recurrent if model.packed else []
    return torch.Size([len(specs), specs[0].state_floats if specs else 0])

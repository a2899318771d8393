"""Makes the memory plan of a loaded model. The worker and `warmloop doctor` both call `make_plan`."""

import math
from typing import NamedTuple

import torch

from engine.records.errors import StartupError
from engine.records.launch import (
    DEFAULT_HOST_CACHE_SHARE,
    TOO_LARGE,
    WorkerSettings,
)
from engine.records.weights import AdapterSpec
from engine.system.host import memory_bytes
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.layout import Section
from engine.worker.memory.activations import Activations
from engine.worker.memory.kv_layout import KvLayout
from engine.worker.memory.limit import host_bytes_per_rank
from engine.worker.memory.plan import GIB, MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.ngram_tables import ngram_tables
from engine.worker.model.sizes import is_tied
from engine.worker.model.stepwise import KEEP_ALL

# The following are shares of the memory that the base weights leave.
# The workspace is for logits, the sampler's forward passes, and copies on their way to the host. It takes this share,
# or with the GPU kernels, whose needs are known, up to half of it or else what they need.
WORKSPACE_SHARE = 0.2
# The training graphs that are captured at the start take at most this share.
GRAPH_SHARE = 0.17
# Without the Triton kernels the KV cache cannot grow, so it gets this share from the start.
FIXED_CACHE_SHARE = 0.25
# Beyond this share, idle versions leave the device even if nothing else needs the room.
VERSION_SHARE = 0.1
# Beyond this share, the features of past images are dropped.
IMAGE_SHARE = 0.05
# The copy of the output layer that drafts are drawn from may take this share.
_DRAFT_OUTPUT_SHARE = 0.05
# The embeddings and the vision tower each stay in host memory if they would take more than this share.
_HOST_WEIGHTS_SHARE = 0.045
# Per-layer embeddings must take a larger share, because each token would bring several times as much over the bus.
_HOST_PER_LAYER_SHARE = 0.15
# A micro-batch is by default the largest whose prefill takes at most this share.
_PREFILL_SHARE = 0.12

MOST_SEQUENCES = 512
# A larger prefill gains nothing from a graph, because its kernels take longer than launching them.
MOST_PREFILL_GRAPH_ROWS = 2048
# The context leaves room for a run of this rank, which is the SDK's default, unless it would then be shorter than this.
USUAL_RANK = 32
_USUAL_TOKENS = 4096

# The workspace is larger than this only if the passes need it.
_WORKSPACE_BYTES = 5 * GIB
# The kernels' tables, cuBLAS's workspaces and the allocator's rounding take about this much.
_SUNDRIES_BYTES = 1 << 28
# Memory is ample if the weights leave so many times their own size.
_AMPLE_TIMES = 3
# A slab of the KV cache is at most this large.
_SLAB_BYTES = 1 << 29
# On a GPU, a micro-batch has one of these sizes by default.
_MICRO_BATCH_TOKENS = (8192, 4096, 2048)
# A dense layer runs longer than its kernels take to launch once its weights times its tokens are this many.
_LAUNCH_BOUND_PRODUCT = 1 << 39
# Paging out this much takes a few tenths of a second, while the host's memory has yet to be pinned.
_PAGING_BYTES = GIB
# One multi-step decode reads about this much of weights, which takes 12 ms at an H100's bandwidth.
_DECODE_READ_BYTES = 1 << 35


def make_plan(settings: WorkerSettings, model: Model, limit_bytes: int, base_bytes: int, samples: bool) -> MemoryPlan:
    """Returns the plan for a loaded model. `samples` says whether this worker is the one that serves sampling."""
    on_gpu = model.device.is_gpu
    with model.on_trial():
        activations = Activations.of(model)
        page_bytes, groups = KvLayout.of(model)
    weights = _place_weights(model, limit_bytes - base_bytes)
    base_bytes += weights.draft_output_bytes - weights.host_embeddings_bytes - weights.host_tower_bytes
    base_bytes -= weights.host_per_layer_bytes
    spare = limit_bytes - base_bytes

    fitting = (each for each in _MICRO_BATCH_TOKENS if each * activations.forward_bytes <= spare * _PREFILL_SHARE)
    usual_tokens = next(fitting, _MICRO_BATCH_TOKENS[-1]) if on_gpu else 1024
    micro_batch = settings.micro_batch_tokens or usual_tokens
    max_sequences = min(model.head.chunk_rows, MOST_SEQUENCES, usual_tokens // 16) if on_gpu else 128
    workspace = _workspace(model, activations, base_bytes, spare, micro_batch, max_sequences)
    shared = spare - workspace.size_bytes
    token_bytes = activations.token_bytes(KEEP_ALL)
    # Where the weights leave little room, the first tenant would take the graphs' memory anyway.
    graph_room = min(spare * GRAPH_SHARE * min(1, spare / base_bytes), shared / 2)
    graph_tokens = min(micro_batch, int(graph_room / token_bytes)) // 128 * 128 if model.graphs else 0

    if model.has_kernels:
        slab_pages = max(4 * len(groups), min(_SLAB_BYTES, shared // 16) // page_bytes)
        slab_pages = min(slab_pages, len(groups) << 12)
    else:
        useful_pages = settings.max_sequence_length * ((64 if on_gpu else 4) if samples else 1) // PAGE_TOKENS
        slab_pages = min(int(spare * FIXED_CACHE_SHARE / page_bytes), useful_pages * len(groups)) + 3 * len(groups)
    # Where there can be several slabs, each has a page to spare, with which it is aligned to the first.
    slab_bytes = (slab_pages + model.has_kernels) * page_bytes
    beside_cache = shared - slab_bytes

    offloads_optimizer = on_gpu and model.device.dtype != torch.float32
    rank_elements = model.layout.size(AdapterSpec(1, 0, expert_layout="shared_outer"))
    rank_bytes = rank_elements * training_element_bytes(model, offloads_optimizer)
    training_bytes = beside_cache + workspace.long_pass_bytes
    least_token_bytes = math.ceil(activations.token_bytes(activations.choices[-1]) / 0.95)
    for_slot = min(beside_cache // 2, max(training_bytes - _USUAL_TOKENS * least_token_bytes, training_bytes // 5))
    ranks = (USUAL_RANK >> halvings for halvings in range(USUAL_RANK.bit_length()))
    rank = min(next((each for each in ranks if each * rank_bytes <= for_slot), 1), settings.max_lora_rank)
    if on_gpu and (needed := _self_check_bytes(model)) > training_bytes:
        raise StartupError(
            f"{settings.base_model} {TOO_LARGE} leave {max(training_bytes, 0) / GIB:.2f} GiB, but checking one layer "
            f"at the start takes {needed / GIB:.2f} GiB; give it more memory, or choose a smaller model"
        )
    # One sequence needs its version and its recurrent state beside the cache.
    sequence_bytes = rank * rank_elements * model.device.dtype.itemsize + 4 * model.state_shape.numel()
    most_cache_bytes = int(min(shared * 0.9, shared - sequence_bytes)) if model.has_kernels else 0
    image_room = max(beside_cache * 0.5, 0) - weights.host_tower_bytes // 2
    host_gb = settings.host_cache_gb
    return MemoryPlan(
        limit_bytes=limit_bytes,
        base_bytes=base_bytes,
        embeddings_on_host=weights.host_embeddings_bytes > 0,
        per_layer_embeddings_on_host=weights.host_per_layer_bytes > 0,
        tower_on_host=weights.host_tower_bytes > 0,
        drafts_in_fp8=weights.draft_output_bytes > 0,
        shared_bytes=shared,
        training_floor_bytes=workspace.training_floor_bytes,
        slot_bytes=int(beside_cache * 0.5),
        offloads_optimizer=offloads_optimizer,
        version_bytes=int(spare * VERSION_SHARE),
        image_cache_bytes=int(spare * IMAGE_SHARE),
        largest_image=max(int(image_room / model.tower.working_bytes), 0) if model.tower else 0,
        host_bytes=host_bytes_per_rank(
            settings, _spare_host_bytes(model) * DEFAULT_HOST_CACHE_SHARE if host_gb is None else host_gb * GIB
        ),
        paging_bytes=_PAGING_BYTES,
        slab_pages=slab_pages,
        slab_bytes=slab_bytes,
        max_slabs=max(1, min(most_cache_bytes // slab_bytes, 256)),
        windows=tuple(group.window for group in groups),
        micro_batch_tokens=micro_batch,
        graph_tokens=graph_tokens,
        graph_bytes=graph_tokens * token_bytes,
        most_graph_tokens=max(graph_tokens, min(micro_batch, _launch_bound_tokens(model)) // 128 * 128),
        training_bytes=training_bytes,
        least_token_bytes=least_token_bytes,
        context_rank=rank,
        context_slot_bytes=rank * rank_bytes,
        max_sequences=max_sequences,
        decode_steps=max(2, min(4, _DECODE_READ_BYTES // base_bytes)) if model.graphs else 1,
        async_decode=model.graphs is not None,
    )


def training_element_bytes(model: Model, offloads_optimizer: bool) -> int:
    """Returns what a slot must keep on the device for each of its weights, during a pass."""
    working = 0 if model.device.dtype == torch.float32 else model.device.dtype.itemsize
    # The gradient is float32, and so are the weights' master copy and the two moments.
    return working + 4 * (1 if offloads_optimizer else 4)


class _MovedWeights(NamedTuple):
    """The weights that leave the device, and the copy that is added to it. A size is 0 if that does not happen."""

    host_embeddings_bytes: int = 0
    host_tower_bytes: int = 0
    draft_output_bytes: int = 0
    host_per_layer_bytes: int = 0


def _place_weights(model: Model, spare_bytes: int) -> _MovedWeights:
    """Returns which weights are worth their room on the device.

    A pass reads only one row of the embeddings for each token, and the tower only runs for a new image. Reading the
    output layer, on the other hand, is most of a draft's time.
    """
    if not (model.native and model.has_kernels and model.device.is_gpu):
        return _MovedWeights()
    embeddings_bytes = 0 if is_tied(model.module) else model.native.embed.weight.nbytes
    sizes = embeddings_bytes, model.tower.weight_bytes if model.tower else 0
    embeddings_bytes, tower_bytes = (size if size > spare_bytes * _HOST_WEIGHTS_SHARE else 0 for size in sizes)
    copy_bytes = math.prod(model.head.shape)
    can_copy = model.mtp_head and model.device.has_fp8 and not any(size % 16 for size in model.head.shape)
    is_copied = can_copy and copy_bytes <= spare_bytes * _DRAFT_OUTPUT_SHARE
    table_bytes = model.native.per_layer.table.weight.nbytes if model.native.per_layer else 0
    per_layer_bytes = table_bytes if table_bytes > spare_bytes * _HOST_PER_LAYER_SHARE else 0
    return _MovedWeights(embeddings_bytes, tower_bytes, copy_bytes if is_copied else 0, per_layer_bytes)


class _Workspace(NamedTuple):
    """The memory that is kept out of the budget."""

    size_bytes: int
    # Any training pass can count on this part of it.
    training_floor_bytes: int
    # A long pass can count on this part, because its logits fit in the memory that one layer's backward pass needs.
    long_pass_bytes: int


def _workspace(
    model: Model, activations: Activations, base_bytes: int, spare: int, micro_batch: int, max_sequences: int
) -> _Workspace:
    size_bytes = int(min(_WORKSPACE_BYTES, spare * WORKSPACE_SHARE))
    if not (model.has_kernels and model.device.is_gpu):
        return _Workspace(size_bytes, size_bytes // 4, 0)
    logit_bytes = model.head.vocabulary * model.device.dtype.itemsize
    held_bytes = _SUNDRIES_BYTES
    if model.graphs:
        rows = min(micro_batch, MOST_PREFILL_GRAPH_ROWS) + 2 * max_sequences
        held_bytes += rows * activations.forward_bytes + 2 * max_sequences * logit_bytes
    # The sampler's passes and a training pass's logits take turns in the rest.
    passing_bytes = max(model.head.chunk_rows * logit_bytes, micro_batch * activations.forward_bytes)
    # Only a model that leaves several times its own size can afford to set more aside than it needs.
    ample_bytes = spare * WORKSPACE_SHARE / 2 * min(1, spare / base_bytes / _AMPLE_TIMES)
    size_bytes = max(int(min(_WORKSPACE_BYTES, ample_bytes)), held_bytes + passing_bytes)
    # Under a small --memory-fraction, nobody sends passes that would need all of that.
    size_bytes = min(size_bytes, spare // 2)
    long_pass_bytes = max(min(size_bytes - held_bytes, passing_bytes), 0)
    uncovered_bytes = model.head.chunk_rows * max(logit_bytes - activations.working_bytes, 0)
    return _Workspace(size_bytes, max(long_pass_bytes - uncovered_bytes, 0), long_pass_bytes)


def _layer_weights(model: Model) -> int:
    """Returns about how many weights a whole decoder layer has."""
    sections = Section.UNEMBED, Section.SHARED_OUTER
    targets = (each for each in model.layout.whole.targets if each.section not in sections)
    return int(sum(each.a.width * each.b.width * each.a.experts for each in targets) // model.config.num_hidden_layers)


def _self_check_bytes(model: Model) -> int:
    """Returns the peak of the check at the start, which copies a layer's gate and up after any unpacking."""
    return _layer_weights(model) * model.device.dtype.itemsize * (4 if model.emptied else 2) // 3


def _launch_bound_tokens(model: Model) -> int:
    """Returns the size up to which a training pass would wait for the host, were its kernels launched one by one."""
    if not model.graphs:
        return 0
    if model.layout.whole.has_experts:
        # A layer of experts has twice as many kernels, and a token reads few of its weights.
        return _MICRO_BATCH_TOKENS[0]
    return max(_LAUNCH_BOUND_PRODUCT * model.shard.ranks // _layer_weights(model), _MICRO_BATCH_TOKENS[-1])


def _spare_host_bytes(model: Model) -> int:
    """Returns the host's memory without the n-gram tables that the replicas keep there."""
    table_bytes = sum(table.weight.nbytes for table in ngram_tables(model.module)) if model.native else 0
    return max(memory_bytes() - model.settings.trainer_replicas * table_bytes, memory_bytes() // 8)

"""No request waits for a kernel to be compiled. Launches are only noted, by what Triton would compile them for."""

import gc
from functools import cache

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import interpreter, jit

from engine.records.sampling import PromptScoring
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker.kernels.triton import lora, lora_tables, matmul
from engine.worker.model import graphs
from engine.worker.process.warm_up import warm_up
from tests.worker.families import save_family
from tests.worker.harness import branching, sample, train, with_tokens
from tests.worker.kernels.interpreter import ON_GPU, kernel_rig

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="it replaces Triton's interpreter")]

GRAPH_TOKENS = 2048
FAMILIES = ["qwen3", "qwen3_5_moe_text", "gpt_oss", "nemotron_h"]


@cache
def binder_of(kernel):
    compiled = jit.JITFunction(kernel.fn, **kernel.kwargs)
    return jit.create_function_from_signature(
        compiled.signature, compiled.params, CUDABackend(GPUTarget("cuda", 90, 32))
    )


@pytest.fixture
def variants(monkeypatch):
    found = set()

    def note(kernel, *arguments, grid, warmup, **options):
        found.add(f"{kernel.fn.__module__}.{kernel.fn.__name__} {binder_of(kernel)(*arguments, **options)[1:]}")

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", note)
    # No kernel writes its outputs.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    # A tiny model then lies on both sides of each choice, as a large one does on an H100.
    monkeypatch.setattr(matmul, "MULTIPROCESSORS", 8)
    monkeypatch.setattr(lora, "_ENOUGH_PROGRAMS", 16)
    monkeypatch.setattr(lora_tables, "_SPARE_TILES", 8)
    return found


def record_once(run, backward, pool, warm_up):
    """As with a real graph, kernels are launched at the capture and never again."""
    output = run()
    if backward:
        backward()
    return graphs.Recorded(output.detach, lambda: None)


@pytest.mark.parametrize(
    ("model_type", "quantize"), [*((each, None) for each in FAMILIES), ("gpt_oss", "mxfp4"), ("qwen3", "nvfp4")]
)
def test_no_tenant_or_size_needs_a_kernel_that_the_start_did_not_compile(model_type, quantize, variants, tmp_path):
    model = save_family(tmp_path / "model", model_type)
    plan = {"graph_tokens": GRAPH_TOKENS, "most_graph_tokens": 2 * GRAPH_TOKENS, "least_token_bytes": 1}
    rig = kernel_rig(model, tmp_path, record=record_once, plan=plan, micro_batch_tokens=4096, quantize=quantize)
    warm_up(rig.worker)
    at_start = set(variants)

    modules = [{}, {"train_unembed": False}, {"train_mlp": False}, {"train_attn": False}]
    specs = {
        f"rank {rank}": AdapterSpec(rank, 0, expert_layout="shared_outer", **own)
        for rank, own in zip((32, 5, 64, 16), modules, strict=True)
    }
    rig.do(*(Attach(*tenant) for tenant in specs.items()))
    for length in (1, 17, 70, 129, 300, GRAPH_TOKENS + 50, 4000):
        rig.do(train("rank 32", [length]), train("rank 32", [length], forward_only=True))
    for length in (30, GRAPH_TOKENS // 3):
        rig.do(*(train(name, [length, 7], loss="stable_reinforce") for name in specs))
    tree = branching(np.random.default_rng(0), 256)
    rig.do(with_tokens(train("rank 64", list(map(len, tree)), loss="gspo"), tree))
    versions = [None, *(rig.publish(*tenant) for tenant in specs.items())]
    for prompt, count in ((1, 1), (300, 17), (20, 70)):
        rig.do(sample(versions[1], prompt, max_tokens=3, num_samples=count, params={"top_k": 5}, top_logprobs=5))
    rig.do(*(sample(version, 90, max_tokens=2, scoring=PromptScoring(top_k=3, draws=2)) for version in versions))
    # Large passes and samples take the training graphs' memory, and small passes then run without a graph.
    rig.worker.trainer.passes.graphs.captures_on_demand = False
    rig.worker.trainer.passes.graphs.release()
    for length in (1, 32, 70, 300):
        rig.do(train("rank 32", [length]), train("rank 5", [length], forward_only=True))
        rig.do(train("rank 64", [length]))

    assert len(at_start) > 30
    assert variants - at_start == set()


class Made(TorchDispatchMode):
    """Notes the memory of each new tensor."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **(options or {}))
        if not any(each.alias_info for each in operation._schema.returns):
            tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
            self.storages += [StorageWeakRef(each.untyped_storage()) for each in tensors]
        return results


@pytest.mark.parametrize("model_type", FAMILIES)
def test_nothing_that_is_made_in_a_capture_outlives_it(model_type, variants, tmp_path):
    """Graphs share their memory, so the replay of an earlier one would overwrite it."""
    captures = []

    def record(*arguments):
        with Made() as made:
            record_once(*arguments)
        captures.append(made.storages)
        return record_once(*arguments)

    kernel_rig(save_family(tmp_path / "model", model_type), tmp_path, record=record, micro_batch_tokens=128)

    assert len(captures) > 10 and all(captures)
    assert all(storage.expired() for storages in captures for storage in storages)


def test_no_garbage_is_collected_in_a_capture(variants, tmp_path):
    """Destroying an old graph would ruin it."""
    collections = []

    def record(*arguments, **options):
        before = gc.get_stats()
        _enough_to_set_off_a_collection = [[] for _ in range(3 * gc.get_threshold()[0])]
        collections.append(gc.get_stats() != before)
        return record_once(*arguments, **options)

    kernel_rig(save_family(tmp_path / "model", "qwen3"), tmp_path, record=record, micro_batch_tokens=128)

    assert set(collections) == {False}
    assert gc.isenabled()

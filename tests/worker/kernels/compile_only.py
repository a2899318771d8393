"""Compiles a family's kernels for a GPU, without one, and prints each one's name, shared memory and Triton IR."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker import worker
from engine.worker.kernels.triton import launch, sizes
from tests.worker.harness import Rig, sample, train
from tests.worker.widths import WIDTHS

CAPABILITIES = {"Ada": 89, "Hopper": 90}
SHARED_MEMORY_BYTES = {"Ada": 99 << 10, "Hopper": 227 << 10}


def main(card, model_type, quantize=None):
    sizes.SHARED_MEMORY_BYTES, launch._IS_HOPPER = SHARED_MEMORY_BYTES[card], tl.constexpr(card == "Hopper")
    sizes.IS_HOPPER = card == "Hopper"
    target, kernels, run = GPUTarget("cuda", CAPABILITIES[card], 32), {}, JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    # Shared memory is laid out before these two slow stages.
    CUDABackend.make_ptx = lambda _, __, metadata, *___: metadata.update(name="") or ""
    CUDABackend.make_cubin = lambda *_: b""
    if card == "Hopper":  # whose test reads only the IR
        CUDABackend.make_llir = lambda _, __, metadata, *___: metadata.update(shared=0) or ""

    def compile_only(kernel, *arguments, grid, warmup, **options):
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        kernels[compiled.hash] = name, compiled.metadata.shared, compiled.asm["ttgir"]

    class WithKernels(worker.Device):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.has_kernels = True

    JITFunction.run, worker.Device, worker.self_check = compile_only, WithKernels, lambda *_: None
    torch.Tensor.new_empty, torch.empty_like = torch.Tensor.new_zeros, torch.zeros_like  # no kernel writes its outputs
    few_experts = {name: 8 for name in WIDTHS[model_type] if name.endswith("_experts")}
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(model_type, **WIDTHS[model_type] | few_experts).save_pretrained(folder)
        rig = Rig(folder, Path(folder), random_weights=True, dtype="bfloat16", quantize=quantize)
        tenant = "run", AdapterSpec(32, 0, expert_layout="shared_outer")
        rig.do(Attach(*tenant), train("run", [200]))
        rig.do(sample(rig.publish(*tenant), 9, max_tokens=1, params={"min_tokens": 1}))
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])

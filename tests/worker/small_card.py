"""Compiles a family's kernels for an Ada GPU, without one, and prints the shared memory that each needs."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker import worker
from engine.worker.kernels.triton import sizes
from tests.worker.harness import Rig, sample, train
from tests.worker.widths import WIDTHS

SHARED_MEMORY_BYTES = 99 << 10


def main(model_type, quantize=None):
    sizes.SHARED_MEMORY_BYTES, needs, run = SHARED_MEMORY_BYTES, {}, JITFunction.run
    target = GPUTarget("cuda", 89, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    # Shared memory is laid out before these two slow stages.
    CUDABackend.make_ptx = lambda _, __, metadata, *___: metadata.update(name="") or ""
    CUDABackend.make_cubin = lambda *_: b""

    def compile_only(kernel, *arguments, grid, warmup, **options):
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        needs[name] = max(needs.get(name, 0), compiled.metadata.shared)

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
        rig.do(sample(rig.publish(*tenant), 9, max_tokens=1))
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compiles the kernels for a GPU, without one, and writes what each one needs to a file.

Usage: python -m tests.worker.kernels.compile_only CAPABILITY FILE [--assemble-all]

A kernel is compiled until its memory has been laid out. The later stages take three times as long, so only the kernels
with PTX of our own go on through `ptxas`, unless all are asked to.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from transformers import AutoConfig
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options
from triton.runtime.jit import JITFunction

from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker import worker
from engine.worker.kernels.triton import launch, query_tiles, sizes
from tests.worker.harness import Rig, sample, train
from tests.worker.kernels.formats import FORMATS, example
from tests.worker.widths import WIDTHS

# One program may use so much on a GPU of each compute capability.
SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_MEMORY_COLUMNS = 512
LEAST_FP8_CAPABILITY = 89
# Launches that differ only in these arguments need the same memory, so the first stands for all.
_SIZES = ("INPUTS", "OUTPUTS", "PREFETCHED")
_OWN_PTX = re.compile(r'inline_asm "(?!griddepcontrol|wgmma.wait_group)')


def run_family(model_type, **settings):
    """Trains and samples with the family's own heads, but with few and narrow MLPs."""
    widths = WIDTHS[model_type] | {"vocab_size": 1024}
    widths |= {name: 8 for name in widths if name.endswith("_experts")}
    widths |= {name: 256 for name in widths if name.endswith("intermediate_size")}
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(model_type, **widths).save_pretrained(folder)
        rig = Rig(folder, Path(folder), random_weights=True, dtype="bfloat16", **settings)
        tenant = "run", AdapterSpec(32, 0, expert_layout="shared_outer")
        rig.do(Attach(*tenant), train("run", [200]))
        params = {"min_tokens": 1, "top_p": 0.9}
        rig.do(sample(rig.publish(*tenant), 600, max_tokens=2, num_samples=9, params=params))


def run_matmuls(has_fp8):
    """Launches the sizes of tile that only wide matrices get, and the formats that only checkpoints have."""
    from engine.worker.kernels.triton import (
        matmul,
        ordered_sum,
        quantized_matmul,
        quantized_weights,
        rows,
        tiled,
        unpacking,
    )

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    for outputs in (256, 4096, 8192, 24576):
        matmul.matmul(empty(8, 512), empty(outputs, 512))
        if has_fp8:
            x, scales = rows.quantize(empty(8, 512))
            weight = torch.empty(outputs, 512, dtype=x.dtype)
            matmul.matmul(x, weight, torch.bfloat16, (scales, torch.empty(1, outputs)))
    matmul.transposed(torch.empty(128, 128, dtype=torch.uint8), 128)
    ordered_sum.sum_in_order(empty(2, 512))
    tiles = torch.zeros(4, dtype=torch.int64)
    quantized_weights._select_tiles[(1,)](tiles, tiles, 0, 1, 3, quantized_weights._TILES_AT_ONCE)
    for name in FORMATS:
        # A stage of block FP8 takes the most memory.
        is_largest = name == "fp8-block"
        for outputs in (64, 16960) if is_largest else (64,):
            weights = tiled.Tiled.of(example(name, (outputs, 512))[0])
            for count in (8, 16, 32, 64, 128) if is_largest else (8,):
                quantized_matmul.matmul(empty(count, 512), weights, empty(16, 512) if is_largest else None)
        if is_largest:
            quantized_matmul.matmul(empty(8, 512), tiled.Tiled.of(example(name, (5120, 512))[0]))
            unpacking.unpacked(weights, torch.bfloat16)
            for pairs, tile_rows in [(8, 64), (16, 64), (64, 64), (128, 128)]:
                quantized_matmul.grouped_matmul(empty(pairs, 512), None, weights, None, tiles, tile_rows)


def run_gemma_kernels():
    """Launches the soft cap of the logits, and the gate of Gemma 4's E series."""
    from engine.worker.kernels.specs import Activation
    from engine.worker.kernels.triton import gated, logits

    values = torch.zeros(8, 256, dtype=torch.bfloat16)
    logits.soft_cap[8, 1](values, 30.0, 256, 4096)
    gated.Gate.apply(values.clone().requires_grad_(), values, Activation("gelu_tanh")).sum().backward()


def stop_early_unless(assembles):
    make_llir, make_ptx, make_cubin = CUDABackend.make_llir, CUDABackend.make_ptx, CUDABackend.make_cubin

    def lay_out_memory(backend, module, metadata, options, capability):
        if assembles(str(module)):
            return make_llir(backend, module, metadata, options, capability)
        manager = ir.pass_manager(module.context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.ttgpuir.add_allocate_warp_groups(manager)
        passes.convert.add_scf_to_cf(manager)
        version = get_ptx_version_from_options(options, capability)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "lay_out_memory")
        shared, tensor_memory = (module.get_int_attr(name) for name in ("ttg.shared", "ttg.tensor_memory_size"))
        metadata.update(name="", shared=shared, tmem_size=tensor_memory)
        return ""

    CUDABackend.make_llir = lay_out_memory
    CUDABackend.make_ptx = lambda backend, code, *rest: make_ptx(backend, code, *rest) if code else ""
    CUDABackend.make_cubin = lambda backend, code, *rest: make_cubin(backend, code, *rest) if code else b""


def main(capability, file, assembles_all):
    sizes.SHARED_MEMORY_BYTES, sizes.IS_HOPPER = SHARED_MEMORY_BYTES[capability], capability == 90
    launch._IS_HOPPER, launch._IS_SUPPORTED = tl.constexpr(capability == 90), tl.constexpr(capability >= 90)
    target, kernels, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    assembled = set()

    def assembles(code):
        ptx = frozenset(line.partition('"')[2].partition('"')[0] for line in code.splitlines() if _OWN_PTX.search(line))
        is_new = not ptx <= assembled
        assembled.update(ptx)
        return assembles_all or is_new

    stop_early_unless(assembles)

    def compile_only(kernel, *arguments, grid, warmup, **options):
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        counts = {
            each.name for each in kernel.params if not each.is_constexpr and isinstance(given.get(each.name), int)
        }
        variant = {key: getattr(each, "dtype", each) for key, each in given.items() if key not in {*_SIZES, *counts}}
        if (key := f"{name} {variant}") not in kernels:
            compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
            needs = {"shared": compiled.metadata.shared, "tensor_memory": compiled.metadata.tmem_size or 0}
            kernels[key] = needs | {"name": name, "code": compiled.asm["ttgir"]}

    class WithKernels(worker.Device):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.has_kernels = True

    JITFunction.run, worker.Device, worker.self_check = compile_only, WithKernels, lambda *_: None
    torch.Tensor.new_empty, torch.empty_like = torch.Tensor.new_zeros, torch.zeros_like  # no kernel writes its outputs
    query_tiles._MOST_MERGED_IN_PASSING = 0  # so that a short prompt's partial results need their own kernel
    has_fp8 = capability >= LEAST_FP8_CAPABILITY
    run_matmuls(has_fp8)
    run_family("qwen3_5_moe_text")
    run_family("qwen4_moe_text")
    run_family("gpt_oss", quantize="mxfp4")
    run_family("gemma4_unified_text")
    run_gemma_kernels()
    run_family("nemotron_h", **({"quantize": "fp8", "kv_cache_dtype": "fp8"} if has_fp8 else {}))
    Path(file).write_text(json.dumps(kernels))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], "--assemble-all" in sys.argv)

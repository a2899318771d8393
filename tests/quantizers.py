"""Rounds a checkpoint to the nearest numbers of a format, with that format's own library.

    python -m tests.quantizers GROUP FORMAT SOURCE FOLDER [FORMAT SOURCE FOLDER ...]

writes each FOLDER, and beside it FOLDER.plain, which holds in float32 what the library itself unpacks from it. GROUP is
the size of INT4's groups and of FP8's blocks. The libraries come from `.ci/install-sdks`, and some of them patch
transformers, so this runs in a process of its own: see `quantize`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn

from tests import tiny

_PROJECTIONS = r"\.layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight$"
_LEFT_OUT = ["lm_head", "in_proj_a", "in_proj_b", "gate", "shared_expert_gate", "visual"]


def quantize(group, jobs):
    """Runs this module on triples of a format, a source and a folder."""
    libraries = [Path(os.environ["TEST_SDKS"], name) for name in ("quantizers", "cookbook-dependencies/site-packages")]
    path = os.pathsep.join(map(str, [Path(__file__).parents[1], *libraries]))
    command = [sys.executable, "-m", "tests.quantizers", str(group), *(str(each) for job in jobs for each in job)]
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-4000:]


def _rewritten(source, folder, encode, described, pattern=_PROJECTIONS):
    """`encode(module, weight)` gives a module's tensors, and the weight that they stand for."""

    def named(name, weight):
        module = name.removesuffix(".weight")
        tensors, values = encode(module, weight)
        return {f"{module}.{leaf}": each for leaf, each in tensors.items()}, values.float()

    shutil.copytree(source, folder)
    tiny._rewrite(folder, tiny._unstack_experts)
    tiny._quantize(folder, pattern, named, described, Path(f"{folder}.plain"))


def _transformers_fp8(source, folder, group, blocks=True):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(
        weight_block_size=(group, group) if blocks else None, modules_to_not_convert=_LEFT_OUT
    )
    quantizer = SimpleNamespace(quantization_config=config)

    def encode(module, weight):
        codes, scales = Fp8Quantize(quantizer)._quantize_one("a.weight", weight).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    _rewritten(source, folder, encode, json.loads(config.to_json_string()))


def _compressed_tensors(presets, source, folder, group, pattern=_PROJECTIONS):
    """`presets` has the name of a scheme for each target, of which the first that matches applies."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = [preset_name_to_scheme(preset, [target]) for target, preset in presets.items()]
    for scheme in schemes:
        if scheme.weights.type == "int":
            scheme.weights.group_size = group
        if scheme.weights.block_structure:
            # The last block of each side is then partial.
            scheme.weights.block_structure = [2 * group, 2 * group]
        scheme.format = infer_module_format(nn.Linear, scheme).value

    def encode(module, weight):
        scheme = next(each for each in schemes if each.targets == ["Linear"] or re.match(each.targets[0][3:], module))
        settings, weight = scheme.weights, weight.float()
        whole = {"tensor": weight.shape, "block": settings.block_structure}
        rows, columns = whole.get(settings.strategy) or (1, settings.group_size or weight.shape[1])
        padded = nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        tensors = {"weight": weight}
        if settings.strategy == "tensor_group":
            tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), settings, tensors.get("weight_global_scale")
        )
        if settings.strategy == "tensor":
            scales, zeros = scales[0], zeros[0]
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            tensors["input_global_scale" if "weight_global_scale" in tensors else "input_scale"] = torch.ones(1)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        stored = compressor.compress(tensors | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        if "weight_global_scale" not in stored:
            return stored, compressor.decompress(stored, scheme)["weight"]
        # `decompress` takes these two steps in bfloat16, which would round each product.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        return stored, dequantize(
            codes, stored["weight_scale"].float(), args=settings, global_scale=stored["weight_global_scale"]
        )

    left_out = [f"re:.*{name}$" for name in _LEFT_OUT if not re.search(pattern, f"{name}.weight")]
    config = QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=schemes[0].format if len(schemes) == 1 else "mixed-precision",
        ignore=left_out,
    )
    _rewritten(source, folder, encode, config.model_dump(mode="json"), pattern)


def _affine(weight, groups):
    """Returns scales and zero points, [outputs, groups], that span each group's range. `groups` has each input's."""
    by_group = weight.float()[:, groups.argsort()].unflatten(1, (int(groups.max()) + 1, -1))
    least, most = by_group.amin(2).clamp(max=0), by_group.amax(2).clamp(min=0)
    scales = ((most - least) / 15).half().float()
    return scales, (-least / scales).round().clamp(0, 15)


def _linear(weight):
    linear = nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight.float()
    return linear


def _gptq(source, folder, group, layout="gptq", act_order=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def encode(module, weight):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs, dtype=torch.int32) // group
        # Layers that read one input have one order, but `v_proj` is given its own here, as a second pass would.
        if act_order:
            groups = groups[torch.randperm(inputs, generator=torch.manual_seed(inputs + module.endswith("v_proj")))]
        packed = TorchLinear(4, group, False, act_order, inputs, outputs)
        packed.pack_original(_linear(weight), *_affine(weight, groups), groups)
        tensors = {"qweight": packed.qweight, "scales": packed.scales, "g_idx": packed.g_idx}
        # In float16, the library would round each product.
        packed.scales = packed.scales.float()
        values = packed.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=4, pack_dtype=torch.int32))
        if layout == "gptq" and module.endswith(("o_proj", "down_proj")):
            # AutoGPTQ, which wrote this version, gave a bias to the layers that had none.
            tensors["bias"] = torch.zeros(outputs, dtype=torch.float16)
        return tensors | {"qzeros": packed.qzeros}, values

    described = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": act_order}
    _rewritten(source, folder, encode, described | {"checkpoint_format": layout, "dynamic": {"-:.*in_proj_[ab]": {}}})


def _awq(source, folder, group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def encode(module, weight):
        scales, zeros = _affine(weight, torch.arange(weight.shape[1]) // group)
        # The library packs without clamping, since its quantizer has rounded the weights before.
        step, zero = (each.repeat_interleave(group, 1) for each in (scales, zeros))
        rounded = ((weight / step).round() + zero).clamp(0, 15).sub(zero) * step
        packed = WQLinear_GEMM.from_linear(_linear(rounded), 4, group, scales=scales.T, zeros=zeros.T)
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T

    described = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    _rewritten(source, folder, encode, described | {"modules_to_not_convert": ["in_proj_a", "in_proj_b"]})


def _modelopt(preset, source, folder, group):
    """Quantizes and exports the whole model, so that the names and the configs are ModelOpt's too."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    mtq.quantize(model, getattr(mtq, preset), lambda model: model(torch.arange(200)[None]))
    plain = shutil.copytree(source, f"{folder}.plain")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    def unpacked(name, shape):
        codes, prefix = stored[name], name if name.endswith(".weight") else f"{name}_weight"
        scales = stored[f"{prefix}_scale"]
        if scales.dtype == torch.uint8:
            return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scales)
        if "BLOCK" in preset:
            grid = scales.reshape(-(-shape[0] // 128), -1)
            return FP8QTensor(shape, torch.float32, codes).dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
        if codes.dtype != torch.uint8:
            return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scales.reshape(-1, 1))
        if codes.dim() == 3:
            # The export has transposed gpt-oss's stacks back.
            codes, scales, shape = codes.mT.contiguous(), scales.mT, (shape[0], shape[2], shape[1])
        packed = NVFP4QTensor(shape, torch.float32, codes)
        values = packed.dequantize(scale=scales, double_scale=stored[f"{prefix}_scale_2"], block_sizes={-1: 16})
        return values.mT if codes.dim() == 3 else values

    def unpack(tensors):
        tensors |= {name: unpacked(name, each.shape) for name, each in tensors.items() if stored[name].itemsize == 1}

    tiny._rewrite(Path(plain), unpack)


FORMATS = {
    "fp8-block": _transformers_fp8,
    "fp8-tensor": partial(_transformers_fp8, blocks=False),
    "compressed-fp8-block": partial(_compressed_tensors, {"Linear": "FP8_BLOCK"}),
    "compressed-fp8-channel": partial(_compressed_tensors, {"Linear": "FP8_DYNAMIC"}),
    "compressed-fp8-tensor": partial(_compressed_tensors, {"Linear": "FP8"}),
    "compressed-mxfp8": partial(_compressed_tensors, {"Linear": "MXFP8"}),
    "compressed-mxfp4": partial(_compressed_tensors, {"Linear": "MXFP4A16"}),
    "compressed-nvfp4": partial(_compressed_tensors, {"Linear": "NVFP4"}),
    "compressed-int4": partial(_compressed_tensors, {"Linear": "W4A16"}),
    "compressed-int4-zeros": partial(_compressed_tensors, {"Linear": "W4A16_ASYM"}),
    # This also quantizes the output layer, the routers, an MTP head's first matrix and a vision tower's attention.
    "compressed-mixed": partial(
        _compressed_tensors,
        {"re:.*(q_proj|qkv|lm_head)$": "FP8_DYNAMIC", "re:.*(down_proj|fc)$": "W4A16_ASYM", "Linear": "NVFP4"},
        pattern=rf"{_PROJECTIONS}|(lm_head|mlp\.gate|mtp\.fc|attn\.qkv)\.weight$",
    ),
    "gptq": _gptq,
    "gptq-v2": partial(_gptq, layout="gptq_v2"),
    "gptq-act-order": partial(_gptq, act_order=True),
    "awq": _awq,
    "modelopt-nvfp4": partial(_modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(_modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-mxfp8": partial(_modelopt, "MXFP8_DEFAULT_CFG"),
    "modelopt-fp8-block": partial(_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-fp8-channel": partial(_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}

if __name__ == "__main__":
    for name, source, folder in zip(sys.argv[2::3], sys.argv[3::3], sys.argv[4::3], strict=True):
        FORMATS[name](Path(source), Path(folder), int(sys.argv[1]))

"""Saves a checkpoint of random codes in a published layout, of any size, without ever holding the whole model."""

import json
import math
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.worker.model.loading import text_model
from engine.worker.model.mtp_weights import PREFIX, shaped_head

_QUANTIZED = re.compile(r"(?<!visual)\.layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")
_SHARD_BYTES = 2 << 30
# This is the root mean square of a uniformly drawn code's value.
_CODE_SIZE = 2.93


def save_random_nvfp4(folder: Path, config: dict, device="cpu") -> Path:
    """In ModelOpt's layout. `config` is the content of an unquantized `config.json`. The folder gets no tokenizer."""
    ignored = ["lm_head", "*in_proj_[ab]", "*gate", "mtp*"]
    described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    return _save(folder, config, device, described, _QUANTIZED, _codes)


def save_random_mxfp4(folder: Path, config: dict, device="cpu") -> Path:
    """In gpt-oss's layout, which quantizes only the experts."""
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    described = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return _save(folder, config, device, described, re.compile(r"experts\.(gate_up|down)_proj$"), _mxfp4_codes)


def _save(folder, config, device, described, quantized, codes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    parsed = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(parsed) if "vision_config" in config else text_model(parsed)
    torch.manual_seed(0)
    shard, weight_map = {}, {}

    def flush():
        file = f"model-{len(set(weight_map.values())):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file))
        shard.clear()

    has_head = getattr(parsed.get_text_config(), "mtp_num_hidden_layers", 0)
    head = shaped_head(model).state_dict(prefix=PREFIX) if has_head else {}
    for name, like in (model.state_dict() | head).items():
        if name == "lm_head.weight" and parsed.tie_word_embeddings:
            continue
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            flush()
        with torch.device(device):
            if quantized.search(name) and name not in head:
                is_transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
                tensors = codes(name, like.shape, is_transposed)
            else:
                tensors = {name: _plain(name, like)}
        shard.update({key: each.contiguous().cpu() for key, each in tensors.items()})
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _plain(name, like):
    if like.dim() > 1:
        return torch.randn(like.shape, dtype=torch.bfloat16) * like.shape[-1] ** -0.5
    # Norms get a half, which suits those that add 1 to their weight and those that do not.
    return torch.full(like.shape, 0.5 if "norm" in name else 0.0, dtype=torch.bfloat16)


def _codes(name, shape, is_transposed):
    *experts, outputs, inputs = (shape[0], shape[2], shape[1]) if is_transposed else shape
    codes = torch.randint(256, (*experts, outputs, inputs // 2), dtype=torch.uint8)
    # These bytes are the FP8 numbers from 0.5 to 1.875.
    scales = torch.randint(48, 64, (*experts, outputs, inputs // 16), dtype=torch.uint8)
    if is_transposed:
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
    prefix = f"{name}_weight" if experts else name
    whole = torch.tensor(inputs**-0.5 / _CODE_SIZE)
    return {name: codes, f"{prefix}_scale": scales.view(torch.float8_e4m3fn), f"{prefix}_scale_2": whole}


def _mxfp4_codes(name, shape, is_transposed):
    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    exponent = 127 + round(math.log2(inputs**-0.5 / _CODE_SIZE))
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(blocks.shape[:-1], exponent, dtype=torch.uint8)}

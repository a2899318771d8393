"""Saves a checkpoint of random NVFP4 codes in ModelOpt's layout, of any size, without ever holding the whole model."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.worker.model.loading import text_model

_QUANTIZED = re.compile(r"(?<!visual)\.layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")
_SHARD_BYTES = 2 << 30
# This is the root mean square of a uniformly drawn code's value.
_CODE_SIZE = 2.93


def save_random_nvfp4(folder: Path, config: dict, device="cpu") -> Path:
    """`config` is the content of an unquantized `config.json`. The folder gets no tokenizer and no MTP head."""
    folder.mkdir(parents=True, exist_ok=True)
    described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*in_proj_[ab]", "*gate"]}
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

    for name, like in model.state_dict().items():
        if name == "lm_head.weight" and parsed.tie_word_embeddings:
            continue
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            flush()
        is_transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        with torch.device(device):
            tensors = _codes(name, like.shape, is_transposed) if _QUANTIZED.search(name) else {name: _plain(name, like)}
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

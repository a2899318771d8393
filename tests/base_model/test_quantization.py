"""A quantization that cannot be served is refused by name from the config alone, before any worker starts."""

import json

import pytest

from engine.records.errors import StartupError
from tests.base_model.test_info import info_of
from tests.tiny import SHAPE


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4}
REFUSED = {
    "bitsandbytes": {"load_in_4bit": True},
    "gguf": {"quant_method": "gguf"},
    "auto-round": {"quant_method": "auto-round", "bits": 4},
    "fp8 in e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "gptq in 8 bits": GPTQ | {"bits": 8},
    "gptq in 2 bits": GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}},
    "gptq in the layout marlin": GPTQ | {"checkpoint_format": "marlin"},
    "gptq and its rotation": GPTQ | {"rotation": "hadamard"},
    "awq in the layout gemv": {"quant_method": "awq", "bits": 4, "version": "GEMV"},
    "compressed-tensors in int8": compressed("pack-quantized", num_bits=8),
    "compressed-tensors in int4 .marlin-24": compressed("marlin-24"),
    "compressed-tensors in float6": compressed("mxfp6-pack-quantized", type="float", num_bits=6),
    "compressed-tensors in sparse-bitmask": {"quant_method": "compressed-tensors", "format": "sparse-bitmask"},
    "compressed-tensors and a transform_config": compressed("pack-quantized") | {"transform_config": {"a": {}}},
    "ModelOpt's NVFP4_AWQ": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
    "ModelOpt's W8A16": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W8A16"}}},
}


def read(folder, **keys):
    return info_of(folder, SHAPE | {"model_type": "llama"} | keys)


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_format_is_named(name, tmp_path):
    with pytest.raises(StartupError, match=f"is quantized with {name}"):
        read(tmp_path, quantization_config=REFUSED[name])


def test_modelopt_s_own_file_is_read_if_the_config_says_nothing(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(StartupError, match="ModelOpt's W4A16_AWQ"):
        read(tmp_path)


@pytest.mark.parametrize("described", ["fp8", {"quant_method": "gptq"}, compressed("pack-quantized", group_size="a")])
def test_a_damaged_config_is_called_that(described, tmp_path):
    with pytest.raises(StartupError, match=r"quantization config of .* is damaged"):
        read(tmp_path, quantization_config=described)

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.adapters.family import Family
from engine.placement.vllm.completions import DeclinedError
from engine.placement.vllm.staging import stage
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSpec, Version


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [-100, 100, -101, 101, torch.inf, torch.nan])
def test_weights_that_could_overflow_never_reach_vllm(tmp_path, dtype, value):
    (tmp_path / ADAPTER_CONFIG).write_text("{}")
    save_file({"a": torch.ones(2), "b": torch.tensor([0.5, value], dtype=dtype)}, tmp_path / ADAPTER_WEIGHTS)
    with nullcontext() if abs(value) == 100 else pytest.raises(DeclinedError, match="diverged"):
        stage(Version("v", AdapterSpec(1, 0), str(tmp_path)), Family("llama", False, False), tmp_path / "staged")


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_moe", "gpt_oss"])
def test_vllm_is_given_what_an_export_would_be(tmp_path, name):
    fixture = Path(__file__).parents[2] / "store" / "format_1" / name
    source = shutil.copytree(next(fixture.glob("data/versions/*/*")), tmp_path / "stored")
    family, staged = Family.of(str(fixture / "model")), tmp_path / "staged"
    assert stage(Version("v", AdapterSpec(1, 0), str(source)), family, staged) == (name == "gpt_oss")

    names = " ".join(load_file(staged / ADAPTER_WEIGHTS))
    assert ("model.language_model.layers." in names) == (name == "qwen3_5")
    assert ("experts.0.gate_proj" in names) == (name == "qwen3_moe")
    assert (staged / ADAPTER_WEIGHTS).samefile(source / ADAPTER_WEIGHTS) == (name in ("llama", "gpt_oss"))

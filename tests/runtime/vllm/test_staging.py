import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.adapters.serve.family import Family
from engine.cli import main
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSpec, Version
from engine.runtime.vllm.completions import DeclinedError
from engine.runtime.vllm.staging import stage, write_adapter
from tests.adapters.oracle import published, save_hosted_adapter
from tests.runtime.rig import VLLM, needs_vllm
from tests.tiny import save_nemotron_h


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


@pytest.fixture
def nemotron(tmp_path, capsys):
    """Stages an adapter on Nemotron's experts. Returns the folder, and the adapter's tensors as they were trained."""
    base, hosted, staged = save_nemotron_h(tmp_path / "base"), tmp_path / "hosted", tmp_path / "staged"
    save_hosted_adapter(base, hosted, split_qkv=False)
    place = ["--data-dir", str(tmp_path / "data"), "--base-model", str(base)]
    main(["import", str(hosted), *place])
    main(["export", capsys.readouterr().out.strip(), str(tmp_path / "exported"), "--vllm", *place])
    [stored] = (tmp_path / "data").rglob(ADAPTER_WEIGHTS)
    assert not stage(Version("v", AdapterSpec(4, 0), str(stored.parent)), Family.of(str(base)), staged)
    return staged, load_file(hosted / ADAPTER_WEIGHTS)


def test_nemotrons_experts_are_staged_and_exported_with_a_pair_each(tmp_path, nemotron):
    staged, _ = nemotron
    assert {name.split(".experts.")[1] for name in load_file(staged / ADAPTER_WEIGHTS) if ".experts." in name} == {
        f"{expert}.{part}_proj.lora_{side}.weight" for expert in range(4) for part in ("up", "down") for side in "AB"
    }
    for file in staged.iterdir():
        assert (tmp_path / "exported" / file.name).read_bytes() == file.read_bytes()


@needs_vllm
@pytest.mark.slow
def test_vllm_packs_the_whole_adapter_of_nemotrons_experts(tmp_path, nemotron):
    (staged, trained), holder = nemotron, "model.layers.1.mixer.experts"
    script, packed = Path(__file__).with_name("pack_experts.py"), tmp_path / "packed.safetensors"
    subprocess.run([Path(VLLM).with_name("python"), script, staged, holder, packed], check=True)
    for part, update in load_file(packed).items():
        a, b = (trained[f"base_model.model.{holder}.{part}.lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(update, b @ a * 32 / 4)


def test_the_adapter_that_checks_vllm_reaches_nemotrons_attention(tmp_path):
    model = published(save_nemotron_h(tmp_path / "base", hybrid_override_pattern="M-M-M-M-M-M-M-*"))
    write_adapter(tmp_path / "probe", value=1)
    modules = {f"base_model.model.{name}.lora_B.weight" for name, _ in model.named_modules()}
    assert modules & load_file(tmp_path / "probe" / ADAPTER_WEIGHTS).keys()

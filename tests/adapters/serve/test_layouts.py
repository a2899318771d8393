"""Other people's names and layouts, on each family as it is published, with no server."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form
from tests.adapters.oracle import (
    CLOSE,
    logprobs_of,
    peft_logprobs,
    published,
    save_adapter,
    save_hosted_adapter,
    save_peft_adapter,
)
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

WITH_EXPERTS = ["qwen3_moe", "qwen3_5_moe", "qwen4_moe", "gpt_oss", "nemotron_h"]


@pytest.fixture
def export(warmloop, tmp_path):
    """Imports a folder, and returns its export."""

    def run(base, adapter, *flags):
        place = "--data-dir", tmp_path / "data", "--base-model", base
        out = tmp_path / f"{adapter.name}-out{''.join(flags)}"
        warmloop("export", warmloop("import", adapter, *place), out, *place, *flags)
        return out

    return run


def rank_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["r"]


@pytest.mark.parametrize(
    ("family", "shared"),
    [*((family, True) for family in ["llama_tied", *WITH_EXPERTS]), ("gpt_oss", False)],
)
def test_a_download_from_hosted_tinker_keeps_its_logprobs_in_peft_and_merged(base_of, tmp_path, export, family, shared):
    base, hosted = base_of(family), tmp_path / "hosted"
    expected = save_hosted_adapter(base, hosted, shared=shared)
    assert (expected - logprobs_of(published(base))).abs().max() > 0.1

    torch.testing.assert_close(peft_logprobs(base, export(base, hosted)), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(export(base, hosted, "--merge"))), expected, **CLOSE)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_shared_outer_factors_become_a_peft_folder_that_imports_again(base_of, tmp_path, export, family):
    base, stored, out = base_of(family), tmp_path / "stored", tmp_path / "out"
    expected = save_hosted_adapter(base, stored, split_qkv=False, unembed=False)
    tensors = load_file(stored / "adapter_model.safetensors")
    tensors = {name.replace(".attn.", ".self_attn."): tensor for name, tensor in tensors.items()}
    modules = sorted({name.split(".")[-3] for name in tensors if ".experts." not in name})
    save_adapter(stored, tensors, r=4, lora_alpha=32, target_modules=modules)

    out.mkdir()
    for name, stream in peft_form(stored, Family.of(str(base))).items():
        stream.write(out / name)
        assert (out / name).stat().st_size == stream.size

    torch.testing.assert_close(peft_logprobs(base, out), expected, **CLOSE)
    torch.testing.assert_close(peft_logprobs(base, export(base, out)), expected, **CLOSE)


@pytest.mark.parametrize("load", [published, AutoModelForCausalLM.from_pretrained], ids=["published", "text only"])
def test_either_class_of_a_vision_model_writes_an_adapter_that_both_read(base_of, tmp_path, export, load):
    base, adapter = base_of("qwen3_5"), tmp_path / "adapter"
    expected = save_peft_adapter(base, adapter, load, target_modules="all-linear", alpha_pattern={"in_proj_z": 3})

    out = export(base, adapter)

    assert all("model.language_model.layers." in name for name in load_file(out / "adapter_model.safetensors"))
    torch.testing.assert_close(peft_logprobs(base, out), expected, **CLOSE)
    text_only = AutoModelForCausalLM.from_pretrained(base)
    text_only = PeftModel.from_pretrained(text_only, out, key_mapping={"model.language_model": "model"})
    torch.testing.assert_close(logprobs_of(text_only), expected, **CLOSE)


@pytest.mark.parametrize(
    ("model_type", "block", "parts"),
    [("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"])],
)
def test_a_pair_for_each_expert_as_transformers_4_named_them(tmp_path, export, model_type, block, parts):
    sizes = {"moe_intermediate_size": 96, "num_experts": 4} if model_type == "qwen3_moe" else {"num_local_experts": 4}
    base, adapter = save_tiny_model(tmp_path / "base", model_type, num_experts_per_tok=2, **sizes), tmp_path / "old"
    torch.manual_seed(3)
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if f".{block}.experts." in name:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(len(weight), 3)
    save_adapter(adapter, tensors, r=3, lora_alpha=7, target_modules=parts)
    expected = peft_logprobs(base, adapter)
    assert (expected - logprobs_of(published(base))).abs().max() > 0.1

    out = export(base, adapter)

    torch.testing.assert_close(peft_logprobs(base, out), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(export(base, adapter, "--merge"))), expected, **CLOSE)
    assert rank_of(out) == rank_of(export(base, out)) == 6  # gate and up are one layer, from the first import on


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "nemotron_h"])
def test_the_cookbook_merges_an_export_in_tinkers_names(base_of, tmp_path, export, cookbook, family):
    base, hosted = base_of(family), tmp_path / "hosted"
    expected = save_hosted_adapter(base, hosted, shared=family == "nemotron_h")

    out = export(base, hosted, "--tinker")
    base = out / "base" if family == "qwen3_5" else base  # Its embeddings are tied.
    cookbook.build_hf_model(base_model=str(base), adapter_path=str(out), output_path=str(tmp_path / "merged"))

    torch.testing.assert_close(logprobs_of(published(tmp_path / "merged")), expected, **CLOSE)


@pytest.mark.parametrize(
    ("family", "module", "shape", "cause"),
    [
        ("qwen3_moe", "model.layers.0.mlp.gate", (4, 64), "a router"),
        ("qwen3_5", "model.visual.blocks.0.attn.proj", (16, 16), "a vision tower"),
        ("qwen3_moe", "model.layers.0.mlp.experts.4.up_proj", (32, 64), "has 4 experts"),
        ("qwen3_moe", "model.layers.0.mlp.experts.w1", (32, 64), r"call for \[\[4, 2, 64\], \[4, 32, 2\]\]"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_its_cause(base_of, tmp_path, export, family, module, shape, cause):
    tensors = {f"{module}.lora_A.weight": torch.ones(2, shape[1]), f"{module}.lora_B.weight": torch.ones(shape[0], 2)}
    save_adapter(tmp_path / "adapter", tensors, r=2)
    with pytest.raises(SystemExit, match=cause):
        export(base_of(family), tmp_path / "adapter")


def test_experts_without_a_gate_need_a_shared_factor(base_of, tmp_path, export):
    save_hosted_adapter(base_of("nemotron_h"), tmp_path / "hosted", shared=False)
    with pytest.raises(SystemExit, match="runs on nemotron_h share one of them among the experts"):
        export(base_of("nemotron_h"), tmp_path / "hosted")


def test_a_rank_that_grows_by_fusing_is_explained(warmloop, base_of, tmp_path):
    save_hosted_adapter(base_of("qwen3_5"), tmp_path / "hosted")
    command = "import", tmp_path / "hosted", "--data-dir", tmp_path / "data", "--base-model", base_of("qwen3_5")
    with pytest.raises(SystemExit, match=r"rank 12 in .*in_proj_qkv, whose parts are trained as one layer"):
        warmloop(*command, "--max-lora-rank", 11)
    assert warmloop(*command, "--max-lora-rank", 12).startswith("tinker://")

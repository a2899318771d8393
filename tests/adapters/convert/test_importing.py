"""With no server running: what is imported and exported again computes what the original did."""

import dataclasses
import json
import os
import pickle
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from engine.adapters.serve.peft_config import PeftConfig, read_config
from engine.records.errors import UserError
from tests.adapters.oracle import logprobs_of, peft_logprobs, save_peft_adapter
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def round_trip(warmloop, adapter, tmp_path):
    def run(base):
        place = "--data-dir", tmp_path / "data", "--base-model", base
        exported = warmloop("export", warmloop("import", adapter, *place), tmp_path / "out", *place)
        return logprobs_of(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), exported))

    return run


@pytest.fixture
def refusal(warmloop, adapter, tmp_path, tiny_model):
    def run(*flags):
        with pytest.raises(SystemExit) as refused:
            warmloop("import", adapter, "--data-dir", tmp_path / "data", "--base-model", tiny_model, *flags)
        assert not (tmp_path / "data").exists()
        return str(refused.value)

    return run


def edit_tensors(adapter, edit):
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({name: tensor.clone() for name, tensor in edit(tensors).items()}, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 5},
        {"r": 7, "lora_alpha": 3, "use_rslora": True, "target_modules": "all-linear"},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 9}, "alpha_pattern": {"v_proj": 1, "proj": 99}},
        {"rank_pattern": {r"^model\.layers\.0\..*": 2}, "use_rslora": True},
        {"target_modules": ["down_proj"], "layers_to_transform": [1], "lora_dropout": 0.3},
        {"target_modules": ["lm_head", "o_proj"], "init_lora_weights": "gaussian"},
    ],
    ids=str,
)
def test_any_plain_lora_keeps_its_logprobs(tiny_model, adapter, round_trip, options):
    expected = save_peft_adapter(tiny_model, adapter, **options)
    assert (expected - logprobs_of(AutoModelForCausalLM.from_pretrained(tiny_model))).abs().max() > 1e-2
    torch.testing.assert_close(round_trip(tiny_model), expected)


@pytest.mark.parametrize("parameters", [["gate_up_proj", "down_proj"], ["gate_up_proj"], ["down_proj"]], ids=str)
def test_lora_on_experts_keeps_its_logprobs(tmp_path, adapter, round_trip, parameters):
    base = save_tiny_model(
        tmp_path / "moe", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24
    )
    targets = [f"mlp.experts.{name}" for name in parameters]
    expected = save_peft_adapter(base, adapter, target_parameters=targets, rank_pattern={"q_proj": 6}, lora_alpha=20)
    torch.testing.assert_close(round_trip(base), expected)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n\n" + text + "\n\n").replace("\n", "\r\n").encode(),
        lambda text: json.dumps({key.replace("_", "-"): value for key, value in json.loads(text).items()}).encode(),
        lambda text: json.dumps(json.loads(text) | {"lora_alpha": "5", "rank_pattern": None, "new": False}).encode(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF and empty lines", "dashes", "quoted number, null and an unset new key"],
)
def test_a_config_works_as_people_save_it(tiny_model, adapter, round_trip, resave):
    expected = save_peft_adapter(tiny_model, adapter, lora_alpha=5)
    config = adapter / "adapter_config.json"
    config.write_bytes(resave(config.read_text()))
    torch.testing.assert_close(round_trip(tiny_model), expected)


@pytest.mark.parametrize("packing", ["tar", "gztar", "zip", "bin"])
def test_an_archive_or_an_older_pefts_weights_file_imports(warmloop, tiny_model, adapter, tmp_path, packing):
    expected = save_peft_adapter(tiny_model, adapter)
    save_peft_adapter(tiny_model, adapter / "checkpoint-1", lora_alpha=99)
    if packing == "bin":
        source, weights = adapter, adapter / "adapter_model.safetensors"
        torch.save(load_file(weights), weights.with_suffix(".bin"))
        weights.unlink()
    else:
        source = shutil.make_archive(tmp_path / "packed", packing, tmp_path, adapter.name)
    place = "--data-dir", tmp_path / "data", "--base-model", tiny_model
    exported = warmloop("export", warmloop("import", source, *place), tmp_path / "out", *place)
    torch.testing.assert_close(peft_logprobs(tiny_model, exported), expected)


def test_a_wrong_archive_names_its_fault(warmloop, tiny_model, adapter, tmp_path):
    for name in "ab":
        save_peft_adapter(tiny_model, adapter / name)
    archive = tmp_path / "packed.tar.gz"
    shutil.make_archive(tmp_path / "packed", "gztar", adapter)
    with pytest.raises(SystemExit, match="several adapters, such as a and b"):
        warmloop("import", archive, "--data-dir", tmp_path / "data")
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(SystemExit, match="cannot be read as a tar or zip archive"):
        warmloop("import", archive, "--data-dir", tmp_path / "data")


def test_labels_that_tools_add_to_a_config_are_harmless(tiny_model, adapter, round_trip):
    expected = save_peft_adapter(tiny_model, adapter, lora_alpha=5)
    labels = {"unsloth_training_method": "lora", "unsloth_fixed": True, "use_gradient_checkpointing": "unsloth"}
    labels |= {"lora_dtype": "bfloat16", "lorap_lr_ratio": 16, "lorap_emb_lr": 1e-6, "merge_weights": True}
    labels |= {"_comment": "second try", "transformers_version": "4.57.1", "training_config": {"epochs": 3}}
    labels |= {"corda_config": {"corda_method": "ipm"}}  # It stays when PEFT converts CorDA to plain LoRA.
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | labels))
    torch.testing.assert_close(round_trip(tiny_model), expected)


def test_every_option_of_peft_is_either_refused_or_known_to_be_plain(tmp_path):
    """An option that a new release of PEFT adds must not pass for a label."""
    plain = {"task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "bias"}
    plain |= {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
    plain |= {"lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"}
    plain |= {f"{start}_config" for start in ("eva", "loftq", "corda", "astra", "lora_ga")}
    for name in {field.name for field in dataclasses.fields(LoraConfig)} - plain - PeftConfig.model_fields.keys():
        (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8, name: True}))
        with pytest.raises(UserError, match=f"sets {name}"):
            read_config(tmp_path)


@pytest.mark.parametrize("options", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}], ids=str)
def test_a_classifiers_adapter_is_refused_without_the_advice_to_merge_it(tiny_model, adapter, refusal, options):
    classifier = AutoModelForSequenceClassification.from_pretrained(tiny_model)
    get_peft_model(classifier, LoraConfig(target_modules=["q_proj"], **options)).save_pretrained(adapter)
    message = refusal()
    assert "adapter_config.json, so the adapter is for a classifier" in message and "merge" not in message


def test_a_small_update_to_the_embeddings_is_not_taken_for_rounding(tiny_model, adapter, refusal, round_trip):
    expected = save_peft_adapter(tiny_model, adapter)
    name, original = "model.embed_tokens.weight", load_file(tiny_model / "model.safetensors")
    edit_tensors(adapter, lambda all_: all_ | {f"base_model.model.{name}": original[name] * 1.001})
    assert "differs from the base model's" in refusal()
    edit_tensors(adapter, lambda all_: all_ | {f"base_model.model.{name}": original[name].bfloat16().float()})
    torch.testing.assert_close(round_trip(tiny_model), expected)


def test_added_ranks_and_modules_can_still_learn(tiny_model, adapter, round_trip, tmp_path):
    save_peft_adapter(tiny_model, adapter, rank_pattern={"q_proj": 2})
    round_trip(tiny_model)
    tensors = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert any("k_proj" in name for name in tensors)
    assert all(tensor.any(dim=1).all() for name, tensor in tensors.items() if "lora_A" in name)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({"r": 129}, "rank 129: raise --max-lora-rank"),
    ],
    ids=str,
)
def test_what_plain_lora_cannot_represent_is_refused_by_name(tiny_model, adapter, refusal, options, named):
    save_peft_adapter(tiny_model, adapter, **options)
    assert named in refusal()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"peft_type": "IA3"}', "peft_type is 'IA3'"),
        ('{"r": 4, "lora_alpha": null}', "lora_alpha in"),
        ('{"r": 0}', "r in"),
        ('{"r": 5}', "call for [[5, 64]"),
        ('{"r": 4, "lora_alpha": NaN}', "lora_alpha in"),
        ('{"r": 4, "lora_alpha": 1e300}', "too large"),
        ('{"r": 4, "lora_alfa": 16}', "sets lora_alfa"),
        ('{"r": 4, "alpha": 16}', "sets alpha"),
        ('{"r": 4, "lora_alpha": 8, "use_rs_lora": true}', "sets use_rs_lora"),
        ('{"r": 4, "lora_alpha": 8, "later_variant_config": {"blocks": 2}}', "sets later_variant_config"),
        ('{"r": 4, "rank_pattern": {"(": 2}}', "rank_pattern in"),
        ('{"r": 4,}', "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_a_wrong_config_names_its_fault(tiny_model, adapter, refusal, text, named):
    save_peft_adapter(tiny_model, adapter)
    (adapter / "adapter_config.json").write_text(text)
    assert named in refusal()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda all_: all_ | {f"{Q_PROJ}.lora_A.weight": torch.full((4, 64), torch.nan)}, "finite"),
        (lambda all_: {name: each for name, each in all_.items() if "lora_B" not in name}, "only one of"),
        (lambda all_: all_ | {f"{Q_PROJ}.lora_A.other.weight": torch.ones(4, 64)}, "several adapters"),
        (lambda all_: {name.replace("layers.1", "layers.2"): each for name, each in all_.items()}, "layers.2"),
        (lambda all_: all_ | {"base_model.model.lm_head.base_layer.weight": torch.ones(272, 64)}, "differs from"),
        (lambda all_: {}, "no LoRA matrices"),
    ],
)
def test_wrong_tensors_are_named(tiny_model, adapter, refusal, edit, named):
    save_peft_adapter(tiny_model, adapter)
    edit_tensors(adapter, edit)
    assert named in refusal()


def test_a_file_that_is_too_large_to_be_an_adapter_is_not_read(tiny_model, adapter, refusal):
    save_peft_adapter(tiny_model, adapter)
    os.truncate(adapter / "adapter_model.safetensors", 1 << 30)
    assert "larger than any adapter" in refusal()


def test_a_pickle_is_not_run(tiny_model, adapter, refusal, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").mkdir, ()

    save_peft_adapter(tiny_model, adapter)
    (adapter / "adapter_model.safetensors").unlink()
    (adapter / "adapter_model.bin").write_bytes(pickle.dumps(Trap()))
    assert "a pickle of more than tensors" in refusal()
    assert not (tmp_path / "sprung").exists()


def test_a_missing_folder_and_a_cut_off_file_are_named(tiny_model, adapter, refusal):
    assert "adapter_config.json cannot be read" in refusal()
    save_peft_adapter(tiny_model, adapter)
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "adapter_model.safetensors cannot be read" in refusal()

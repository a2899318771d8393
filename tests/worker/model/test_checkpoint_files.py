"""A checkpoint's files mean what they mean to transformers, or they are refused by name."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification

from engine.records.errors import StartupError
from engine.worker.device import Device
from engine.worker.memory.activations import Activations
from engine.worker.model.loading import check_weights, load_model
from engine.worker.model.sizes import weight_bytes
from engine.worker.model.stepwise import Recompute
from tests import tiny
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, launch_for, sample, train
from tests.worker.oracle import in_float32

pytestmark = pytest.mark.slow

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "pad_token_id": 0,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "final_logit_softcapping": 30.0,
}
_GEMMA_4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_4_EXPERTS |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The published class's model type, its text model and its tower.
WRAPPED = {
    "gemma4": ("gemma4", _GEMMA_4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}, _GEMMA_4_TOWER),
    "gemma4_experts": ("gemma4", _GEMMA_4 | _GEMMA_4_EXPERTS, _GEMMA_4_TOWER),
    "mistral_small": ("mistral3", {"model_type": "mistral"}, _TOWER | {"head_dim": 16}),
    "ministral3": ("mistral3", {"model_type": "ministral3"}, _TOWER | {"head_dim": 16}),
}


def save_wrapped(folder, name):
    model_type, text, tower = WRAPPED[name]
    config = AutoConfig.for_model(model_type, text_config=tiny.SHAPE | text, vision_config=dict(tower))
    return tiny._save(folder, AutoModelForImageTextToText, config)


def load(folder, **given):
    settings = launch_for(folder, folder, **given).settings
    return load_model(settings, Device(settings), lambda index, layer: None)


def edit_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def assert_refused(folder, complaint):
    """By the worker, and by the check that `doctor` runs."""
    with pytest.raises(StartupError, match=complaint):
        load(folder)
    with pytest.raises(StartupError, match=complaint):
        check_weights(launch_for(folder, folder).settings, torch.float32)


def assert_matches_the_oracle(rig, tenant):
    batch, request = train(tenant[0], [21, 3, 19]), sample(rig.publish(*tenant), 30, num_samples=2)
    oracle = rig.oracle(*tenant)
    scored, sampled = rig.run(batch, request)
    np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=2e-4)
    for completion in sampled.completions:
        expected = completion_logprobs(oracle, request.prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=2e-4)
    return oracle


@pytest.mark.parametrize("name", WRAPPED)
def test_a_text_model_beside_a_tower_trains_and_samples_as_with_peft(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Activations, "choices", [Recompute(3 if name.startswith("gemma") else 1)])
    rig = Rig(save_wrapped(tmp_path / "model", name), tmp_path)
    tenant = rig.tenant()
    oracle = assert_matches_the_oracle(rig, tenant)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3


@pytest.mark.parametrize("rank", [4, 0])
def test_a_stored_output_layer_is_served_and_counted_though_the_config_says_tied(tmp_path, rank):
    folder = tiny.save_tiny_model(tmp_path / "model", tie_word_embeddings=False)
    edit_config(folder, tie_word_embeddings=True)
    rig = Rig(folder, tmp_path)
    assert rig.worker.plan.base_bytes == sum(each.nbytes for each in load_file(folder / "model.safetensors").values())

    untrained = rig.tenant(rank, steps=0)
    batch = train(untrained[0], [12], forward_only=True)
    np.testing.assert_allclose(rig.do(batch).logprobs, backpropagate(in_float32(folder), batch), atol=1e-4)
    assert_matches_the_oracle(rig, rig.tenant(rank))


def test_a_stored_copy_of_tied_embeddings_is_counted_once(tmp_path):
    folder = tiny.save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    settings = launch_for(folder, tmp_path).settings
    before = weight_bytes(settings, Device(settings))
    tiny._rewrite(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    assert weight_bytes(settings, Device(settings)) == before == 4 * load(folder).num_parameters()


def quantize_stacked_experts(folder, plain):
    """As Qwen3-VL-MoE is published in FP8: each stack has one tensor of scales, laid out as the stack is."""

    def encode(name, stack):
        stored, rounded = zip(*(tiny._to_fp8(name, matrix, 8) for matrix in stack), strict=True)
        return {key: torch.stack([each[key] for each in stored]) for key in stored[0]}, torch.stack(rounded)

    described = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    return tiny._quantize(folder, r"experts\.(gate_up|down)_proj$", encode, described, plain)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("save", [tiny.save_qwen3_vl_moe, tiny.save_qwen3_5_moe])
def test_stacked_fp8_experts_are_read_with_their_scales(tmp_path, save, dtype):
    folder = quantize_stacked_experts(save(tmp_path / "model"), tmp_path / "plain")
    found, expected = (load(each, dtype=dtype).state_dict() for each in (folder, tmp_path / "plain"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    check_weights(launch_for(folder, folder).settings, torch.float32)


def test_a_classifier_is_refused_even_if_its_config_does_not_say_so(tmp_path):
    config = AutoConfig.for_model("llama", **tiny.SHAPE, tie_word_embeddings=True)
    folder = tiny._save(tmp_path, AutoModelForSequenceClassification, config)
    edit_config(folder, architectures=None)
    assert_refused(folder, "would ignore, such as score.weight")


@pytest.mark.parametrize(
    "name",
    ["v_head.summary.weight", "model.layers.0.self_attn.q_proj.bias", "model.layers.2.input_layernorm.weight"],
)
def test_a_weight_that_would_be_ignored_is_named(tmp_path, name):
    tiny._rewrite(tiny.save_tiny_model(tmp_path), lambda tensors: tensors.update({name: torch.ones(128)}))
    assert_refused(tmp_path, f"would ignore, such as {name}")


def test_heads_for_speculation_and_unused_towers_are_no_obstacle(tmp_path):
    names = ["mtp.fc.weight", "model.mtp_layers.0.weight", "model.layers.2.eh_proj.weight", "vision_tower.ln.weight"]
    names.append("model.layers.0.self_attn.rotary_emb.inv_freq")
    tiny._rewrite(tiny.save_tiny_model(tmp_path), lambda tensors: tensors.update(dict.fromkeys(names, torch.ones(1))))
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert load(tmp_path).config.num_hidden_layers == 2


def test_a_checkpoint_without_its_tower_serves_text(tmp_path):
    folder = tiny.save_qwen3_vl(tmp_path / "model")
    tiny._rewrite(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".visual." in name])
    assert Rig(folder, tmp_path).worker.model.tower is None


def test_a_weight_of_another_shape_is_named(tmp_path):
    edit_config(tiny.save_tiny_model(tmp_path), vocab_size=300)
    assert_refused(tmp_path, r"lm_head.weight with the shape \[272, 64\], but its config.json describes \[300, 64\]")


@pytest.mark.parametrize("parts", [["up_proj"], ["gate_proj", "up_proj", "down_proj"]])
def test_a_missing_expert_is_refused(tmp_path, parts):
    names = [f"model.layers.0.mlp.experts.1.{part}.weight" for part in parts]
    tiny._rewrite(tiny.save_qwen3_moe(tmp_path), lambda tensors: list(map(tensors.pop, names)))
    assert_refused(tmp_path, str(tmp_path))


def test_an_fp8_weight_without_its_scales_is_refused(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    tiny._rewrite(tiny.save_qwen3_fp8(tmp_path), lambda tensors: tensors.pop(name))
    assert_refused(tmp_path, "model.safetensors holds .*1.mlp.up_proj.weight in F8_E4M3, without scales")


def test_a_partial_fp8_block_has_the_size_that_the_config_gives(tmp_path):
    """With blocks of 40, 96 rows have three scales, which transformers would spread over 32 rows each."""
    described = json.loads((tiny.save_qwen3_fp8(tmp_path) / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=described | {"weight_block_size": [40, 40]})
    name, stored = "model.layers.0.mlp.up_proj.weight", load_file(tmp_path / "model.safetensors")
    scales = stored[f"{name}_scale_inv"][torch.arange(96) // 40][:, torch.arange(64) // 40]
    assert torch.equal(load(tmp_path).get_parameter(name), stored[name].float() * scales)


def test_a_damaged_or_missing_file_is_named(tmp_path):
    file = tiny.save_tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(tmp_path, "model.safetensors is missing or damaged")
    file.unlink()
    assert_refused(tmp_path, "holds no weights")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "second.safetensors"}}))
    assert_refused(tmp_path, "second.safetensors is missing or damaged")
    index.write_text("{")
    assert_refused(tmp_path, "index.json in .* is damaged")


@pytest.mark.parametrize(
    ("described", "complaint"),
    [
        ({"model_type": "bart"}, "bart is not supported: it is not a causal language model"),
        ({"model_type": "clip"}, "clip is not supported: it is not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "fails as transformers reads its config"),
    ],
)
def test_what_is_no_language_model_to_transformers_is_refused(tmp_path, described, complaint):
    (tmp_path / "config.json").write_text(json.dumps(described))
    with pytest.raises(StartupError, match=complaint):
        Rig(tmp_path, tmp_path)

"""A merged model keeps what was learned, whatever form the base model's files have."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from engine.adapters.convert.merging import write_model
from engine.adapters.convert.rounding import round_stochastically
from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form
from engine.records.weights import AdapterSpec
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_peft_adapter
from tests.tiny import save_nemotron_h, save_qwen3_5, save_qwen3_fp8, save_qwen3_vl_moe, save_tiny_model
from tests.worker.harness import Rig
from tests.worker.model.test_checkpoint_files import WRAPPED, edit_config, quantize_stacked_experts, save_wrapped

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

HEAD = "lm_head.weight"


@pytest.fixture
def merge(warmloop, tmp_path):
    """`merge(base, name)` imports the folder `adapter`, and returns the folder of its merged model."""

    def run(base, name="merged", *flags):
        place = "--data-dir", tmp_path / "data", "--base-model", base
        path = warmloop("import", tmp_path / "adapter", *place)
        return Path(warmloop("export", path, tmp_path / name, "--merge", *place, *flags))

    return run


def edit_weights(base, edit):
    weights = edit(load_file(base / "model.safetensors"))
    save_file({name: each.clone() for name, each in weights.items()}, base / "model.safetensors", {"format": "pt"})


def train_ten_steps(model):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-5)
    for _ in range(10):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return model


def loss_of(model):
    tokens = torch.arange(3, 200, 7)[None]
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("kind", ["adapter", "full fine-tune"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_merge_keeps_what_ten_small_steps_gained_and_always_has_the_same_bytes(merge, tmp_path, kind, dtype):
    base = save_tiny_model(tmp_path / "base", hidden_size=256, intermediate_size=512)
    published(base).to(dtype).save_pretrained(base)
    torch.manual_seed(0)
    if kind == "adapter":
        config = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
        trained = train_ten_steps(get_peft_model(published(base), config))
        trained.save_pretrained(tmp_path / "adapter")
        first, second = merge(base, "first"), merge(base, "second")
    else:
        trained, first, second = train_ten_steps(published(base)), tmp_path / "first", tmp_path / "second"
        trained.save_pretrained(tmp_path / "whole")
        for folder in first, second:
            folder.mkdir()
            write_model(tmp_path / "whole", AdapterSpec(0, 0), str(base), None, "auto", folder)

    before, after, merged = (loss_of(each).item() for each in (published(base), trained, published(first)))
    assert before > after and (before - merged) / (before - after) == pytest.approx(1, abs=0.05)
    assert {each.dtype for each in load_file(first / "model.safetensors").values()} == {dtype}
    assert all(file.read_bytes() == (second / file.name).read_bytes() for file in first.iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_is_right_on_average_and_leaves_exact_values_alone(dtype):
    eps, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    # On both sides of a power of two, where the gap doubles, and beside zero.
    values = torch.tensor([1 + eps / 10, 1 - eps / 10, -1 - 0.7 * eps, -1 + eps / 10, -tiny * eps / 4])
    gaps = torch.tensor([eps, eps / 2, eps, eps / 2, tiny * eps], dtype=torch.float64)
    errors = (round_stochastically(values.expand(100_000, -1), dtype, "seed").double() - values) / gaps
    assert errors.abs().max() < 1 and errors.mean(0).abs().max() < 0.01

    exact = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    torch.testing.assert_close(
        round_stochastically(exact.float(), dtype, "seed"), exact, atol=0, rtol=0, equal_nan=True
    )


def test_a_narrower_dtype_gives_untrained_weights_the_values_that_transformers_would(merge, tmp_path):
    base = save_nemotron_h(tmp_path / "base")
    save_peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    folders = base, merge(base, "merged", "--dtype", "bfloat16")
    load = type(published(base)).from_pretrained
    expected, found = (load(each, dtype=torch.bfloat16).state_dict() for each in folders)
    assert [name.split(".")[-2] for name in expected if not torch.equal(expected[name], found[name])] == ["q_proj"]


@pytest.mark.parametrize("adapted", [["up_proj"], ["up_proj", "lm_head"]], ids=str)
@pytest.mark.parametrize("head", ["of its own", "a copy", "alone", "alone, beside a vision tower"])
def test_a_tied_config_means_what_it_does_to_transformers_whatever_the_files_hold(merge, tmp_path, head, adapted):
    base = (save_qwen3_5 if "vision" in head else save_tiny_model)(tmp_path / "base", tie_word_embeddings=True)

    def add_head(weights):
        [name] = (name for name in weights if name.endswith("embed_tokens.weight"))
        embeddings = weights.pop(name) if "alone" in head else weights[name]
        return weights | {HEAD: embeddings.flip(0) if head == "of its own" else embeddings}

    edit_weights(base, add_head)
    expected = save_peft_adapter(base, tmp_path / "adapter", target_modules=adapted)

    merged = merge(base)

    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)
    is_tied = json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (head != "of its own" and "lm_head" not in adapted)


def test_a_model_with_other_names_and_no_prefix_in_its_files_is_merged(merge, tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt_neox", tie_word_embeddings=True, head_dim=16)
    edit_weights(base, lambda weights: {name.removeprefix("gpt_neox."): each for name, each in weights.items()})
    expected = save_peft_adapter(base, tmp_path / "adapter", target_modules=["dense", "lm_head"])
    torch.testing.assert_close(logprobs_of(published(merge(base))), expected, **CLOSE)


def test_the_weights_that_a_config_names_are_the_ones_that_are_merged(merge, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    other = save_tiny_model(tmp_path / "other", initializer_range=0.2)
    shutil.copy(other / "model.safetensors", base / "b.safetensors")
    edit_config(base, transformers_weights="b.safetensors")
    expected = save_peft_adapter(base, tmp_path / "adapter")
    torch.testing.assert_close(logprobs_of(published(merge(base))), expected, **CLOSE)


@pytest.mark.parametrize("form", ["scale", "qscale_weight", "stacked"])
def test_fp8_scales_are_merged_in_under_any_name_that_is_served(merge, tmp_path, form):
    base, plain = tmp_path / "base", tmp_path / "plain"
    if form == "stacked":
        quantize_stacked_experts(save_qwen3_vl_moe(base), plain)
    else:
        save_qwen3_fp8(base, plain=plain)
        inputs = {"model.layers.0.mlp.up_proj.activation_scale": torch.ones(())}
        edit_weights(base, lambda all_: {key.replace("weight_scale_inv", form): all_[key] for key in all_} | inputs)
    expected = save_peft_adapter(plain, tmp_path / "adapter")

    merged = merge(base, "merged", "--dtype", "float32")

    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)
    assert load_file(merged / "model.safetensors").keys() == load_file(plain / "model.safetensors").keys()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("name", WRAPPED)
def test_a_run_on_a_text_model_beside_a_tower_comes_out_as_it_was_trained(merge, tmp_path, name, rank):
    base = save_wrapped(tmp_path / "base", name)
    rig = Rig(base, tmp_path)
    tenant, spec = rig.tenant(rank)
    stored, expected = Path(rig.save(tenant, "weights").folder), logprobs_of(rig.oracle(tenant, spec))
    assert (expected - logprobs_of(published(base))).abs().max() > 1e-2

    (tmp_path / "whole").mkdir()
    write_model(stored, spec, str(base), None, "auto", tmp_path / "whole")
    torch.testing.assert_close(logprobs_of(published(tmp_path / "whole")), expected, **CLOSE)
    if rank:
        (tmp_path / "adapter").mkdir()
        for file, stream in peft_form(stored, Family.of(str(base))).items():
            stream.write(tmp_path / "adapter" / file)
        torch.testing.assert_close(peft_logprobs(base, tmp_path / "adapter"), expected, **CLOSE)
        torch.testing.assert_close(logprobs_of(published(merge(base))), expected, **CLOSE)


def test_a_cached_hub_model_is_merged_offline_without_its_readme(merge, tiny_model, tmp_path, monkeypatch):
    cache, commit = tmp_path / "hub" / "models--lab--model", "1" * 40
    snapshot = shutil.copytree(tiny_model, cache / "snapshots" / commit)
    listed = [file.name for file in snapshot.iterdir()] + ["README.md", "LICENSE", "runs/events", "model.onnx"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in listed}}
    for name, text in {"refs/main": commit, f"trees/{commit}.json": json.dumps(tree)}.items():
        (cache / name).parent.mkdir()
        (cache / name).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    expected = save_peft_adapter(tiny_model, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])

    merged = merge("lab/model")

    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)
    assert sorted(os.listdir(merged)) == sorted(os.listdir(snapshot))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 100)], ids=["missing", "cut off"])
def test_a_shard_that_cannot_be_read_is_named(merge, tiny_model, tmp_path, damage):
    published(tiny_model).save_pretrained(tmp_path / "base", max_shard_size="100KB")
    save_peft_adapter(tiny_model, tmp_path / "adapter")
    damage(shard := max((tmp_path / "base").glob("*.safetensors")))
    with pytest.raises(SystemExit, match=shard.name):
        merge(tmp_path / "base")


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077], ids=oct)
def test_all_that_an_export_writes_follows_the_umask(merge, tiny_model, tmp_path, request, umask):
    save_peft_adapter(tiny_model, tmp_path / "adapter")
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    merged = merge(tiny_model)
    assert stat.S_IMODE(merged.stat().st_mode) == 0o777 & ~umask
    assert {stat.S_IMODE(file.stat().st_mode) for file in merged.iterdir()} == {0o666 & ~umask}


def test_a_folder_that_was_made_for_an_export_stays_closed_to_others(merge, tiny_model, tmp_path):
    save_peft_adapter(tiny_model, tmp_path / "adapter")
    (tmp_path / "merged").mkdir(0o700)
    assert stat.S_IMODE(merge(tiny_model).stat().st_mode) == 0o700

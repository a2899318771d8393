import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.store import Store
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_hosted_adapter, save_peft_adapter
from tests.tiny import PUBLISHED, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture
def data(tmp_path):
    return "--data-dir", tmp_path / "data"


@pytest.fixture
def path(warmloop, tiny_model, tmp_path, data):
    save_peft_adapter(tiny_model, tmp_path / "adapter")
    return warmloop("import", tmp_path / "adapter", "--base-model", tiny_model, *data)


@pytest.mark.parametrize("tied", [False, True])
def test_a_merged_model_computes_what_the_adapter_did_on_the_output_layer_too(warmloop, tmp_path, data, tied):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied)
    expected = save_peft_adapter(base, tmp_path / "adapter", target_modules=["lm_head", "up_proj"])
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)

    merged = warmloop("export", path, tmp_path / "new" / "merged", "--merge", *data)

    torch.testing.assert_close(logprobs_of(AutoModelForCausalLM.from_pretrained(merged)), expected)
    assert AutoTokenizer.from_pretrained(merged).encode("hi") == AutoTokenizer.from_pretrained(base).encode("hi")


def test_a_merge_changes_the_weights_and_no_other_file(warmloop, tmp_path, data):
    base = save_tiny_model(tmp_path / "base")
    published(base).save_pretrained(base, max_shard_size="100KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 500_000}))  # as transformers 4 wrote it
    (base / "preprocessor_config.json").write_text("{}")
    expected = save_peft_adapter(base, tmp_path / "adapter")
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)

    merged = tmp_path / "merged"
    warmloop("export", path, merged, "--merge", *data)

    torch.testing.assert_close(logprobs_of(published(merged)), expected)
    assert {file.name for file in merged.iterdir()} == {file.name for file in base.iterdir()}
    for file in base.iterdir():
        if file.suffix == ".safetensors":
            assert load_file(merged / file.name).keys() == load_file(file).keys()
        elif "index" not in file.name:
            assert (merged / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_fp8"])
def test_a_quantized_base_is_merged_unquantized(warmloop, tmp_path, data, family):
    base = PUBLISHED[family](tmp_path / "base", plain=tmp_path / "plain")
    expected = save_hosted_adapter(tmp_path / "plain", tmp_path / "adapter")
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)

    merged = warmloop("export", path, tmp_path / "merged", "--merge", "--dtype", "float32", *data)

    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "gpt_oss"])
def test_checkpoints_of_the_first_release_export_for_the_published_class(warmloop, tmp_path, data, family):
    fixture = Path(__file__).parents[2] / "store" / "format_1" / family
    base, place = fixture / "model", (*data, "--base-model", fixture / "model", "--served-model-name", "format-1")
    with Store.open(shutil.copytree(fixture / "data", tmp_path / "data")) as store:
        saved = {
            each.name: (each.path, store.folders.get(each.folder).folder) for each in store.checkpoints.page().items
        }
    (adapter, stored_adapter), (whole, stored_whole) = saved["state"], saved["full"]

    expected = peft_logprobs(base, stored_adapter, AutoModelForCausalLM.from_pretrained)
    assert (expected - logprobs_of(published(base))).abs().max() > 1e-3
    torch.testing.assert_close(peft_logprobs(base, warmloop("export", adapter, tmp_path / "a", *place)), expected)
    merged = warmloop("export", adapter, tmp_path / "merged", "--merge", *place)
    torch.testing.assert_close(logprobs_of(published(merged)), expected)
    expected = logprobs_of(AutoModelForCausalLM.from_pretrained(stored_whole))
    torch.testing.assert_close(logprobs_of(published(warmloop("export", whole, tmp_path / "whole", *place))), expected)


def test_an_adapter_comes_out_when_its_base_model_is_gone(warmloop, tmp_path, data):
    base = save_tiny_model(tmp_path / "base")
    expected = save_peft_adapter(base, tmp_path / "adapter")
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)
    moved = base.rename(tmp_path / "moved")
    torch.testing.assert_close(peft_logprobs(moved, warmloop("export", path, tmp_path / "out", *data)), expected)


def test_an_adapter_is_not_merged_into_another_model(warmloop, tmp_path, data, path):
    other = save_tiny_model(tmp_path / "other", initializer_range=0.2)
    with pytest.raises(SystemExit, match=r"was trained on .*tiny, not .*other"):
        warmloop("export", path, tmp_path / "out", "--merge", "--base-model", other, *data)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["adapter", "data", "other"]


def test_a_merge_knows_the_base_model_by_its_weights(warmloop, tmp_path, data):
    base = save_tiny_model(tmp_path / "base")
    expected = save_peft_adapter(base, tmp_path / "adapter")
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)
    moved = base.rename(tmp_path / "moved")
    save_tiny_model(base, initializer_range=0.2)

    with pytest.raises(SystemExit, match="trained on other weights"):
        warmloop("export", path, tmp_path / "out", "--merge", *data)
    merged = warmloop("export", path, tmp_path / "out", "--merge", "--base-model", moved, *data)
    torch.testing.assert_close(logprobs_of(published(merged)), expected)


def test_files_that_are_there_are_not_overwritten(warmloop, tmp_path, data, path):
    before = (tmp_path / "adapter" / "adapter_config.json").read_bytes()
    with pytest.raises(SystemExit, match="already exists"):
        warmloop("export", path, tmp_path / "adapter", *data)
    assert (tmp_path / "adapter" / "adapter_config.json").read_bytes() == before


def test_a_damaged_checkpoint_is_not_exported(warmloop, tmp_path, data, path):
    [weights] = (tmp_path / "data").rglob("adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(SystemExit, match="damaged"):
        warmloop("export", path, tmp_path / "out", *data)


def test_a_wrong_path_or_data_folder_is_named(warmloop, tmp_path, data, path):
    with pytest.raises(SystemExit, match="there is no checkpoint"):
        warmloop("export", path + "2", tmp_path / "out", *data)
    with pytest.raises(SystemExit, match="no server has used"):
        warmloop("export", path, tmp_path / "out", "--data-dir", tmp_path / "dta")
    assert not (tmp_path / "dta").exists()

"""Ministral 3 and Mistral Small 3.1, from folders that are laid out as Mistral publishes them."""

import base64
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.base_model.tokenizer import read_tokenizer
from engine.cli import main
from tests import tiny
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_peft_adapter
from tests.worker.harness import Rig, gradient_error
from tests.worker.model.test_checkpoint_files import assert_matches_the_oracle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16}
FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}


def to_fp8(name, weight):
    """A matrix has one scale, and another for its inputs, both in bfloat16."""
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale.float()).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale_inv": scale, name.replace(".weight", ".activation_scale"): scale.clone()}
    return stored, codes.float() * scale.float()


def save_ministral_3(folder, plain, is_tied):
    """`plain` gets the same weights unquantized. Mistral's own runtime has a copy of them, under other names."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = tiny.SHAPE | tiny.MINISTRAL_3 | {"model_type": "ministral3", "tie_word_embeddings": is_tied}
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=dict(TOWER), tie_word_embeddings=is_tied)
    tiny._save(folder, AutoModelForImageTextToText, config)
    tiny._quantize(folder, r"^language_model\.model\.layers\..*_proj\.weight$", to_fp8, FP8, plain)
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"tok_embeddings.weight": torch.ones(2, 2)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    return folder


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied, as at 3B", "untied"])
def test_ministral_3_stays_in_fp8_and_matches_peft(is_tied, tmp_path):
    rig = Rig(save_ministral_3(tmp_path / "model", tmp_path / "plain", is_tied), tmp_path)
    rig.base = tmp_path / "plain"
    tenant = rig.tenant()
    oracle = assert_matches_the_oracle(rig, tenant)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3
    assert rig.worker.model.native and len(rig.worker.model.emptied) == 2 * 7


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied, as at 3B", "untied"])
def test_an_adapter_is_imported_exported_and_merged(is_tied, tmp_path, capsys):
    plain = tmp_path / "plain"
    base = save_ministral_3(tmp_path / "model", plain, is_tied)
    expected = save_peft_adapter(plain, tmp_path / "adapter", target_modules=r".*language_model.*_proj")
    place = ["--data-dir", str(tmp_path / "data"), "--base-model", str(base)]
    main(["import", str(tmp_path / "adapter"), *place])
    export = ["export", capsys.readouterr().out.strip(), "--no-compare", *place]
    main([*export, str(tmp_path / "peft")])
    main([*export, str(tmp_path / "merged"), "--merge", "--dtype", "float32"])

    torch.testing.assert_close(peft_logprobs(plain, tmp_path / "peft"), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(tmp_path / "merged")), expected, **CLOSE)
    assert not {"consolidated.safetensors", "params.json"} & {file.name for file in (tmp_path / "merged").iterdir()}


def test_a_folder_with_only_a_tekken_file_has_a_tokenizer(tmp_path):
    """Mistral Small 3.2 is published without a tokenizer.json."""
    save_ministral_3(tmp_path / "whole", None, is_tied=False)
    shutil.copy(tmp_path / "whole" / "config.json", tmp_path)
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "default_vocab_size": 261, "default_num_special_tokens": 4, "version": "v13"},
        "special_tokens": [{"rank": at, "token_str": each, "is_control": True} for at, each in enumerate(special)],
        "vocab": [{"rank": at, "token_bytes": base64.b64encode(each).decode()} for at, each in enumerate(pieces)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = read_tokenizer(str(tmp_path), None).backend_tokenizer
    assert tokenizer.encode("[INST]hi!", add_special_tokens=False).ids == [3, 260, 4 + ord("!")]

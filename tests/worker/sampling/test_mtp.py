"""The checkpoint's own MTP head: what it drafts, how it is read, and that no result depends on it."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from engine.bench.simulated_drafts import PUBLISHED_ACCEPTANCE, temperature_for
from engine.bench.train_head import run_head
from engine.records.launch import WorkerSettings
from engine.records.wire import Inspect
from engine.worker.batch.packed import Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.triton import query_tiles
from engine.worker.model.loading import load_skeleton
from engine.worker.model.mtp_weights import head_skeleton, read_head
from engine.worker.model.sizes import weight_bytes
from tests import tiny
from tests.worker.drafters import drafting
from tests.worker.harness import Rig, sample, tokens_of
from tests.worker.kernels.interpreter import kernel_rig
from tests.worker.mtp import (
    WARM,
    conversation,
    record_drafts,
    rejections_where_noise_decides,
    share_of_expected_drafts,
    stored_head,
)
from tests.worker.oracle import in_float32


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.add_mtp_head(tiny.save_qwen3_5(tmp_path_factory.mktemp("dense"), tie_word_embeddings=False))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.add_mtp_head(tiny.save_qwen3_5_moe(tmp_path_factory.mktemp("experts")))


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    return tiny.add_mtp_head(tiny.save_qwen4_moe(tmp_path_factory.mktemp("streams")))


@pytest.mark.parametrize("checkpoint", ["dense", "experts", "streams"])
def test_drafts_are_those_of_the_head_in_transformers_layers(
    checkpoint, request, tmp_path, monkeypatch, fresh_memory_is_nan
):
    folder, drafted = request.getfixturevalue(checkpoint), record_drafts(monkeypatch)
    rig = Rig(folder, tmp_path, {"async_decode": checkpoint != "experts"}, micro_batch_tokens=48)
    off = Rig(folder, tmp_path, speculation="off")
    assert list(map(tokens_of, conversation(rig))) == list(map(tokens_of, conversation(off)))
    assert max(len(draft) for _, _, draft in drafted) == 3
    assert share_of_expected_drafts(drafted, rig) == 1


def test_a_multi_step_decode_writes_the_heads_cache_once_for_the_drafts_that_follow(
    dense, tmp_path, monkeypatch, fresh_memory_is_nan
):
    drafted, rig = record_drafts(monkeypatch), Rig(dense, tmp_path, {"async_decode": True, "decode_steps": 4})
    speculator, observed = rig.worker.sampler.speculator, []
    head = speculator.drafters[-1]
    observe = head.observe
    head.observe = lambda sequences, batch, hidden: observed.append(batch) or observe(sequences, batch, hidden)
    with drafting(rig, head):
        speculator.is_promising = lambda decoding: any(len(each.tokens) > 8 for each in decoding)
        rig.run(sample(None, 25, max_tokens=24, params=WARM, num_samples=2), sample(None, 3, max_tokens=24))
    assert [batch.lengths.tolist() for batch in observed[1:3]] == [[4, 4, 4]] * 2
    assert share_of_expected_drafts(drafted, rig) == 1


def test_the_forks_of_a_large_group_draft_from_their_first_tokens_on(dense, tmp_path, monkeypatch):
    drafted, rig = record_drafts(monkeypatch), Rig(dense, tmp_path, {"async_decode": True, "decode_steps": 2})
    rig.worker.sampler.speculator.calibrate({8: 0.01, 128: 0.012})
    rig.do(sample(None, 4, max_tokens=12, params=WARM, num_samples=32))
    assert len({sequence for sequence, known, _ in drafted if len(known) < 12}) == 32


def test_the_head_draws_with_the_models_noise_in_batches_of_every_size(dense, tmp_path, fresh_memory_is_nan):
    assert rejections_where_noise_decides(Rig(dense, tmp_path, {"async_decode": True}), sequences=20) == {}


@pytest.mark.slow
def test_the_heads_graphs_draft_the_same(dense, tmp_path, monkeypatch):
    drafted, rig = record_drafts(monkeypatch), kernel_rig(dense, tmp_path)
    monkeypatch.setattr("engine.worker.kernels.tables.FreshTables.put", None)  # which only eager passes use
    rig.do(sample(None, 13, max_tokens=8, params=WARM, num_samples=2))
    monkeypatch.undo()
    assert share_of_expected_drafts(drafted, rig) > 0.9  # bfloat16 on a GPU may round a near tie the other way


@pytest.mark.slow
def test_the_heads_graphs_read_the_keys_that_several_tiles_share(tmp_path, monkeypatch, fresh_memory_is_nan):
    """With so many query heads, a draft's rows take two tiles, which share all earlier keys even in a lone sequence."""
    monkeypatch.setattr(query_tiles, "_FEWEST_SHARED_TOKENS", 64)
    monkeypatch.setattr(query_tiles, "_FEWEST_SAVED_TOKENS", 64)
    model = tiny.add_mtp_head(tiny.save_qwen3_5(tmp_path / "model", num_attention_heads=4, num_key_value_heads=1))
    drafted, rig = record_drafts(monkeypatch), kernel_rig(model, tmp_path)
    with monkeypatch.context() as patch, drafting(rig, rig.worker.sampler.speculator.drafters[-1], least_depth=3):
        patch.setattr("engine.worker.kernels.tables.FreshTables.put", None)  # which only eager passes use
        for samples in (1, 2):
            rig.do(sample(None, 66, max_tokens=9, params=WARM, num_samples=samples))
    assert share_of_expected_drafts(drafted, rig) > 0.9


def read(folder):
    settings = WorkerSettings(base_model=str(folder), device="cpu")
    device = Device(settings, 0)
    return read_head(head_skeleton(load_skeleton(settings, device)[0], settings), settings, device).state_dict()


def test_a_head_in_fp8_with_its_experts_one_by_one_has_the_values_that_it_stands_for(experts, tmp_path):
    folder = tiny.quantize_to_fp8(shutil.copytree(experts, tmp_path / "fp8"), plain=tmp_path / "plain")
    plain, found = load_file(tmp_path / "plain" / "model.safetensors"), read(folder)
    assert load_file(folder / "model.safetensors")["mtp.layers.0.mlp.experts.3.up_proj.weight"].itemsize == 1
    tiny.stack_experts(plain)
    torch.testing.assert_close(found, {name[4:]: each for name, each in plain.items() if name.startswith("mtp.")})


@pytest.mark.parametrize("quantize", ["fp8", "mxfp4"])
def test_a_quantized_head_computes_nearly_the_same(quantize, experts, tmp_path):
    model, oracle = Rig(experts, tmp_path, quantize=quantize).worker.model, in_float32(experts, "cpu").eval()
    torch.manual_seed(0)
    tokens, hidden = torch.randint(256, [40]), torch.randn(40, 64)
    batch = PackedBatch(Mode.SCORE, tokens, np.array([40]), np.array([0]), [Segment(0, 40, None)])
    context = model.mtp_head.context(batch, 40, FreshTables(model.device))
    found = model.mtp_head.forward(hidden, tokens, torch.arange(40), context)
    expected = run_head(stored_head(oracle, experts), oracle.get_decoder(), hidden[None], tokens[None])[0]
    assert 0.005 < (found - expected).norm() / expected.norm() < 0.15


DAMAGE = {
    "is missing": lambda tensors, name: tensors.pop(name),
    "but should be": lambda tensors, name: tensors.update({name: tensors[name][1:].clone()}),
    "not finite": lambda tensors, name: tensors[name][0].fill_(torch.nan),
    "is in FP8": lambda tensors, name: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}),
    # These weights are finite, but the head's results are not.
    None: lambda tensors, name: tensors[name].fill_(3e38),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_head_changes_no_sample(cause, tiny_model, rig, tmp_path):
    file = tiny.add_mtp_head(shutil.copytree(tiny_model, tmp_path / "model")) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    DAMAGE[cause](tensors, "mtp.fc.weight")
    save_file(tensors, file, {"format": "pt"})
    with capture_logs() as logs:
        damaged = Rig(file.parent, tmp_path)
    assert [cause in entry["why"] for entry in logs if "MTP head" in entry["event"]] == [True] * bool(cause)
    found, expected = (each.do(sample(None, 20, max_tokens=12)).completions[0] for each in (damaged, rig))
    assert found.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)


def test_the_head_is_in_the_memory_plan_only_with_speculation(dense):
    auto, off = (WorkerSettings(base_model=str(dense), device="cpu", speculation=each) for each in ("auto", "off"))
    device = Device(auto, 0)
    assert weight_bytes(auto, device) - weight_bytes(off, device) == sum(each.nbytes for each in read(dense).values())


def test_random_weights_get_a_head_if_their_config_names_one(dense, tmp_path, monkeypatch):
    config = json.loads((dense / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    record_drafts(monkeypatch)
    assert Rig(dense, tmp_path, random_weights=True).worker.model.mtp_head is None
    rig = Rig(tmp_path, tmp_path, random_weights=True)
    rig.do(sample(None, 8, max_tokens=400, params={"temperature": temperature_for(PUBLISHED_ACCEPTANCE, 0.8)}))
    usage = rig.do(Inspect())
    assert 1 + usage.accepted_tokens["mtp"] / usage.drafts["mtp"] == pytest.approx(3.32, abs=0.3)

"""`--numerics exact` in Triton's interpreter, through the stand-in for graphs. `test_gpu.py` does the same on a GPU."""

import numpy as np
import pytest
import torch

from engine.records.errors import StartupError
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker.batch.packed import Mode
from engine.worker.kernels.triton import query_tiles
from engine.worker.memory.activations import Activations
from engine.worker.training import forward_backward
from tests.tiny import save_tiny_model
from tests.worker import bits
from tests.worker.families import NATIVE
from tests.worker.harness import Rig, backpropagate, gradient_error, record_passes, sample, train
from tests.worker.kernels.interpreter import ON_GPU, kernel_rig
from tests.worker.kernels.test_kernels import SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def exact_rig(folder, model_type, micro_batch_tokens=128, **shape):
    model = save_tiny_model(folder / "model", model_type, **NATIVE[model_type] | shape)
    plain, rig = (
        Rig(model, folder / "plain"),
        kernel_rig(model, folder, numerics="exact", micro_batch_tokens=micro_batch_tokens),
    )
    rig.tenants = [plain.tenant(rank, expert_layout="shared_outer") for rank in (5, 33)]
    rig.do(*(Attach(name, spec, plain.save(name)) for name, spec in rig.tenants))
    return rig


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return exact_rig(tmp_path_factory.mktemp("dense"), "qwen3", num_hidden_layers=1, num_key_value_heads=1)


def check_training(rig):
    own, other = rig.tenants
    bits.check_company_changes_nothing(rig, own, [9, 14], lambda: [train(other[0], [21])])


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [("qwen3_5_moe_text", SHAPES["qwen3_5_moe_text"]), ("nemotron_h", {"hybrid_override_pattern": "ME*"})],
    ids=["qwen3_5_moe_text", "nemotron_h"],
)
def test_a_hybrid_with_experts_has_the_same_bits_in_every_kernel(model_type, shape, tmp_path, monkeypatch):
    if not ON_GPU:  # where torch's sigmoid rounds the last few elements of a tensor in another way than the rest
        monkeypatch.setattr(torch.Tensor, "sigmoid", lambda x: torch.sigmoid(x.double()).to(x.dtype))
    rig = exact_rig(tmp_path, model_type, **shape)
    own, other = rig.tenants
    bits.check_sampled_trained_and_scored_agree(rig, own, 63, 3, 2, [sample(rig.publish(*other), 5, max_tokens=1)])
    bits.check_later_turns_change_nothing(rig, own, 61, [2])
    check_training(rig)
    # The first of these fills a chunk with the token that it decodes beside the prefill.
    running = [sample(rig.publish(*own), 31, max_tokens=3), sample(None, 2, max_tokens=2, params={"min_tokens": 2})]
    assert rig.worker.model.runs_as_graph(
        bits.check_sharing_a_pass_changes_nothing(rig, running, sample(None, 5, max_tokens=1, num_samples=2))
    )


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("qwen3_5_text", SHAPES["qwen3_5_moe_text"]),
        ("nemotron_h", {"hybrid_override_pattern": "M*"}),
        ("mistral", {"num_hidden_layers": 1, "num_key_value_heads": 1}),
    ],
    ids=["qwen3_5_text", "nemotron_h", "mistral"],
)
def test_drafts_are_verified_in_the_decoding_graphs_with_the_same_bits(model_type, shape, tmp_path):
    rig = exact_rig(tmp_path, model_type, **shape)
    commands = [sample(rig.publish(*rig.tenants[0]), 26, max_tokens=8), sample(None, 3, max_tokens=5)]
    verified = bits.check_speculation_changes_nothing(rig, commands, quality=0.7)
    speculator = rig.worker.sampler.speculator
    assert 0 < speculator.accepted_tokens.total() < speculator.drafted_tokens.total()
    assert all(map(rig.worker.model.runs_as_graph, verified))


def test_streams_ngrams_and_sparse_attention_keep_their_bits_past_the_budget(tmp_path, monkeypatch):
    if not ON_GPU:  # where torch's sigmoid rounds the last few elements of a tensor in another way than the rest
        monkeypatch.setattr(torch.Tensor, "sigmoid", lambda x: torch.sigmoid(x.double()).to(x.dtype))
    rig = exact_rig(
        tmp_path,
        "qwen4_moe_text",
        **SHAPES["qwen4_moe_text"] | {"indexer_n_heads": 2, "indexer_budget": 16, "hc_count": 2},
    )
    own = rig.tenants[0]
    bits.check_sampled_trained_and_scored_agree(rig, own, 34, 3, 2)
    verified = bits.check_speculation_changes_nothing(rig, [sample(None, 26, max_tokens=8)], quality=0.7)
    assert verified and all(map(rig.worker.model.runs_as_graph, verified))


def test_a_rejected_draft_that_filled_its_chunk_beside_a_prefill_leaves_the_same_bits(tmp_path):
    rig = exact_rig(tmp_path, "qwen3_5_text", micro_batch_tokens=16, **SHAPES["qwen3_5_moe_text"])
    commands = [sample(None, 27, max_tokens=7), sample(None, 90, max_tokens=1)]
    batches = record_passes(rig)
    bits.check_speculation_changes_nothing(rig, commands, quality=0.4)
    spans = [
        span for each in batches if each.mode is Mode.PREFILL for span in zip(each.firsts, each.lengths, strict=True)
    ]
    assert sum(first + length == 32 and 1 < length < 6 for first, length in spans) > 1


def test_queries_that_grow_with_their_position_have_the_same_bits_and_pefts_gradients(tmp_path):
    rig = exact_rig(tmp_path, "ministral3", num_hidden_layers=1, num_key_value_heads=1)
    own = rig.tenants[0]
    command, oracle = train(own[0], [40]), rig.oracle(*own)
    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-3)
    assert gradient_error(rig.gradients(own[0]), oracle) < 1e-3
    # The queries grow at position 32, between two decoding steps.
    bits.check_sampled_trained_and_scored_agree(rig, own, 31, 3, 2)


def test_reading_a_shared_prompt_once_keeps_the_kernels_bits(dense, monkeypatch):
    monkeypatch.setattr(query_tiles, "_FEWEST_SHARED_TOKENS", 64)
    monkeypatch.setattr(query_tiles, "_FEWEST_SAVED_TOKENS", 64)
    bits.check_sampled_trained_and_scored_agree(dense, dense.tenants[0], 70, 2, 3)
    check_training(dense)


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [("qwen3_5_text", SHAPES["qwen3_5_moe_text"]), ("nemotron_h", {"hybrid_override_pattern": "M-"})],
    ids=["qwen3_5_text", "nemotron_h"],
)
def test_episodes_in_parts_keep_their_bits_with_or_without_kept_scans(model_type, shape, tmp_path, monkeypatch):
    rig = exact_rig(tmp_path, model_type, **shape)
    (own, other), kept, scans_within = rig.tenants, [], Activations.scans_within

    def only_the_first_time(*arguments):
        kept.append(0 if kept else scans_within(*arguments))
        return kept[-1]

    monkeypatch.setattr(Activations, "scans_within", only_the_first_time)
    command = bits.check_episodes_in_parts(rig, own, [train(other[0], [5])], prompt=32, tail=34)
    assert kept == [1, 0]
    oracle = rig.oracle(*own)
    backpropagate(oracle, command)
    assert gradient_error(rig.gradients("twin"), oracle) < 1e-3


def test_the_heads_graph_draws_what_its_kernels_draw_without_it(dense, monkeypatch):
    versions = [None, *(dense.publish(*tenant) for tenant in dense.tenants)]
    options = [{}, {"top_k": 3, "temperature": 2.0}, {"top_p": 0.7}]
    requests = [sample(version, 3, max_tokens=3, params=own) for version, own in zip(versions, options, strict=True)]
    with monkeypatch.context() as patch:
        patch.setattr("engine.worker.sampling.model_runner.EagerHead", None)
        graphed = dense.run(*requests)
    monkeypatch.setattr(dense.worker.sampler.runner, "_graphed_head", None)
    for found, expected in zip(graphed, dense.run(*requests), strict=True):
        bits.same_bits(found.completions[0].tokens, expected.completions[0].tokens)
        bits.same_bits(found.completions[0].logprobs, expected.completions[0].logprobs)


def test_the_checks_fail_if_a_kernel_splits_its_sum_by_the_batch(dense, monkeypatch):
    matmul = type(dense.worker.model.head._weight).matmul

    def split(weight, x):
        half = x / 3
        return matmul(weight, x) if len(x) > 8 else matmul(weight, half) + matmul(weight, x - half)

    monkeypatch.setattr(type(dense.worker.model.head._weight), "matmul", split)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        bits.check_sampled_trained_and_scored_agree(dense, dense.tenants[0], 9, 4, 1)


def test_the_checks_fail_if_a_kernel_sums_whatever_shares_its_pass(dense, monkeypatch):
    segments_of = forward_backward.segments_of
    monkeypatch.setattr(forward_backward, "segments_of", lambda spans, merges: segments_of(spans, len(spans) > 4))
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_training(dense)


def test_what_cannot_be_exact_is_refused_by_name(dense, tiny_model, tmp_path):
    with pytest.raises(StartupError, match=r"--numerics exact cannot be kept here, since it needs the GPU kernels"):
        Rig(tiny_model, tmp_path, numerics="exact")
    (refused,) = dense.run(Attach("full", AdapterSpec(0, 0)))
    assert "full fine-tuning does not support --numerics exact" in refused.message

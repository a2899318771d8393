"""Gemma 4's published layouts, and what its layers lend to later ones, on every path that a pass can take."""

import hashlib
import json
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.records.errors import StartupError
from engine.records.sampling import PromptScoring
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker.device import Device
from engine.worker.kernels.triton import attention, attention_tables, attention_tiling
from engine.worker.memory import example_batches, planner
from engine.worker.memory.activations import Activations
from engine.worker.model.sizes import flags_that_fit, weight_bytes
from engine.worker.model.stepwise import KEEP_ALL, Recompute
from engine.worker.sampling import passes
from tests import tiny
from tests.worker import bits
from tests.worker.families import save_family
from tests.worker.harness import (
    Rig,
    backpropagate,
    completion_logprobs,
    gradient_error,
    launch_for,
    needs_gpu,
    record_passes,
    sample,
    train,
    with_tokens,
)
from tests.worker.kernels.interpreter import kernel_rig
from tests.worker.kernels.test_kernels import GRADIENT_ERROR, LOGPROB_ERROR
from tests.worker.model.test_checkpoint_files import assert_matches_the_oracle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:::peft")]


@pytest.fixture(scope="module")
def e_series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e_series")
    return Rig(tiny.save_gemma4_e_series(folder / "model"), folder, micro_batch_tokens=64)


def save_unified(folder):
    text = tiny.SHAPE | tiny.GEMMA_4 | {"use_bidirectional_attention": "vision"}
    tiny._save(folder, AutoModelForImageTextToText, AutoConfig.for_model("gemma4_unified", text_config=text))
    tiny._rewrite(folder, tiny._draw_gemma_4_constants)
    return folder


@pytest.mark.parametrize("save", [tiny.save_gemma4, tiny.save_gemma4_e_series, tiny.save_gemma4_experts, save_unified])
def test_each_published_layout_trains_and_samples_on_the_native_backend(save, tmp_path):
    """As in the published configs, the placeholders are within the vocabulary. transformers reads them as padding."""
    config = save(tmp_path / "model") / "config.json"
    tokens = train("", [21, 3, 19]).batch.tokens.tolist()
    placeholders = {"image_token_id": tokens[1], "video_token_id": tokens[22], "audio_token_id": tokens[30]}
    config.write_text(json.dumps(json.loads(config.read_text()) | placeholders))
    rig = Rig(config.parent, tmp_path)
    tenant = rig.tenant(expert_layout="shared_outer")
    oracle = assert_matches_the_oracle(rig, tenant)
    assert rig.worker.model.native
    assert not [name for name in rig.gradients(tenant[0]) if "router" in name]
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize("recompute", [KEEP_ALL, Recompute(1), Recompute(3), Recompute(5, nested=True)])
@pytest.mark.parametrize("rank", [4, 0], ids=["adapter", "full"])
def test_lenders_get_their_gradients_however_the_layers_are_recomputed(e_series, rank, recompute, monkeypatch):
    monkeypatch.setattr(Activations, "choices", [recompute])
    tenant = e_series.tenant(rank)
    # These are too long for one pass, so an adapter's run as parts around their prompt.
    episodes = [np.concatenate([np.arange(32), np.arange(first, first + 33)]) for first in (50, 100)]
    batch, oracle = with_tokens(train(tenant[0], [65, 65]), episodes), e_series.oracle(*tenant)
    np.testing.assert_allclose(e_series.do(batch).logprobs, backpropagate(oracle, batch), atol=2e-4)
    assert gradient_error(e_series.gradients(tenant[0]), oracle) < 1e-4


def test_a_run_from_release_0_2_starts_from_the_same_weights_and_keeps_its_routers(tmp_path):
    """That release served Gemma 4 only if all its heads had one size. It gave the numbers below."""
    shape = tiny.SLIDING | tiny.GEMMA_4_EXPERTS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
    rig = Rig(tiny.save_tiny_model(tmp_path / "model", "gemma4_text", **shape), tmp_path)
    layout, spec = rig.worker.model.layout, AdapterSpec(2, 7)
    layout.seed(spec, flat := torch.zeros(layout.size(spec)))
    tensors = {name: each for name, each in layout.named(spec, flat).items() if "lora_A" in name}
    assert "base_model.model.model.layers.1.router.proj.lora_A.weight" in tensors
    digest = hashlib.sha256(b"".join(name.encode() + tensors[name].numpy().tobytes() for name in sorted(tensors)))
    assert (len(tensors), digest.hexdigest()[:16]) == (21, "420fcb6e6c446bf0")


def test_layers_that_share_keys_and_values_take_no_room_in_the_cache(e_series):
    assert [layer.keys.shape[2:] for layer in e_series.worker.cache.layers] == [(2, 32), (2, 64)]


def test_only_the_rows_that_draw_or_are_scored_run_the_layers_that_share(e_series, monkeypatch):
    monkeypatch.setattr(passes, "LEAST_FILLING_ROWS", 8)
    tenant, model = e_series.tenant(), e_series.worker.model
    version, oracle, rows = e_series.publish(*tenant), e_series.oracle(*tenant), []
    *earlier, last = model.native.layers
    monkeypatch.setattr(model.native, "layers", [*earlier, lambda x, **rest: rows.append(len(x)) or last(x, **rest)])

    def check(*requests):
        for request, samples in zip(requests, e_series.run(*requests), strict=True):
            for each in samples.completions:
                np.testing.assert_allclose(each.logprobs, completion_logprobs(oracle, request.prompt, each), atol=2e-4)

    check(sample(version, 150, max_tokens=1, num_samples=3), sample(version, 20, max_tokens=1))
    assert sum(rows) == 2
    # The second prompt attends to pages that the first fills in the same step.
    check(sample(version, range(40), scoring=PromptScoring()), sample(version, range(55)))
    assert max(rows) >= 40


@pytest.mark.gpu
def test_a_prefill_that_skips_those_layers_runs_as_a_graph_and_keeps_its_bits(tmp_path, monkeypatch):
    for module in (passes, example_batches):
        monkeypatch.setattr(module, "LEAST_FILLING_ROWS", 16)
    shape = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    model = save_family(tmp_path / "model", "gemma4_text", enable_moe_block=False, **shape)
    rig = kernel_rig(model, tmp_path, numerics="exact", micro_batch_tokens=64)
    batches = record_passes(rig)
    bits.check_sampled_trained_and_scored_agree(rig, rig.tenant(), 20, 2, 2)
    [filling] = [batch for batch in batches if batch.only_fills_cache]
    assert len(filling.tokens) == 19 and rig.worker.model.runs_as_graph(filling)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ["_HUGE_HEADS", "_HOPPER_512"])
def test_the_kernels_match_peft_and_give_sampler_and_trainer_the_same_bits(tiling, tmp_path, monkeypatch):
    monkeypatch.setattr(attention_tables, "tiling_for", lambda _: getattr(attention_tiling, tiling))
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2, "num_kv_shared_layers": 1}
    # Each token takes both experts, since in bfloat16 rounding would choose among more.
    shape |= {"layer_types": ["full_attention"] * 2, "num_experts": 2}
    if tiling == "_HUGE_HEADS":
        shape |= tiny.SLIDING | {"num_kv_shared_layers": 0, "enable_moe_block": False, "hidden_size_per_layer_input": 0}
    model = save_family(tmp_path / "model", "gemma4_text", **shape)
    plain, rig = Rig(model, tmp_path / "plain"), kernel_rig(model, tmp_path, numerics="exact", micro_batch_tokens=128)
    tenant = plain.tenant(expert_layout="shared_outer")
    rig.do(Attach(*tenant, plain.save(tenant[0])))
    batch, oracle = train(tenant[0], [35]), rig.oracle(*tenant)

    assert np.abs(rig.do(batch).logprobs - backpropagate(oracle, batch).numpy()).mean() < LOGPROB_ERROR
    assert gradient_error(rig.gradients(tenant[0]), oracle) < GRADIENT_ERROR
    bits.check_sampled_trained_and_scored_agree(rig, tenant, 31, 3, 1, [sample(None, 3, max_tokens=2)])


@pytest.mark.gpu
def test_the_kernels_write_shared_keys_and_values_only_once(tmp_path, monkeypatch):
    shape = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    rig = kernel_rig(save_family(tmp_path / "model", "gemma4_text", **shape), tmp_path, compile=False)
    has_keys, rotate_and_store = [], attention.rotate_and_store

    def recording(qkv, spec, *rest):
        has_keys.append(qkv.shape[1] > spec.heads * spec.head_size)
        return rotate_and_store(qkv, spec, *rest)

    monkeypatch.setattr(attention, "rotate_and_store", recording)
    rig.do(sample(None, 2, max_tokens=1))
    assert has_keys == [True, False]


@pytest.mark.gpu
@needs_gpu
def test_per_layer_embeddings_give_the_same_bits_from_the_host(tmp_path, monkeypatch):
    model, found = tiny.save_gemma4_e_series(tmp_path / "model"), []
    for share in (1, 0):
        monkeypatch.setattr(planner, "_HOST_PER_LAYER_SHARE", share)
        rig = kernel_rig(model, tmp_path / str(share))
        assert rig.worker.plan.per_layer_embeddings_on_host == (share == 0)
        found.append(rig.do(sample(None, 40)).completions[0].logprobs)
    bits.same_bits(*found)


@pytest.mark.parametrize(
    "settings", [{"quantize": "fp8", "kv_cache_dtype": "fp8"}, {"quantize": "nvfp4"}, {"quantize": "mxfp4"}]
)
def test_it_takes_every_kind_of_quantization(settings, tmp_path):
    model = save_family(tmp_path / "model", "gemma4_text", moe_intermediate_size=32)
    rig = Rig(model, tmp_path, **settings)
    assert rig.worker.model.emptied
    tenant = rig.tenant(expert_layout="shared_outer")
    assert np.isfinite(rig.do(sample(rig.publish(*tenant), 20)).completions[0].logprobs).all()


def test_the_plan_knows_that_the_layers_have_different_numbers_of_heads(tmp_path):
    settings = launch_for(tiny.save_gemma4(tmp_path / "model"), tmp_path).settings
    size = partial(weight_bytes, device=Device(settings))
    whole, split = size(settings), size(settings.model_copy(update={"tensor_parallel_size": 2}))
    # Two ranks halve every matrix but the global layer's keys, which have only one head.
    halved = 64 * (2 * 3 * 96 + 2 * 4 * (32 + 64) + 2 * 2 * 32)
    assert whole - split == halved // 2 * torch.float32.itemsize
    assert "--dtype bfloat16" in flags_that_fit(settings, Device(settings), 0.6 * whole)


def test_a_table_of_per_layer_embeddings_that_lacks_some_tokens_is_refused(tmp_path):
    with pytest.raises(StartupError, match="per-layer embeddings for only 100 of its 272 tokens"):
        Rig(save_family(tmp_path / "model", "gemma4_text", vocab_size_per_layer_input=100), tmp_path)

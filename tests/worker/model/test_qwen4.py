"""What is particular to Qwen4: its n-gram table, its frozen linear layers, and the runs that adapted those."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.adapters.convert.skeleton import Skeleton
from engine.base_model.families import family_of
from engine.bench import shapes
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.weights import AdapterSpec
from engine.worker.device import Device, empty_on_host
from engine.worker.layers.sharding import Shard
from engine.worker.model import backends
from engine.worker.model.loading import text_model
from engine.worker.model.model import Model
from engine.worker.model.ngram_tables import ngram_tables
from engine.worker.model.targets import build_layout
from tests import tiny
from tests.worker.harness import (
    Rig,
    backpropagate,
    completion_logprobs,
    gradient_error,
    needs_gpu,
    sample,
    train,
    with_tokens,
)
from tests.worker.kernels.interpreter import kernel_rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return tiny.save_qwen4_moe(tmp_path_factory.mktemp("qwen4"))


def rewritten(folder, target, change):
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    change(tensors)
    save_file({name: each.clone() for name, each in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    return target


def test_an_adapter_has_the_matrices_of_one_for_qwen3_6_as_in_the_cookbook():
    def targets(shape):
        config = tiny.config_for(**shape)
        layout = build_layout(text_model(config), config, shares_outer=True)
        return layout.targets_of(AdapterSpec(1, 0, expert_layout="shared_outer"))

    assert targets(shapes.QWEN4_35B_A3B) == targets(shapes.QWEN3_6_35B_A3B)


def test_an_adapter_has_the_cookbooks_sizes_but_for_the_recurrent_layers_projections(tmp_path):
    tiny.config_for(**shapes.QWEN4_35B_A3B).save_pretrained(tmp_path)
    skeleton = Skeleton(str(tmp_path))
    specs = (AdapterSpec(1, 0, *(at == own for at in range(3)), "shared_outer") for own in range(3))
    counts = [sum(shape.numel() for shape in skeleton.shapes(spec).values()) for spec in specs]
    # In each of 30 layers, `in_proj_a` and `in_proj_b` are adapted too, and q, k and v have one A instead of three.
    difference = 30 * (2 * (2048 + 32) - 2 * 2048)
    assert counts == [1_013_760 + difference, 16_281_600, 250_368]


@pytest.mark.parametrize(("layers", "gib"), [(1, 0), (4, 3.81), (40, 38.15)])
def test_a_cut_of_the_preset_has_its_share_of_the_table(layers, gib):
    model = text_model(tiny.config_for(**shapes.first_layers(shapes.QWEN4_35B_A3B, layers)))
    assert sum(2 * table.weight.numel() for table in ngram_tables(model)) / 2**30 == pytest.approx(gib, abs=0.01)


def test_ngrams_stop_at_an_end_token_in_training_and_in_decoding(published, tmp_path):
    rig = Rig(published, tmp_path)
    tenant = rig.tenant(expert_layout="shared_outer")
    tokens = np.array([tiny.EOS, 5, 6, 7, tiny.EOS, tiny.EOS, 8, 9, tiny.EOS, 3, tiny.EOS])
    batch, request = with_tokens(train(tenant[0], [len(tokens)]), [tokens]), sample(rig.publish(*tenant), tokens)
    scored, sampled = rig.run(batch, request)
    oracle, (completion,) = rig.oracle(*tenant), sampled.completions
    np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=1e-4)
    np.testing.assert_allclose(completion.logprobs, completion_logprobs(oracle, tokens, completion), atol=1e-4)
    base = with_tokens(train("base", [len(tokens)], forward_only=True), [tokens])
    found, expected = (
        each.do(Attach("base", tenant[1]), base) for each in (kernel_rig(published, tmp_path / "k"), rig)
    )
    assert np.abs(found.logprobs - expected.logprobs).max() < (0.3 if torch.cuda.is_available() else 1e-4)


def test_episodes_in_parts_match_peft(published, tmp_path):
    rig = Rig(published, tmp_path, micro_batch_tokens=128)
    name, spec = rig.tenant(expert_layout="shared_outer")
    rng = np.random.default_rng(0)
    prompt = rng.integers(0, 256, 64)
    episodes = [np.concatenate([prompt, [index], rng.integers(0, 256, 39)]) for index in range(4)]
    batch = with_tokens(train(name, [104] * 4), episodes)
    scored, oracle = rig.do(batch), rig.oracle(name, spec)
    np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=1e-4)
    assert gradient_error(rig.gradients(name), oracle) < 1e-4


def test_a_run_from_the_transformers_backend_carries_on_with_all_its_matrices(published, tmp_path, monkeypatch):
    """Release 0.2 served this family there, with adapters on every linear layer."""
    with monkeypatch.context() as patch:
        patch.setattr(backends, "family_of", lambda name: dataclasses.replace(family_of(name), layer=None))
        earlier = Rig(published, tmp_path / "earlier")
    rig = Rig(published, tmp_path)
    assert rig.worker.model.native and not earlier.worker.model.native
    name, spec = earlier.tenant()
    rig.do(Attach(name, spec, earlier.save(name, "optimizer")))
    assert any("input_mix_weight_up" in each for each in rig.state(name))
    for each in (earlier, rig):
        each.do(train(name, [40]), OptimStep(name, AdamParams(1e-3, eps=1e-6)), Attach("new", spec))
    # Today's transformers backend would also train the n-gram layer's adapters, which that of release 0.2 did not.
    states = [
        {own: values for own, values in each.state(name).items() if ".ple." not in own} for each in (rig, earlier)
    ]
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)
    # A journal without a snapshot is replayed from the initial values.
    torch.testing.assert_close(rig.state("new"), earlier.state("new"), atol=0, rtol=0)


def test_an_adapter_on_the_ngram_layer_is_not_trained_so_that_journals_of_release_0_2_replay(published, tmp_path):
    rig = Rig(published, tmp_path)
    name, spec = rig.tenant()
    batch, oracle = train(name, [40]), rig.oracle(name, spec)
    np.testing.assert_allclose(rig.do(batch).logprobs, backpropagate(oracle, batch), atol=1e-4)
    gradients = rig.gradients(name)
    assert [bool(each.any()) for own, each in gradients.items() if ".ple." in own] == [False] * 4


def test_a_checkpoint_in_fp8_has_the_values_that_it_stands_for(published, tmp_path):
    quantized = tiny.quantize_to_fp8(shutil.copytree(published, tmp_path / "blocks"), plain=tmp_path / "rounded")

    def to_fp8(tensors, keeps_codes):
        for name in [name for name in tensors if name.startswith(TABLE)]:
            codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[name] = codes if keeps_codes else codes.float() / 64
        tensors |= {f"{TABLE}.weight_scale": torch.tensor([1 / 64])} if keeps_codes else {}

    folders = (
        rewritten(quantized, tmp_path / "fp8", lambda tensors: to_fp8(tensors, True)),
        rewritten(tmp_path / "rounded", tmp_path / "plain", lambda tensors: to_fp8(tensors, False)),
    )
    found, expected = (Rig(each, tmp_path).do(Attach("run", AdapterSpec(2, 0)), train("run", [30])) for each in folders)
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors.pop(f"{TABLE}.shard_2.weight"), "do not make up the"),
        (lambda tensors: tensors.update({f"{TABLE}.shard_4.weight": torch.zeros(3, 8)}), "do not make up the"),
        (lambda tensors: [tensors.pop(f"{TABLE}.shard_{at}.weight") for at in range(4)], "lacks 1 of its weights"),
        (
            lambda tensors: tensors.update({f"{TABLE}.shard_0.weight": torch.zeros(128, 8).to(torch.float8_e4m3fn)}),
            "in FP8 with a scale",
        ),
    ],
    ids=["a missing shard", "a further shard", "no table", "FP8 without a scale"],
)
def test_a_damaged_table_is_refused_by_name(published, tmp_path, change, reason):
    with pytest.raises(StartupError, match=reason):
        Rig(rewritten(published, tmp_path / "model", change), tmp_path)


@pytest.mark.parametrize(
    "settings", [{"quantize": "fp8", "kv_cache_dtype": "fp8"}, {"quantize": "nvfp4"}], ids=["fp8", "nvfp4"]
)
def test_a_quantized_model_passes_the_start_up_check_and_shares_its_cache(published, tmp_path, settings):
    rig = Rig(published, tmp_path, **settings)
    request = sample(None, 70, max_tokens=4)
    first, again = rig.do(request), rig.do(request)
    assert again.cached_tokens == 64
    np.testing.assert_allclose(again.completions[0].logprobs, first.completions[0].logprobs, atol=0.2)


def test_splitting_the_model_is_refused_by_name(published):
    settings = WorkerSettings(base_model=str(published), device="cpu", tensor_parallel_size=2)
    with pytest.raises(StartupError, match="--tensor-parallel-size does not support qwen4_moe_text"):
        Model(settings, Device(settings), Shard(rank=0, ranks=2))


@needs_gpu
@pytest.mark.gpu
def test_a_table_takes_none_of_the_gpus_memory():
    before = torch.cuda.memory_allocated()
    table = empty_on_host(torch.Size([1 << 24, 64]), torch.bfloat16, torch.device("cuda", 0))
    assert table.is_cuda and torch.cuda.memory_allocated() == before
    table[-1] = 3
    assert table[torch.tensor([0, len(table) - 1], device="cuda")].sum(1).tolist() == [0, 192]

"""A model that is split over real processes gives the numbers of an unsplit one and of PEFT, and keeps its own bits."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.records.training import AdamParams, Attach, DimuonParams, OptimStep
from engine.records.weights import AdapterSpec, Version
from engine.records.wire import Inspect
from engine.worker import worker
from engine.worker.device import Device
from engine.worker.layers import sharding
from engine.worker.layers.sharding import Shard
from engine.worker.memory import planner
from engine.worker.model import graphs
from engine.worker.model.model import Model
from engine.worker.model.sizes import weight_bytes
from engine.worker.training import saves
from engine.worker.weights import checkpoints
from tests.tiny import add_mtp_head, save_qwen3_5, save_tiny_model
from tests.worker import mtp
from tests.worker.distributed.ranks import Ranks, check_bits_and_gradient, only_in_graphs
from tests.worker.families import NATIVE, save_family
from tests.worker.harness import Rig, backpropagate, branching, gradient_error, sample, tokens_of, train, with_tokens
from tests.worker.widths import WIDTHS

pytestmark = pytest.mark.slow

ADAM = AdamParams(1e-3, eps=1e-4, grad_clip_norm=0.5)


def as_if_large():
    """All but the smallest sums take the all-to-all, and saves are copied by another thread."""
    sharding._SCATTERED_BYTES, saves._INLINE_BYTES = 1 << 13, 0


def life(rig):
    """Uneven batches, shared prefixes, both optimizers, a snapshot with an unstepped gradient, and cold versions."""
    first, spec = rig.tenant(rank=3, expert_layout="shared_outer")
    second, _ = rig.tenant(rank=6, seed=1, train_unembed=False)
    sequences = branching(np.random.default_rng(0))[:3]
    rig.do(with_tokens(train(first, list(map(len, sequences))), sequences))
    # These two are too long for one pass, so they run as parts around their prompt.
    episodes = [np.concatenate([np.arange(32), np.arange(first, first + 33)]) for first in (50, 100)]
    rig.do(with_tokens(train(first, [65, 65]), episodes))
    dimuon = DimuonParams(1e-3, grad_clip_norm=0.5)
    scored, _, stepped = rig.run(train(first, [3, 60]), train(second, [25], loss="ppo"), OptimStep(second, dimuon))
    rig.do(Attach("restored", spec, rig.save(first)))
    names = [first, "restored"]
    rig.do(*(train(name, [7]) for name in names))
    norms = [stepped.grad_norm, *(rig.do(OptimStep(name, ADAM)).grad_norm for name in names)]
    stored, written = rig.save(first, "weights"), rig.publish(first, spec, write=True)
    versions = Version("cold", spec, stored.folder, stored.checksum), written, Version("read", spec, written.folder)
    sampled = [
        each.completions[1].logprobs
        for each in rig.run(*(sample(one, 20, max_tokens=3, num_samples=2) for one in versions))
    ]
    return scored.logprobs, np.array(norms), sampled, [rig.state(name) for name in [*names, second]]


# Four ranks are twice as many as these models' key-value heads, linear key heads and Mamba groups. They can only halve
# a vocabulary of 274, and cannot cut one of 273 at all.
@pytest.mark.parametrize(
    ("family", "count", "config"),
    [
        ("gpt_oss", 2, {"vocab_size": 273}),
        ("qwen3_5_moe_text", 4, {"tie_word_embeddings": True}),
        ("nemotron_h", 4, {"vocab_size": 274}),
        ("gemma4_text", 2, {}),
    ],
    ids=["gpt_oss", "qwen3_5_moe_text", "nemotron_h", "gemma4_text"],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_split_model_matches_an_unsplit_one_and_peft(tmp_path, family, count, config):
    model = save_family(tmp_path / "model", family, **config)
    unsplit, spec = Rig(model, tmp_path, micro_batch_tokens=48), AdapterSpec(5, 7, expert_layout="shared_outer")
    with Ranks(model, tmp_path, count, as_if_large, micro_batch_tokens=48) as split:
        torch.testing.assert_close(life(split), life(unsplit), atol=2e-4, rtol=1e-3)

        for rig in (split, unsplit):
            rig.do(Attach("new", spec))
        torch.testing.assert_close(split.state("new"), unsplit.state("new"), atol=0, rtol=0)

        # A snapshot with moments and a gradient goes from one count of ranks to the other, and back.
        split.do(train("new", [9]), OptimStep("new", ADAM), command := train("new", [11, 4], seed=1))
        unsplit.do(Attach("moved", spec, split.save("new")))
        split.do(Attach("back", spec, unsplit.save("moved")))
        torch.testing.assert_close(split.state("back"), split.state("new"), atol=0, rtol=0)
        oracle = split.oracle("new", spec)
        backpropagate(oracle, command)
        assert gradient_error(split.gradients("new"), oracle) < 1e-4
        # It then goes on with the same bits as the run that was never moved.
        for name in ("new", "back"):
            split.do(train(name, [6]), OptimStep(name, ADAM))
        torch.testing.assert_close(split.state("back"), split.state("new"), atol=0, rtol=0)


def with_a_free_mtp_head():
    mtp.record_drafts(pytest.MonkeyPatch())


def test_a_split_model_drafts_with_its_mtp_head(tmp_path):
    model = add_mtp_head(save_qwen3_5(tmp_path / "model", tie_word_embeddings=False))
    expected = mtp.conversation(Rig(model, tmp_path, speculation="off"))
    with Ranks(model, tmp_path, 2, with_a_free_mtp_head) as split:
        assert list(map(tokens_of, mtp.conversation(split))) == list(map(tokens_of, expected))
        assert sum(split.do(Inspect()).accepted_tokens.values()) > 0


def writing_slowly():
    """The worker keeps one version on its device, and takes far longer to write a version than to look for one."""
    planner.VERSION_SHARE, write = 0, checkpoints.write
    checkpoints.write = lambda *arguments: time.sleep(0.5) or write(*arguments)


def test_shards_agree_on_a_version_that_is_still_being_written_and_on_one_that_is_gone(tmp_path, tiny_model):
    with Ranks(tiny_model, tmp_path, 2, writing_slowly, host_cache_gb=0) as split:
        name, spec = split.tenant()
        evicted = split.publish(name, spec)
        request = sample(evicted, 20)
        expected = split.do(request).completions[0].logprobs
        split.publish(name, spec)

        found, gone = split.run(request, sample(Version("gone", spec, str(tmp_path / "gone")), 5))

        np.testing.assert_allclose(found.completions[0].logprobs, expected, atol=1e-5)
        assert "weights are gone" in gone.message


def interpreting():
    """The ranks take the Triton kernels in the interpreter, and its stand-in for graphs."""
    from tests.worker.kernels import interpreter

    as_if_large()
    only_in_graphs()
    worker.Device = interpreter.InterpretedDevice
    graphs.record, graphs.new_pool = interpreter._record, lambda **_: None
    # On a CPU, torch's sigmoid rounds the last few elements of a tensor in another way than the rest.
    torch.Tensor.sigmoid = lambda x: torch.sigmoid(x.double()).to(x.dtype)


def with_an_all_reduce():
    def total(shard, partial):
        dist.all_reduce(summed := partial.clone(), group=shard.group)
        return summed

    interpreting()
    Shard.total = total


EXACT = {"numerics": "exact", "micro_batch_tokens": 128, "memory_fraction": 0.008, "max_lora_rank": 32}
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_shards.py does this on a GPU")


# It takes four ranks, because a sum of two terms is the same in either order.
@on_cpu
def test_sampler_and_trainer_have_the_same_bits_in_the_kernels(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_5_moe_text", **NATIVE["qwen3_5_moe_text"])
    with Ranks(model, tmp_path, 4, interpreting, **EXACT) as split:
        check_bits_and_gradient(split, prompt=9, max_tokens=3, tolerance=1e-3)


@on_cpu
def test_that_check_fails_with_an_all_reduce(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    with (
        Ranks(model, tmp_path, 4, with_an_all_reduce, **EXACT) as split,
        pytest.raises(AssertionError, match="not equal"),
    ):
        check_bits_and_gradient(split, prompt=5, max_tokens=5, tolerance=1e-3)


def planned_model(folder, family, count, **overrides):
    """The first rank's model on the meta device, as `doctor` builds it."""
    AutoConfig.for_model(family, **WIDTHS[family] | overrides).save_pretrained(folder)
    settings = WorkerSettings(
        base_model=str(folder), device="cpu", dtype="bfloat16", random_weights=True, tensor_parallel_size=count
    )
    device = Device(settings)
    device.where = torch.device("meta")
    return Model(settings, device, Shard(0, count))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text", "nemotron_h"])
def test_a_rank_holds_about_its_share_of_an_adapter_and_what_the_plan_counts_of_the_model(tmp_path, family):
    model = planned_model(tmp_path, family, 8)
    for expert_layout in ("shared_outer", "per_expert"):
        spec = AdapterSpec(32, 0, expert_layout=expert_layout)
        assert 1 <= 8 * model.layout.size(spec) / model.layout.whole.size(spec) < 1.1

    # The parameters that are split stay as views of this rank's matmuls, except for the stacks of experts.
    held = sum(2 * each.numel() // (8 if ".experts." in name else 1) for name, each in model.module.named_parameters())
    assert weight_bytes(model.settings, model.device) == held


@pytest.mark.parametrize(
    ("count", "overrides", "cause"),
    [
        (3, {}, "must divide the model's 32 attention heads"),
        (4, {"num_key_value_heads": 6, "num_attention_heads": 24}, "6 key-value heads, or be a multiple"),
    ],
)
def test_a_count_of_ranks_that_cannot_split_the_model_is_refused(tmp_path, count, overrides, cause):
    with pytest.raises(StartupError, match=cause):
        planned_model(tmp_path, "qwen3", count, **overrides)

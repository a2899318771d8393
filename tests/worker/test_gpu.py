"""The path that `warmloop serve` takes on a GPU, compiled and graphed, at Qwen3-0.6B's shape against float32 PEFT."""

import numpy as np
import pytest
import torch
from engine.worker.warm_up import warm_up
from transformers import AutoModelForCausalLM, Qwen3Config

from engine.records.training import AdamParams, Detach, OptimStep
from engine.records.wire import OpenTrainer
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = Qwen3Config(num_hidden_layers=28, head_dim=128, tie_word_embeddings=True, **SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    rig = Rig(folder / "model", folder, device="cuda", micro_batch_tokens=2048, memory_fraction=0.4)
    warm_up(rig.worker)
    torch.cuda.set_per_process_memory_fraction(1.0)  # the oracle shares this process
    torch.compiler.set_stance("fail_on_recompile")
    yield rig
    torch.compiler.set_stance("default")


@pytest.fixture(autouse=True)
def _fresh_trainer(rig):
    rig.do(OpenTrainer())
    yield
    rig.do(*map(Detach, ["sampler", *rig.worker.trainer.slots.specs]))


def tenant(rig, rank, **modules):
    return rig.tenant(rank, learning_rate=1e-4, **modules)


@pytest.mark.parametrize(
    ("rank", "lengths"),
    [(32, [300, 64, 1, 201]), (7, [150, 33]), (128, [90]), (32, [2100]), (0, [120, 40])],
    ids=["graphed", "odd rank", "widest rank", "longer than a micro-batch", "full"],
)
def test_training_and_sampling_match_float32_peft(rig, rank, lengths):
    own, neighbour = tenant(rig, rank), tenant(rig, 16, train_unembed=False)
    command, request = train(own[0], lengths), sample(rig.publish(*own), 70, max_tokens=40, num_samples=3)
    company = [] if rank == 0 else [train(neighbour[0], [77]), sample(rig.publish(*neighbour), 9, max_tokens=30)]

    scored, sampled, *_ = rig.run(command, request, *company)

    oracle = rig.oracle(*own, device="cuda")
    logprob_error = np.abs(scored.logprobs - backpropagate(oracle, command).numpy()).mean()
    # From the slot, since a whole model's snapshot would be 10 GB.
    gradient = rig.worker.trainer.slots.get(own[0]).gradient.cpu()
    relative_error = gradient_error(rig.worker.model.layout.named(own[1], gradient), oracle)
    gaps = [each.logprobs - completion_logprobs(oracle, request.prompt, each) for each in sampled.completions]
    print(f"logprobs {logprob_error:.4f}, gradient {relative_error:.4f}, sampler {np.abs(gaps).mean():.4f}")
    assert logprob_error < 0.02
    assert relative_error < 0.03
    assert np.abs(gaps).mean() < 0.02


def test_a_nan_tenant_in_the_same_graph_changes_not_one_bit(rig):
    own, healthy, broken = tenant(rig, 32), tenant(rig, 8), tenant(rig, 8)
    rig.do(OptimStep(broken[0], AdamParams(learning_rate=float("inf"))))
    outcomes = []
    for neighbour in (broken, healthy):
        _, scored = rig.run(train(neighbour[0], [45]), train(own[0], [100, 31]))
        _, sampled = rig.run(sample(rig.publish(*neighbour), 9, max_tokens=8), sample(rig.publish(*own), 50))
        stepped = rig.do(OptimStep(own[0], AdamParams(learning_rate=0)))
        outcomes.append((scored.logprobs, sampled.completions[0].logprobs, stepped.grad_norm))
    assert np.isfinite(outcomes[0][2])
    torch.testing.assert_close(outcomes[0], outcomes[1], atol=0, rtol=0)

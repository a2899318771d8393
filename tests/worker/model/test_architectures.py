"""Every architecture trains and samples as transformers and PEFT do, in company."""

import numpy as np
import pytest

from engine.base_model.families import FAMILIES
from engine.records.errors import StartupError
from engine.worker.process.warm_up import warm_up
from tests.tiny import save_tiny_model
from tests.worker.families import NATIVE, THROUGH_TRANSFORMERS, save_family
from tests.worker.harness import (
    Rig,
    backpropagate,
    branching,
    completion_logprobs,
    gradient_error,
    sample,
    train,
    with_tokens,
)

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


def test_every_native_architecture_is_tested():
    native = [family.model_type for family in FAMILIES if family.layer]
    assert sorted([*NATIVE, "qwen3_vl_text", "qwen3_vl_moe_text"]) == sorted(native)  # those two in test_images.py


@pytest.mark.parametrize("model_type", [*NATIVE, *THROUGH_TRANSFORMERS])
def test_training_and_sampling_match_peft(model_type, tmp_path):
    model = save_family(tmp_path / "model", model_type)
    rig = Rig(model, tmp_path, micro_batch_tokens=256)
    warm_up(rig.worker)
    assert (rig.worker.model.native is not None) == (model_type in NATIVE)
    attention = model_type in ("nemotron_h", "qwen4_moe_text")  # whose `per_expert` layout adds to attention
    tenants = [
        rig.tenant(rank=3, expert_layout="shared_outer"),
        rig.tenant(rank=8, seed=1, train_attn=attention, train_unembed=False),
    ]
    sequences = branching(np.random.default_rng(0))
    batches = [
        with_tokens(train(tenants[0][0], list(map(len, sequences))), sequences),
        train(tenants[1][0], [21, 1, 12]),
    ]
    samples = [sample(rig.publish(*tenant), 60 + index, num_samples=2) for index, tenant in enumerate(tenants)]

    outcomes = rig.run(*batches, *samples)

    for tenant, batch, request, scored, sampled in zip(
        tenants, batches, samples, outcomes[:2], outcomes[2:], strict=True
    ):
        oracle = rig.oracle(*tenant)
        np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=1e-4)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
        for completion in sampled.completions:
            expected = completion_logprobs(oracle, request.prompt, completion)
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt_oss"])
def test_decoding_from_a_narrower_cache_matches_training(model_type, tmp_path):
    """Such a cache is gathered first, while one in float32 is read where it lies."""
    rig = Rig(save_family(tmp_path / "model", model_type), tmp_path, kv_cache_dtype="fp8")
    tenant, spec = rig.tenant()
    requests = [sample(rig.publish(tenant, spec), length) for length in (3, 60)]
    for request, sampled in zip(requests, rig.run(*requests), strict=True):
        (completion,) = sampled.completions
        tokens = np.concatenate([request.prompt, completion.tokens])
        scoring = with_tokens(train(tenant, [len(tokens) - 1], forward_only=True), [tokens[:-1]])
        scoring.batch.targets[:, 0] = tokens[1:]
        trained = rig.do(scoring).logprobs[-len(completion.tokens) :, 0]
        np.testing.assert_allclose(completion.logprobs, trained, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("granite", {"logits_scaling": 8.0}, "granite is not supported: it scales its logits"),
        ("gpt2", {}, "GPT2LMHeadModel is not supported"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_by_name(model_type, overrides, reason, tmp_path):
    with pytest.raises(StartupError, match=reason):
        Rig(save_tiny_model(tmp_path / "model", model_type, **overrides), tmp_path)

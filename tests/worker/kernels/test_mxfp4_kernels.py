"""Experts in 4 bits: a checkpoint in MXFP4 loses nothing by them, in torch or in the kernels."""

import numpy as np
import pytest
import torch

from engine.records.errors import StartupError
from engine.records.training import Attach
from engine.worker.kernels.expert_weights import Mxfp4Experts
from engine.worker.kernels.triton import mxfp4
from tests import tiny
from tests.worker import bits
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train
from tests.worker.kernels.interpreter import ON_GPU, kernel_rig
from tests.worker.kernels.test_kernels import GRADIENT_ERROR, LOGPROB_ERROR

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

WHERE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


@pytest.fixture(scope="module")
def values():
    """Every code, scales from tiny to huge, groups that use few of the codes, and widths that fill no block."""
    generator, shape = torch.Generator().manual_seed(0), (3, 140, 5)
    codes = torch.randint(16, (*shape, 32), generator=generator) & torch.randint(16, (*shape, 1), generator=generator)
    scales = torch.randint(-20, 12, (*shape, 1), generator=generator).exp2()
    return (torch.tensor(tiny.FP4_VALUES)[codes] * scales).flatten(2).to(WHERE, DTYPE)


@pytest.mark.gpu
def test_weights_that_were_in_mxfp4_come_back_unchanged(values):
    weights = Mxfp4Experts(values, None)
    assert torch.equal(weights.dequantized(), values)
    assert torch.equal(mxfp4.unpacked(weights, DTYPE), values)


def test_other_weights_are_rounded_as_a_checkpoint_s_are():
    values = torch.randn(2, 64, 24, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Mxfp4Experts(values.mT, None).dequantized().mT, tiny._to_mxfp4("", values)[1])


@pytest.mark.gpu
def test_the_product_matches_torch_with_the_same_bits_in_every_size_of_tile(values, monkeypatch):
    generator = torch.Generator().manual_seed(1)
    x, bias = (torch.randn(size, generator=generator).to(WHERE, DTYPE) for size in ((60, 160), (3, 140)))
    weights, sources = Mxfp4Experts(values, bias), torch.randint(60, (90,), generator=generator).to(WHERE)
    tiles = torch.tensor([2, 0, 40, 2, 40, 45, 0, 9, 9, 9], device=WHERE)
    experts = [2] * 40 + [0] * 5
    expected = (values[experts].float() @ x[sources[:45], :, None].float())[..., 0] + bias[experts]

    def product(pairs, rows):
        return mxfp4.grouped_matmul(x, sources[:pairs], weights, tiles, rows)[:45].float().cpu()

    few, *others = product(45, 64), product(90, 64), product(90, 128)
    monkeypatch.setattr(weights, "shape", (6, *weights.shape[1:]))  # among more experts, each has fewer rows still
    others.append(product(45, 64))

    assert (few - expected.cpu()).norm() < (1e-2 if ON_GPU else 1e-6) * expected.norm()
    for other in others:
        bits.same_bits(other, few)


@pytest.mark.parametrize("make_rig", [Rig, kernel_rig])
def test_a_published_gpt_oss_trains_and_samples_as_peft_does_on_its_plain_weights(make_rig, tmp_path):
    published = tiny.save_gpt_oss(tmp_path / "model", plain=tmp_path / "plain")
    plain = Rig(tmp_path / "plain", tmp_path / "rig")
    rig = make_rig(published, tmp_path, quantize="mxfp4", micro_batch_tokens=128)
    name, spec = plain.tenant(expert_layout="shared_outer")
    rig.do(Attach(name, spec, plain.save(name)))
    batch, request = train(name, [12, 5]), sample(rig.publish(name, spec), 6, max_tokens=2)

    scored, sampled = rig.run(batch, request)

    oracle, (completion,) = plain.oracle(name, spec), sampled.completions
    assert np.abs(scored.logprobs - backpropagate(oracle, batch).numpy()).mean() < LOGPROB_ERROR
    assert gradient_error(rig.gradients(name), oracle) < GRADIENT_ERROR
    assert np.abs(completion.logprobs - completion_logprobs(oracle, request.prompt, completion)).mean() < LOGPROB_ERROR
    stacks = [each for each in rig.worker.model.module.parameters() if each.dim() == 3]
    assert all(each.untyped_storage().nbytes() <= 4 for each in stacks)  # no second copy of the experts


def test_a_model_without_experts_is_refused_by_name(tiny_model, tmp_path):
    with pytest.raises(StartupError, match="mxfp4 is for experts"):
        Rig(tiny_model, tmp_path, quantize="mxfp4")

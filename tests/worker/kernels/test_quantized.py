"""Quantized weights in plain torch: their values, and how they are fused, sharded and rounded."""

import numpy as np
import pytest
import torch

from engine.records.errors import StartupError
from engine.worker.kernels.expert_weights import StackedExperts
from engine.worker.kernels.quantized import fuse, stack
from engine.worker.kernels.rounding import to_mxfp4, to_nvfp4
from tests import tiny
from tests.worker.harness import Rig, completion_logprobs, sample
from tests.worker.kernels.formats import FORMATS, example


@pytest.mark.parametrize("name", FORMATS)
def test_fusing_stacking_and_sharding_keep_every_weight(name):
    (first, upper), (second, lower) = example(name, (24, 320)), example(name, (24, 320), seed=1)

    assert torch.equal(fuse([first, second]).dequantized(), torch.cat([upper, lower]))
    assert torch.equal(stack([first, second]).take([range(1, 2)]).dequantized(), lower[None])
    assert torch.equal(first.take([range(2, 5), range(9, 11)]).dequantized(), upper[[2, 3, 4, 9, 10]])
    for inputs in (range(160), range(160, 320)):
        assert torch.equal(first.take_inputs(inputs).dequantized(), upper[:, inputs])


def test_a_split_that_leaves_groups_too_small_is_refused_by_name():
    with pytest.raises(StartupError, match="tensor-parallel-size"):
        example("nvfp4", (8, 48))[0].take_inputs(range(24, 48))


def test_nvfp4_is_as_close_as_four_bits_allow_at_any_magnitude():
    values = torch.randn(3, 64, 200, generator=torch.Generator().manual_seed(0))
    values *= torch.tensor([1e-6, 1e3, 0])[:, None, None]
    errors = (to_nvfp4(values).dequantized() - values).norm(dim=(1, 2))
    assert (errors <= 0.1 * values.norm(dim=(1, 2))).all()


def test_bfloat16_holds_the_weights_that_were_rounded_to_nvfp4_exactly():
    values = torch.randn(3, 64, 200, generator=torch.Generator().manual_seed(0))
    rounded = to_nvfp4(values * torch.tensor([1e-6, 0.7, 1e3])[:, None, None]).dequantized()
    assert torch.equal(rounded.bfloat16().float(), rounded)


def test_mxfp4_rounds_as_a_checkpoint_s_weights_were_and_keeps_those():
    values = torch.randn(2, 64, 24, generator=torch.Generator().manual_seed(0))
    rounded = to_mxfp4(values.mT).dequantized()
    assert torch.equal(rounded.mT, tiny._to_mxfp4("", values)[1])
    assert torch.equal(to_mxfp4(rounded).dequantized(), rounded)


def test_fp8_experts_are_dequantized_exactly_in_two_bytes_a_weight():
    values = torch.randn(3, 16, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 30, 16)[:, None]
    experts = StackedExperts(values, is_transposed=False, bias=None, fp8=True)
    whole = experts.dequantized()
    assert whole.itemsize == 2 and torch.equal(whole.float(), torch.stack(list(map(experts.by_expert(), range(3)))))


def test_the_bytes_are_known_on_the_meta_device():
    assert to_nvfp4(torch.empty(4, 64, 256, device="meta")).nbytes == 4 * 64 * (256 // 2 + 256 // 16 + 4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_model_in_nvfp4_samples_as_transformers_does_on_the_rounded_weights(family, tmp_path):
    rig = Rig(tiny.save_tiny_model(tmp_path / "model", family), tmp_path, quantize="nvfp4")
    name, spec = rig.tenant()
    request = sample(rig.publish(name, spec), 6, max_tokens=3)
    (completion,) = rig.run(request)[0].completions

    oracle = rig.oracle(name, spec)
    for path, weight in oracle.named_parameters():
        if "_proj" in path and "lora" not in path and weight.dim() > 1:
            weight.data = to_nvfp4(weight.data).dequantized(weight.dtype)
    assert np.abs(completion.logprobs - completion_logprobs(oracle, request.prompt, completion)).max() < 1e-4

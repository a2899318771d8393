"""Weights that are large enough go through oneDNN or FBGEMM on a CPU, and give the same numbers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file

from engine.worker.kernels.torch.cpu_weight import CpuWeight
from tests.tiny import save_tiny_model
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train

pytestmark = pytest.mark.slow

HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines


@pytest.mark.parametrize(("model_type", "packs"), [("llama", True), ("llama", False), ("phi3", True)])
def test_adapters_and_whole_models_match_transformers_from_one_token_up(tmp_path, monkeypatch, model_type, packs):
    monkeypatch.setattr("engine.worker.model.model.packs_weights", lambda *_: packs)
    model = save_tiny_model(tmp_path / "model", model_type, hidden_size=256, intermediate_size=260, num_hidden_layers=1)
    tensors = load((file := model / "model.safetensors").read_bytes())
    save_file({name: tensor.bfloat16().float() for name, tensor in tensors.items()}, file, {"format": "pt"})
    rig = Rig(model, tmp_path)
    assert (rig.worker.model.head._weight._packed is not None) == (packs and HAS_FBGEMM)
    for rank in (2, 0):
        tenant = rig.tenant(rank=rank)
        oracle, request = rig.oracle(*tenant), sample(rig.publish(*tenant), 5, max_tokens=3)
        for command in (train(tenant[0], [1]), train(tenant[0], [40, 7])):
            np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-4)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
        (completion,) = rig.do(request).completions
        expected = completion_logprobs(oracle, request.prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("odd", [1 + 2**-12, 1e5, float("nan")])
def test_a_weight_that_float16_would_change_stays_in_float32(odd):
    values = torch.eye(256)
    values[0, 0] = odd
    np.testing.assert_array_equal(CpuWeight(values, keeps_packed=True).matmul(torch.ones(1, 256)), values.diag()[None])

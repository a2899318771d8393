"""Weights that are large enough go through oneDNN on a CPU, and give the same numbers."""

import numpy as np
import pytest

from engine.worker.kernels.torch.cpu_weight import CpuWeight
from tests.tiny import save_tiny_model
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model_type", "packs"), [("llama", True), ("llama", False), ("phi3", True)])
def test_adapters_and_whole_models_match_transformers_from_one_token_up(tmp_path, monkeypatch, model_type, packs):
    monkeypatch.setattr("engine.worker.model.model.packs_weights", lambda *_: packs)
    model = save_tiny_model(tmp_path / "model", model_type, hidden_size=256, intermediate_size=260, num_hidden_layers=1)
    rig = Rig(model, tmp_path)
    assert isinstance(rig.worker.model.head._weight, CpuWeight)
    for rank in (2, 0):
        tenant = rig.tenant(rank=rank)
        oracle, request = rig.oracle(*tenant), sample(rig.publish(*tenant), 5, max_tokens=3)
        for command in (train(tenant[0], [1]), train(tenant[0], [40, 7])):
            np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-4)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
        (completion,) = rig.do(request).completions
        expected = completion_logprobs(oracle, request.prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)

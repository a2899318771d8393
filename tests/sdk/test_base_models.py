"""What a user sees of the base model's identity and context, through the SDK."""

import shutil

import numpy as np
import pytest
import tinker
import torch
from transformers import AutoModelForCausalLM

from tests.server import Server
from tests.tiny import VOCAB_SIZE, save_qwen3_fp8

pytestmark = pytest.mark.slow


def test_a_moved_and_renamed_fp8_model_resumes_its_checkpoint_at_its_yarn_length(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0}
    model = save_qwen3_fp8(
        tmp_path / "old", plain=tmp_path / "plain", max_position_embeddings=256, rope_parameters=yarn
    )
    tokens = np.random.default_rng(0).integers(0, VOCAB_SIZE, 601).tolist()
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * 600}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)]

    def logprobs(trainer):
        return trainer.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()

    with Server(tmp_path / "server", model, "--device", "cpu") as server, server.client() as client:
        trainer = client.create_lora_training_client(base_model=server.model, rank=2).result()
        untrained = logprobs(trainer)
        trainer.forward_backward(data, "cross_entropy")
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
        trained, path = logprobs(trainer), trainer.save_state("before").result().path

    moved = shutil.move(model, tmp_path / "new")
    with Server(tmp_path / "server", moved, "--device", "cpu") as server, server.client() as client:
        np.testing.assert_allclose(
            logprobs(client.create_training_client_from_state(path).result()), trained, atol=1e-5
        )

    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(torch.tensor([tokens[:-1]])).logits[0].detach()
    np.testing.assert_allclose(untrained, logits.log_softmax(1)[range(600), tokens[1:]], atol=1e-4)
    assert np.abs(trained - untrained).max() > 0.1

"""A saved checkpoint serves under a cap that only its quantized weights fit. Random weights take another path."""

import numpy as np
import pytest
import torch

from engine.system.host import memory_bytes
from tests.scheduling.clients import create, data, logprobs
from tests.tiny import save_tiny_model
from tests.worker.harness import needs_gpu
from tests.worker.widths import WIDTHS

# What FP8 saves on these layers must hold one of them in bfloat16 twice over, for the start-up check.
SHAPES = {
    "cuda": WIDTHS["qwen3"] | {"num_hidden_layers": 16},
    "cpu": {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 16, "initializer_range": 0.02},
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_a_checkpoint_larger_than_the_cap_trains_and_samples_in_fp8(start_server, tmp_path, device):
    import tinker

    with torch.device(device):
        model = save_tiny_model(tmp_path / "model", "qwen3", dtype="bfloat16", **SHAPES[device])
    torch.cuda.empty_cache()
    cap_bytes = 0.95 * sum(file.stat().st_size for file in model.glob("*.safetensors"))
    total_bytes = torch.cuda.mem_get_info()[1] if device == "cuda" else memory_bytes()
    flags = ["--device", device, "--dtype", "bfloat16", "--memory-fraction", cap_bytes / total_bytes]
    server = start_server(*flags, "--quantize", "fp8", "--max-sequence-length", 64, model=model)

    with server.client() as service:
        trainer, batch, losses = create(service, model), data(0, 1), []
        for _ in range(3):
            losses.append(-logprobs(trainer.forward_backward(batch, "cross_entropy")).mean())
            trainer.optim_step(tinker.AdamParams(learning_rate=3e-4)).result()
        assert losses[-1] < losses[0] - 0.1

        sampler, prompt = trainer.save_weights_and_get_sampling_client().result(), batch[0].model_input
        params = tinker.SamplingParams(max_tokens=4, seed=0, stop=[])
        (sampled,) = sampler.sample(prompt, 1, params).result().sequences
        tokens = [*prompt.to_ints(), *map(int, sampled.tokens)]
        inputs = {
            "target_tokens": tinker.TensorData(tokens[1:], "int64"),
            "weights": tinker.TensorData([1.0] * (len(tokens) - 1), "float32"),
        }
        scored = trainer.forward([tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)], "cross_entropy")
        np.testing.assert_allclose(sampled.logprobs, logprobs(scored)[-4:], atol=0.1)

    (plan,) = (record for record in server.log_records() if record["event"] == "memory plan")
    assert plan["base_bytes"] < plan["limit_bytes"] <= cap_bytes + 1

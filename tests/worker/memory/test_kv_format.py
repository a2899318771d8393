"""An FP8 cache stays close to transformers, whatever the size of a model's keys and values."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine.worker.kernels.base_weight import FP8
from tests.tiny import save_tiny_model
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train
from tests.worker.kernels.interpreter import ON_GPU, kernel_rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# On a GPU, rounding to bfloat16 adds as much again.
ERROR = 0.2 if ON_GPU else 0.1
ATTENTION = "model.layers.0.self_attn."


def large_key_bias(tensors):
    """As in Qwen2's first layer, the bias is in the channel that the rotary embedding turns least."""
    tensors[ATTENTION + "k_proj.bias"][-1] = 300
    tensors[ATTENTION + "q_proj.bias"].view(-1, 16)[:, -1] = 2


def rescaled(key_factor, value_factor):
    """The model computes what it did before, but its keys and values leave FP8's range."""

    def change(tensors):
        factors = {"k": key_factor, "q": 1 / key_factor, "v": value_factor, "o": 1 / value_factor}
        for name, factor in factors.items():
            tensors[f"{ATTENTION}{name}_proj.weight"] *= factor

    return change


def save_changed(folder, change):
    model = save_tiny_model(folder, "qwen2", head_dim=16)
    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("make_rig", [Rig, kernel_rig])
@pytest.mark.parametrize(
    ("change", "keeps_fp8"),
    [(large_key_bias, False), (rescaled(2**12, 2**-12), True), (rescaled(2**-12, 2**12), True)],
    ids=["large key bias", "large keys and small values", "small keys and large values"],
)
def test_an_fp8_cache_stays_close_to_transformers(change, keeps_fp8, make_rig, tmp_path, monkeypatch):
    # The check's own random adapter is far too large for weights that were scaled down.
    monkeypatch.setattr("engine.worker.worker.self_check", lambda *_: None)
    model = save_changed(tmp_path / "model", change)
    rig = make_rig(model, tmp_path, kv_cache_dtype="fp8", micro_batch_tokens=128)
    name, spec = rig.tenant(steps=0)
    batch, request = train(name, [40]), sample(None, 20, max_tokens=3)

    scored, sampled = rig.run(batch, request)

    oracle, (completion,) = rig.oracle(name, spec), sampled.completions
    assert np.abs(scored.logprobs - backpropagate(oracle, batch).numpy()).mean() < ERROR
    assert np.abs(completion.logprobs - completion_logprobs(oracle, request.prompt, completion)).mean() < 1.5 * ERROR
    assert gradient_error(rig.gradients(name), oracle) < 3 * ERROR
    assert [layer.keys.dtype == FP8 for layer in rig.worker.cache.layers] == [keeps_fp8, True]

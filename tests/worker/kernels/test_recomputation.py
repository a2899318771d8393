"""What the layers keep for their backward pass, and that making it again changes no bit."""

import numpy as np
import pytest
import torch

from engine.records.training import AdamParams, OptimStep
from engine.worker.memory.activations import Activations
from engine.worker.model.stepwise import KEEP_ALL, Recompute
from tests.worker import bits
from tests.worker.families import save_family
from tests.worker.harness import Rig, train
from tests.worker.kernels.interpreter import kernel_rig


def gradients_by_choice(rig, monkeypatch, choices):
    name, _ = rig.tenant(expert_layout="shared_outer")
    found = []
    for choice in choices:
        monkeypatch.setattr(Activations, "choices", [choice])
        logprobs = rig.do(train(name, [11])).logprobs
        found.append((logprobs, rig.worker.trainer.slots.get(name).gradient.cpu().numpy()))
        rig.do(OptimStep(name, AdamParams(learning_rate=0)))
    return found


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma2", "gpt_oss", "nemotron_h"])
def test_a_repeated_layer_skips_only_what_its_backward_pass_does_not_read(model_type, tmp_path, monkeypatch):
    """Gemma 2's last norm reads the MLP's output, and Nemotron's latent projection reads the experts'."""
    rig = Rig(save_family(tmp_path / "model", model_type), tmp_path)
    choices = [KEEP_ALL, Recompute(1), Recompute(len(rig.worker.model.native.layers))]
    kept, *others = gradients_by_choice(rig, monkeypatch, choices)
    assert np.abs(kept[1]).max() > 0
    for other in others:
        torch.testing.assert_close(other, kept)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernels_drop_what_the_layers_declare_and_give_the_same_bits(tmp_path, monkeypatch):
    narrow = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    rig = kernel_rig(save_family(tmp_path / "model", "qwen3_5_moe_text", **narrow), tmp_path, compile=False)
    last = rig.worker.model.native.layers[-1]
    call, kept_bytes = type(last).__call__, {}

    def measured(layer, x, context, rotation):
        y = call(layer, x, context, rotation)
        if layer is last and len(x) == 11:
            kept_bytes[context.keeps_little] = saved_bytes(y, x)
        return y

    monkeypatch.setattr(type(last), "__call__", measured)
    kept, recomputed = gradients_by_choice(rig, monkeypatch, [KEEP_ALL, Recompute(1)])

    for found, expected in zip(recomputed, kept, strict=True):
        bits.same_bits(found, expected)
    assert kept_bytes[False] - kept_bytes[True] == 11 * last.remade_width * rig.worker.model.device.dtype.itemsize


def saved_bytes(y, x):
    """The size of the tensors that the hand-written functions between `x` and `y` hold, without remaking any."""
    storages, seen, nodes = {}, {None, x.grad_fn}, [y.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            held = (each.data for each in getattr(node, "_raw_saved_tensors", ()))
            storages |= {
                each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held if each is not None
            }
    return sum(storages.values())

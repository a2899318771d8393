"""The residual streams' kernels against float32 on the same inputs, and their bits with each size of block."""

import pytest
import torch
from torch.nn import functional

from engine.worker.device import Device
from engine.worker.kernels.specs import NgramNorms, Norm, StreamMixerSpec
from engine.worker.kernels.torch import streams as plain
from engine.worker.kernels.triton import streams
from engine.worker.kernels.triton.kernels import TritonKernels
from tests.worker.harness import launch_for
from tests.worker.kernels.interpreter import ON_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# A GPU gets Qwen4's sizes. The three numbers of rows take the three sizes of block.
STREAMS, SIZE, RANK, ROW_COUNTS = (4, 2048, 320, (2100, 300, 70)) if ON_GPU else (3, 72, 24, (5, 3, 2))
ROWS, WIDTH = ROW_COUNTS[0], STREAMS * SIZE


def drawn(*shape, std=1.0):
    values = torch.randn(shape) * std
    return values.to("cuda", torch.bfloat16) if ON_GPU else values


def with_gradients(function, inputs, d_outputs):
    """Returns the function's outputs, followed by the gradients of its inputs."""
    leaves = [each.clone().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    d_outputs = [each.to(output.dtype) for each, output in zip(d_outputs, outputs, strict=True)]
    return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, leaves, d_outputs)]


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < (0.01 if ON_GPU else 1e-5) * theirs.norm()


def test_reading_and_adding_to_the_streams_match_float32_and_keep_their_bits_in_any_batch(monkeypatch, tmp_path):
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(streams, "_FEW_ROWS", ROW_COUNTS[2])
        monkeypatch.setattr(streams, "_SOME_ROWS", ROW_COUNTS[1])
    norm = Norm(drawn(WIDTH, std=0.25), 1e-6, 1.0)
    down, gains = (drawn(outputs, WIDTH, std=STREAMS * WIDTH**-0.5) for outputs in (RANK, STREAMS))
    up = drawn(WIDTH, RANK, std=2 * RANK**-0.5)
    kernels = TritonKernels(Device(launch_for("", tmp_path, device="auto").settings), 8, exact=True)
    mixer = kernels.fused_stream_mixer(StreamMixerSpec(STREAMS, norm, down, up, gains))

    def fused(x, y):
        mean, own_gains, x = mixer(x)
        return mean, kernels.add_to_streams(x, y, own_gains)

    def in_float32(x, y):
        units = functional.rms_norm(x.view(ROWS, STREAMS, SIZE), (SIZE,), eps=norm.eps)
        normed = units.flatten(1) * (1 + norm.weight.float())
        gates = (functional.silu(normed @ down.float().T / STREAMS) @ up.float().T).sigmoid()
        own_gains = 2 * (normed @ gains.float().T / STREAMS).sigmoid()
        return (gates * normed).view(ROWS, STREAMS, SIZE).mean(1), plain.add_to_streams(x, y, own_gains)

    # The residual's gradient is small, so that it does not hide the one through the gates.
    inputs, d_outputs = [drawn(ROWS, WIDTH), drawn(ROWS, SIZE)], [drawn(ROWS, SIZE), drawn(ROWS, WIDTH, std=0.1)]
    found = with_gradients(fused, inputs, d_outputs)
    assert_near(found, with_gradients(in_float32, [each.float() for each in inputs], d_outputs))
    for rows in ROW_COUNTS[1:]:
        fewer = with_gradients(fused, [each[-rows:] for each in inputs], [each[-rows:].clone() for each in d_outputs])
        assert [torch.equal(part, whole[-rows:]) for part, whole in zip(fewer, found, strict=True)] == [True] * 4


def test_the_ngrams_gates_and_their_gradients_match_float32():
    torch.manual_seed(0)
    norms = NgramNorms(*(Norm(drawn(WIDTH, std=0.25), 1e-6, 1.0) for _ in range(3)))
    inputs = [drawn(ROWS, WIDTH), drawn(ROWS, WIDTH).float(), drawn(ROWS, SIZE).float()]
    d_outputs = [drawn(ROWS, WIDTH), drawn(ROWS, WIDTH)]
    found = with_gradients(lambda *given: streams.GateNgrams.apply(*given, norms), inputs, d_outputs)
    wide = [each.float() for each in inputs]
    assert_near(found, with_gradients(lambda *given: plain.gate_ngrams(*given, norms), wide, d_outputs))

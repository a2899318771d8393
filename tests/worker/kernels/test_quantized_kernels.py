"""The kernels for quantized weights, in every format: their values, and equal bits however many rows there are."""

import dataclasses

import pytest
import torch

from engine.worker.device import Device
from engine.worker.kernels import quantized
from engine.worker.kernels.triton import quantized_matmul
from engine.worker.kernels.triton.kernels import TritonKernels
from engine.worker.kernels.triton.matmul import grouped_matmul, matmul
from tests.worker import bits
from tests.worker.harness import launch_for, needs_gpu
from tests.worker.kernels.formats import FORMATS, example
from tests.worker.kernels.interpreter import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

WHERE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
ERROR = 5e-3 if ON_GPU else 1e-6


@pytest.fixture
def kernels(tmp_path):
    return TritonKernels(Device(launch_for("", tmp_path, device="auto").settings), 32, exact=True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(WHERE, DTYPE)


def assert_close(found, expected):
    assert (found.float() - expected).norm() < ERROR * expected.norm()


def same_bits(found, expected):
    bits.same_bits(found.float().cpu(), expected.float().cpu())


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_is_rounded_once_and_multiplied_as_its_unpacked_matrix_is(kernels, name):
    """The widths fill no block and no step."""
    values, expected = example(name, (72, 224), device=WHERE)
    weight, x, dy = kernels.base_weight(values), normal(5, 224), normal(5, 72)

    unpacked = weight.dequantized()

    # A scale's two parts in bfloat16 have 16 bits, so a weight that lies that near a tie may go either way.
    assert ((unpacked - expected).abs() <= (2**-8 + 2**-14) * ON_GPU * expected.abs()).all()
    assert weight.tiled.format.scales_sums == ("power-of-two" in name)
    same_bits(weight.matmul(x), matmul(x, unpacked))
    assert_close(weight.transposed_matmul(dy), dy.float() @ expected)
    assert sum(each.nbytes for each in vars(weight.tiled).values() if torch.is_tensor(each)) == values.nbytes


@pytest.mark.parametrize("mixture", ["tail", "act-order", "formats"])
def test_fused_layers_may_differ_in_format_and_in_the_order_of_their_inputs(kernels, mixture):
    (first, upper), (second, lower) = (example(name, (40, 128), device=WHERE) for name in ("int4", "nvfp4"))
    if mixture == "tail":
        second = lower.to(DTYPE)
    if mixture == "act-order":
        order = torch.arange(128, device=WHERE) * 5 % 128
        first, upper = dataclasses.replace(first, order=order), torch.empty_like(upper).index_copy(1, order, upper)
    weight, expected, x, dy = (
        kernels.base_weight(first, second),
        torch.cat([upper, lower]),
        normal(3, 128),
        normal(3, 80),
    )

    assert_close(weight.dequantized(), expected)
    assert_close(weight.matmul(x), x.float() @ expected.T)
    assert_close(weight.transposed_matmul(dy), dy.float() @ expected)


@pytest.mark.parametrize("name", FORMATS if ON_GPU else ["nvfp4", "fp8-block"])
def test_experts_have_the_same_bits_in_every_size_of_tile_and_when_unpacked_in_turn(kernels, name, monkeypatch):
    monkeypatch.setattr(quantized, "_MOST_UNPACKED_EXPERT_WEIGHTS", 4 * 72 * 160)
    values, expected = example(name, (6, 72, 160), device=WHERE)
    x, bias, sources = normal(60, 160), normal(6, 72), torch.arange(200, device=WHERE) * 7 % 60
    weights, experts = kernels.quantized_experts(values, bias), [0] * 40 + [4] * 5
    tiles = torch.tensor([2, 0, 40, 0, 40, 45, 4, 9, 9, 9], device=WHERE)

    in_turn = x.new_empty(45, 72)
    for matrices, own in weights.unpacked_in_turn(tiles):
        grouped_matmul(x, sources, matrices, (None, None), own, 64, in_turn)

    products = (expected[experts] @ x[sources[:45], :, None].float())[..., 0]
    assert_close(in_turn, products)
    for pairs, rows in [(45, 64), (90, 64), (200, 64), (200, 128)]:
        same_bits(quantized_matmul.grouped_matmul(x, sources[:pairs], weights.tiled, None, tiles, rows)[:45], in_turn)
    biased = quantized_matmul.grouped_matmul(x, sources[:45], weights.tiled, bias, tiles, 64)
    assert_close(biased, products + bias[experts])


@needs_gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "tail"), [(4096, 0), (12288, 64)])
def test_few_rows_have_the_bits_that_cublas_gives_many(kernels, name, outputs, tail):
    weight = kernels.base_weight(example(name, (outputs, 4096), device=WHERE)[0], *[normal(tail, 4096)] * bool(tail))
    x = normal(2048, 4096)

    many = weight.matmul(x)

    assert all(kernels.cublas_agrees.values())
    for rows in (1, 9, 17, 33, 128):
        same_bits(weight.matmul(x[:rows]), many[:rows])

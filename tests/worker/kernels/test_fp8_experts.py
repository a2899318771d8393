"""Hopper's kernel for many rows of experts in FP8, against torch and against the kernel that decodes."""

import pytest
import torch

from engine.worker.kernels.base_weight import FP8
from engine.worker.kernels.triton import fp8_experts, matmul
from engine.worker.kernels.triton.sizes import IS_HOPPER
from tests.worker.kernels.interpreter import ON_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ON_GPU and not IS_HOPPER, reason="needs a Hopper, or no GPU")]

WHERE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
# These lie on both sides of each size of tile.
ROWS_BY_EXPERT = [128 + 32, 0, 33, 1, 65, 64]


def tile_table(tile_rows):
    ends = torch.tensor(ROWS_BY_EXPERT).cumsum(0).tolist()
    tiles = [
        (start, min(start + tile_rows, end), expert)
        for expert, (count, end) in enumerate(zip(ROWS_BY_EXPERT, ends, strict=True))
        for start in range(end - count, end, tile_rows)
    ]
    return torch.tensor([len(tiles), *(field for tile in tiles for field in tile), 0, 0, 0], device=WHERE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("gathers", [False, True], ids=["in order", "gathered"])
@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
def test_every_size_of_tile_gives_the_bits_of_decoding_beside_a_row_of_nans(is_backward, gathers):
    torch.manual_seed(0)
    experts, pairs, inputs, outputs = len(ROWS_BY_EXPERT), sum(ROWS_BY_EXPERT), 128, 144
    codes = torch.randint(256, (experts, inputs, outputs) if is_backward else (experts, outputs, inputs))
    stored = codes.to(torch.uint8).view(FP8).float().nan_to_num(0).to(WHERE)
    scales = torch.randint(-12, -8, stored.shape[:2], device=WHERE).float().exp2()
    weights, exact = stored.to(FP8), stored * scales[..., None]
    bias = None if is_backward else torch.randn(experts, outputs, device=WHERE, dtype=DTYPE)
    if is_backward:
        weights, exact = weights.mT, exact.mT
    x = torch.randn(pairs, inputs, device=WHERE, dtype=DTYPE)
    x[ROWS_BY_EXPERT[0] + ROWS_BY_EXPERT[2]] = torch.nan
    sources = torch.randperm(pairs, device=WHERE) if gathers else None
    assert fp8_experts.suits(weights, 128)

    found = fp8_experts.grouped_matmul(x, sources, weights, (scales, bias), tile_table(128))

    by_expert = (x[sources] if gathers else x).float().split(ROWS_BY_EXPERT)
    expected = torch.cat([own @ exact[at].T + (0 if is_backward else bias[at]) for at, own in enumerate(by_expert)])
    torch.testing.assert_close(found.float(), expected, rtol=1e-2, atol=1e-3, equal_nan=True)
    decoded = matmul.grouped_matmul(x, sources, weights, (scales, bias), tile_table(64), 64)
    torch.testing.assert_close(found, decoded, rtol=0, atol=0, equal_nan=True)

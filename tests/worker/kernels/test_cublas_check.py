"""A matmul on which cuBLAS and Triton differ is left to Triton, so that numerics stay exact on any GPU."""

import math

import pytest
import torch

from engine.worker.device import Device
from engine.worker.kernels.triton import cublas_check
from engine.worker.kernels.triton.kernels import TritonKernels
from engine.worker.kernels.triton.matmul import UnsplitWeight, matmul
from tests.tiny import save_tiny_model
from tests.worker import bits
from tests.worker.harness import launch_for, needs_gpu
from tests.worker.kernels.interpreter import kernel_rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def stand_in_for_cublas(monkeypatch, name, splits):
    """Triton takes cuBLAS's place, and adds in another order if `splits(name, weight's shape, rows)`."""

    def stand_in(weight, x):
        values = weight._values if name == "matmul" else weight._values.T
        if len(x) > weight.most_rows and splits(name, weight._values.shape, len(x)):
            return matmul(x / 3, values) + matmul(x - x / 3, values)
        return matmul(x, values, weight._dtype)

    monkeypatch.setattr(UnsplitWeight, name, stand_in)


@pytest.mark.parametrize("faulty", ["matmul", "transposed_matmul"])
def test_only_the_shape_that_differs_at_some_number_of_rows_is_left_to_triton(tmp_path, monkeypatch, faulty):
    device = Device(launch_for("", tmp_path, device="auto").settings)
    kernels = TritonKernels(device, 32, exact=True)
    kernels._checks_cublas, kernels._most_unsplit_rows = True, 128
    monkeypatch.setattr(cublas_check, "_ROW_COUNTS", (200, 512))
    for name in ("matmul", "transposed_matmul"):
        stand_in_for_cublas(monkeypatch, name, lambda *case: case == (faulty, (64, 32), 512))

    values = [torch.randn(outputs, 32, device=device.where, dtype=device.dtype) for outputs in (32, 64, 64)]

    assert [kernels.base_weight(each).most_rows for each in values] == [128, math.inf, math.inf]


@pytest.mark.gpu
@needs_gpu
def test_the_default_starts_and_is_exact_where_cublas_differs_on_the_head(tmp_path, monkeypatch):
    stand_in_for_cublas(monkeypatch, "matmul", lambda _, shape, __: shape[0] == 1024)
    rig = kernel_rig(save_tiny_model(tmp_path / "model", "qwen3", vocab_size=1024), tmp_path)

    assert rig.worker.model.is_exact
    bits.check_sampled_trained_and_scored_agree(rig, rig.tenant(), 300, 20, 2)

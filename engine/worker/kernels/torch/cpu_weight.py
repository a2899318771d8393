"""A float32 weight's products on a CPU. For the few rows of a decoding step, BLAS spends half its time repacking."""

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import DenseWeight

_LEAST_ELEMENTS = 1 << 16  # below it, the call costs more than it saves
_SUBNORMAL_ERROR = 2.0**-25  # the most that float16 rounds its smallest numbers by


def suits_onednn(values: Tensor) -> bool:
    is_large = values.numel() >= _LEAST_ELEMENTS
    return values.is_cpu and values.dtype == torch.float32 and is_large and torch.backends.mkldnn.is_available()


class CpuWeight(DenseWeight):
    def __init__(self, values: Tensor, keeps_packed: bool) -> None:
        """With `keeps_packed` it holds a copy in float16, which FBGEMM reads twice as fast and sums in float32."""
        super().__init__(values)
        packs = keeps_packed and torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_float16(values)
        self._packed = torch.ops.quantized.linear_prepack_fp16(values.detach(), None) if packs else None
        self._base_address = values.data_ptr()  # a fully fine-tuned model may stand in for `values`

    def product(self, x: Tensor) -> Tensor:
        if self._packed is None or self._values.data_ptr() != self._base_address:
            return _linear(x, self._values)
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return y

    def transposed_product(self, dy: Tensor) -> Tensor:
        return _linear(dy, self._values.T)


def _fits_float16(values: Tensor) -> bool:
    """Weights that were published in 16 bits do."""
    return bool(values.half().float().sub_(values).abs_().max() <= _SUBNORMAL_ERROR)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return y

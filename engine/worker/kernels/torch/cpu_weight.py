"""Matmuls with a float32 weight on a CPU, through oneDNN or FBGEMM.

For the few rows of a decoding step, BLAS would spend half of its time repacking the weight.
"""

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import DenseWeight

# For a smaller weight, the call costs more than it saves.
_LEAST_ELEMENTS = 1 << 16
# float16 rounds its smallest numbers by at most this much.
_SUBNORMAL_ERROR = 2.0**-25


def suits_onednn(values: Tensor) -> bool:
    is_large = values.numel() >= _LEAST_ELEMENTS
    return values.is_cpu and values.dtype == torch.float32 and is_large and torch.backends.mkldnn.is_available()


class CpuWeight(DenseWeight):
    def __init__(self, values: Tensor, keeps_packed: bool) -> None:
        """Wraps `values`. `keeps_packed` adds a float16 copy, which FBGEMM reads twice as fast and sums in float32."""
        super().__init__(values)
        packs = keeps_packed and torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_float16(values)
        self._packed = torch.ops.quantized.linear_prepack_fp16(values.detach(), None) if packs else None
        # A fully fine-tuned model may later replace the data of `values`, and the packed copy then does not apply.
        self._base_address = values.data_ptr()

    def matmul(self, x: Tensor) -> Tensor:
        if self._packed is None or self._values.data_ptr() != self._base_address:
            return _linear(x, self._values)
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return y

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return _linear(dy, self._values.T)


def _fits_float16(values: Tensor) -> bool:
    """Returns whether float16 holds these values, as it does for weights that were published in 16 bits."""
    return bool(values.half().float().sub_(values).abs_().max() <= _SUBNORMAL_ERROR)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return y

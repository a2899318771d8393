"""A float32 weight's products by oneDNN. For the few rows of a decoding step, BLAS spends half its time repacking."""

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import DenseWeight

_LEAST_ELEMENTS = 1 << 16  # below it, the call costs more than it saves
_TYPICAL_ROWS = 32


def suits_onednn(values: Tensor) -> bool:
    is_large = values.numel() >= _LEAST_ELEMENTS
    return values.is_cpu and values.dtype == torch.float32 and is_large and torch.backends.mkldnn.is_available()


class CpuWeight(DenseWeight):
    def __init__(self, values: Tensor, keeps_packed: bool) -> None:
        """With `keeps_packed` it holds a second copy, in oneDNN's own layout."""
        super().__init__(values)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(values, _TYPICAL_ROWS) if keeps_packed else None
        self._base_address = values.data_ptr()  # a fully fine-tuned model may stand in for `values`

    def product(self, x: Tensor) -> Tensor:
        is_base = self._values.data_ptr() == self._base_address
        return _linear(x, self._packed if is_base and self._packed is not None else self._values)

    def transposed_product(self, dy: Tensor) -> Tensor:
        return _linear(dy, self._values.T)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return y

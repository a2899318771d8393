"""RMSNorm, computed in float32."""

from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.specs import Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight.float()
    return functional.rms_norm(x.float(), x.shape[-1:], weight, norm.eps).to(x.dtype)

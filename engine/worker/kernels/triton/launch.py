"""Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it still runs.

A decoding step is hundreds of kernels of a few microseconds each, so the gaps between them count.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_IS_SUPPORTED = tl.constexpr(torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0))


def launched_early(kernel: Any) -> Any:
    """For a kernel whose first statement is `await_inputs()`."""
    return triton.heuristics({"launch_pdl": lambda _: _IS_SUPPORTED.value})(kernel)


@triton.jit
def await_inputs() -> None:
    if _IS_SUPPORTED:
        gdc_wait()
        gdc_launch_dependents()

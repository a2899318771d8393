"""Programmatic dependent launch: from Hopper on, a kernel starts while those before it still run.

A decoding step is hundreds of kernels of a few microseconds each, so the gaps between them count. Until it has called
`await_inputs`, a kernel writes nothing and reads only weights and tables. Those are safe, since a copy or one of
torch's kernels, which wait for everything before them, always follows their last change. `shrink_beside` is the one
exception, and says why it may be.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_IS_SUPPORTED = tl.constexpr(torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0))
_IS_HOPPER = tl.constexpr(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9)
_LINE_BYTES = tl.constexpr(128)
_THREADS = tl.constexpr(128)
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")
_AWAIT_PRODUCTS = tl.constexpr("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;")


def launched_early(kernel: Any) -> Any:
    """At least one of its programs must call `await_inputs`, since the next kernel waits for this one alone."""
    return triton.heuristics({"launch_pdl": lambda _: _IS_SUPPORTED.value})(kernel)


@triton.jit
def launch_next() -> None:
    if _IS_SUPPORTED:
        gdc_launch_dependents()


@triton.jit
def await_inputs() -> None:
    """Then launches the next kernel, unless `launch_next` has done so."""
    if _IS_SUPPORTED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_lines(pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Into the L2 cache, without waiting for them."""
    if _IS_SUPPORTED:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointers.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def prefetch(first: tl.tensor, stride: tl.tensor, rows: tl.tensor, width: tl.tensor) -> None:
    """A block of a matrix."""
    if _IS_SUPPORTED:
        line: tl.constexpr = 8 * _LINE_BYTES // first.dtype.element_ty.primitive_bitwidth
        per_row = tl.cdiv(width, line)
        for at in range(0, rows * per_row, _THREADS):
            lines = at + tl.arange(0, _THREADS)
            prefetch_lines(first + lines // per_row * stride + lines % per_row * line, lines < rows * per_row)


@triton.jit
def await_products() -> None:
    """Must follow a loop's `dot` whose left operand is made from loaded values.

    Or Triton's next iteration may overwrite it while a Hopper's tensor cores still read it (triton-lang/triton#9433).
    """
    if _IS_HOPPER:
        tl.inline_asm_elementwise(_AWAIT_PRODUCTS, "=r", [], tl.int32, False, 1)

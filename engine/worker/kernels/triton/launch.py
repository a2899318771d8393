"""Programmatic dependent launch: from Hopper on, a kernel starts while those before it still run.

A decoding step is hundreds of kernels of a few microseconds each, so the gaps between them count. Until it has called
`await_inputs`, a kernel writes nothing and reads only weights, tables and what earlier forward passes have left. Those
are safe to read, because their last change is always followed by a copy or by one of torch's kernels, and these wait
for everything before them.
The exceptions are `shrink_overlapped`, `flash.forward` and the kernels that run beside `accumulate`. The docstrings of
those three say why that is safe.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine.worker.kernels.triton.sizes import IS_HOPPER

_IS_SUPPORTED = tl.constexpr(torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0))
_IS_HOPPER = tl.constexpr(IS_HOPPER)
_LINE_BYTES = tl.constexpr(128)
_THREADS = tl.constexpr(128)
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")
_PREFETCH_RUN = tl.constexpr("""{
    .reg .pred p;
    mov.u32 $0, %tid.x;
    setp.eq.u32 p, $0, 0;
    setp.ne.and.u32 p, $2, 0, p;
    @p cp.async.bulk.prefetch.L2.global [$1], $2;
}""")
_AWAIT_MATMULS = tl.constexpr("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;")


def launched_early(kernel: Any) -> Any:
    """Lets a kernel start before the previous one ends.

    At least one of its programs must call `await_inputs`, because the next kernel waits for this one alone.
    """
    return triton.heuristics({"launch_pdl": lambda _: _IS_SUPPORTED.value})(kernel)


def launched_early_without(argument: str) -> Any:
    """Returns a decorator that does what `launched_early` does, but only for launches in which that argument is None.

    In a backward pass, a kernel that streams rows through the L1 cache is slower if it starts beside LoRA's kernels,
    which have most of that cache set aside as shared memory.
    """
    return triton.heuristics({"launch_pdl": lambda given: _IS_SUPPORTED.value and given[argument] is None})


def launched_early_if(is_wanted: bool) -> dict[str, bool]:
    """Returns the launch option that does what `launched_early` does, for a kernel whose caller decides each time."""
    return {"launch_pdl": _IS_SUPPORTED.value and is_wanted}


@triton.jit
def launch_next() -> None:
    """Lets the next kernel start."""
    if _IS_SUPPORTED:
        gdc_launch_dependents()


@triton.jit
def await_inputs() -> None:
    """Waits for the previous kernel's results, then lets the next kernel start if `launch_next` has not."""
    if _IS_SUPPORTED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_lines(pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Fetches cache lines into the L2 cache, without waiting for them."""
    if _IS_SUPPORTED:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointers.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def prefetch(first: tl.tensor, stride: tl.tensor, rows: tl.tensor, width: tl.tensor) -> None:
    """Fetches a block of a matrix into the L2 cache."""
    if _IS_SUPPORTED:
        line: tl.constexpr = 8 * _LINE_BYTES // first.dtype.element_ty.primitive_bitwidth
        per_row = tl.cdiv(width, line)
        for at in range(0, rows * per_row, _THREADS):
            lines = at + tl.arange(0, _THREADS)
            prefetch_lines(first + lines // per_row * stride + lines % per_row * line, lines < rows * per_row)


@triton.jit
def prefetch_run(first: tl.tensor, count: tl.tensor) -> None:
    """Fetches consecutive elements into the L2 cache. They must start and end on multiples of 16 bytes."""
    if _IS_SUPPORTED:
        size = tl.cast(count * (first.dtype.element_ty.primitive_bitwidth // 8), tl.int32)
        tl.inline_asm_elementwise(_PREFETCH_RUN, "=r,l,r", [first.to(tl.int64), size], tl.int32, False, 1)


@triton.jit
def prefetch_tile(
    first: tl.tensor, stride: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Does `prefetch` for `rows` of a tile of 16-bit values. It has no loop, so a loop around it is still pipelined."""
    if _IS_SUPPORTED:
        piece: tl.constexpr = _LINE_BYTES // 4
        per_row: tl.constexpr = (WIDTH + piece - 1) // piece
        pieces = tl.arange(0, ROWS * per_row)
        prefetch_lines(first + pieces // per_row * stride + pieces % per_row * piece, pieces < rows * per_row)


@triton.jit
def await_matmuls() -> None:
    """Waits for the tensor cores. It must follow a loop's `dot` whose left operand is made from loaded values.

    Otherwise Triton's next iteration may overwrite that operand while a Hopper's tensor cores still read it
    (triton-lang/triton#9433).
    """
    if _IS_HOPPER:
        tl.inline_asm_elementwise(_AWAIT_MATMULS, "=r", [], tl.int32, False, 1)

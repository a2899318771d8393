"""The fields of the two counted tables that recurrent kernels read, which `recurrence` builds.

`chunks` has a row for each chunk of CHUNK_TOKENS positions that the batch touches, and `spans` has a row for each span.
Each function takes a pointer to one such row.
"""

import triton
import triton.language as tl

CHUNK_FIELDS = tl.constexpr(7)
SPAN_FIELDS = tl.constexpr(6)


@triton.jit
def chunk_row(chunk: tl.tensor) -> tl.tensor:
    """Returns the row of the batch that the chunk's first position has, or would have if the batch brought it."""
    return tl.load(chunk)


@triton.jit
def chunk_first_new(chunk: tl.tensor) -> tl.tensor:
    """Returns the first index in the chunk that this batch brings. It is negative after a span's first chunk."""
    return tl.load(chunk + 1)


@triton.jit
def chunk_length(chunk: tl.tensor) -> tl.tensor:
    return tl.load(chunk + 2)


@triton.jit
def chunk_position(chunk: tl.tensor) -> tl.tensor:
    """Returns the position in its sequence at which the chunk starts."""
    return tl.load(chunk + 3)


@triton.jit
def chunk_earlier(chunk: tl.tensor) -> tl.tensor:
    """Returns where earlier inputs are: the address of the sequence's state, or else the parent span's end row."""
    return tl.load(chunk + 4)


@triton.jit
def chunk_first_successor(chunk: tl.tensor) -> tl.tensor:
    """Returns where the chunks that continue this one start in the table of successors."""
    return tl.load(chunk + 5)


@triton.jit
def chunk_successors_end(chunk: tl.tensor) -> tl.tensor:
    return tl.load(chunk + 6)


@triton.jit
def span_first_chunk(span: tl.tensor) -> tl.tensor:
    return tl.load(span)


@triton.jit
def span_chunks_end(span: tl.tensor) -> tl.tensor:
    return tl.load(span + 1)


@triton.jit
def span_source(span: tl.tensor) -> tl.tensor:
    """Returns the address of the state that the span starts from, or 0 if it starts from zeros."""
    return tl.load(span + 2)


@triton.jit
def span_target(span: tl.tensor) -> tl.tensor:
    """Returns the address for the span's last state, or 0 if that is not kept."""
    return tl.load(span + 3)


@triton.jit
def span_first_child(span: tl.tensor) -> tl.tensor:
    """Returns where the span's children start in the table of children."""
    return tl.load(span + 4)


@triton.jit
def span_children_end(span: tl.tensor) -> tl.tensor:
    return tl.load(span + 5)

"""Turns the SDK's tensors, which are dense or in compressed sparse rows (CSR), into checked arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.api.common.bodies import brief
from engine.api.common.checks import check_elements
from engine.api.tinker.protobuf import messages
from engine.records.base import Array
from engine.records.errors import UserError

_LONGEST = 2**31
_DTYPES: dict[int, np.dtype[Any]] = {
    messages.DTYPE_FLOAT32: np.dtype("<f4"),
    messages.DTYPE_INT64: np.dtype("<i8"),
    messages.DTYPE_INT32: np.dtype("<i4"),
}


def from_protobuf(tensor: Any, field: str) -> Array:
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise UserError(f"{field} must be float32 or int64")
    if not tensor.HasField("sparse_csr"):
        return dense(_numbers(tensor.dense, dtype, field), tensor.shape, field)
    sparse = tensor.sparse_csr
    index = _DTYPES[messages.DTYPE_INT64]
    values = _numbers(sparse.values, dtype, field)
    row_starts, columns = _numbers(sparse.crow_indices, index, field), _numbers(sparse.col_indices, index, field)
    check_sparse(values, row_starts, columns, tensor.shape, field)
    check_elements(math.prod(tensor.shape), field)
    table = np.zeros(tuple(tensor.shape), dtype)
    table[_rows(row_starts), columns] = values
    return table


def dense(values: Array, shape: Sequence[int], field: str) -> Array:
    """Returns the values in the given shape. An empty shape means a flat tensor."""
    if not shape:
        return values
    if len(shape) > 2 or min(shape) < 0 or max(shape) > _LONGEST or math.prod(shape) != values.size:
        raise UserError(
            f"{field} has {values.size} values and the shape {brief(list(shape))}; "
            "the shape must fit them, in one or two dimensions"
        )
    return values.reshape(tuple(shape))


def check_sparse(values: Array, row_starts: Array, columns: Array, shape: Sequence[int], field: str) -> None:
    if len(shape) != 2 or min(shape) < 0 or max(shape) > _LONGEST:
        raise UserError(f"{field} is sparse, so it needs a shape of two dimensions, not {brief(list(shape))}")
    height, width = shape
    if (
        len(row_starts) != height + 1
        or row_starts[0] != 0
        or not row_starts[-1] == len(columns) == len(values)
        or (row_starts[1:] < row_starts[:-1]).any()
        or ((columns < 0) | (columns >= width)).any()
    ):
        raise UserError(f"{field} has sparse indices that do not fit its values and its shape {[height, width]}")
    if (np.diff(np.sort(_rows(row_starts) * width + columns)) == 0).any():
        raise UserError(f"{field} is sparse and lists an element twice")


def listed_elements(row_starts: Array, width: int) -> Array:
    """Returns a mask of shape [rows, width] that marks where a CSR tensor's entries lie if each row is left-aligned."""
    mask: Array = np.arange(width) < np.diff(row_starts)[:, None]
    return mask


def _rows(row_starts: Array) -> Array:
    """Returns the row of each entry of a CSR tensor."""
    return np.repeat(np.arange(len(row_starts) - 1), np.diff(row_starts))


def _numbers(data: bytes, dtype: np.dtype[Any], field: str) -> Array:
    if len(data) % dtype.itemsize:
        raise UserError(f"{field} has {len(data)} bytes, which is not a whole number of {dtype.name} values")
    return np.frombuffer(data, dtype)

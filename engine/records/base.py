"""All records are frozen, are tagged with their class name, and encode to msgpack.

Journals and results are stored in this encoding, so class and field names are part of the stored format. So are
defaults: a field that has its default is left out, and changing that default would change what was stored.
"""

from functools import cache
from typing import Any, TypeAlias

import msgspec
import numpy as np

Array: TypeAlias = np.ndarray

_ARRAY_CODE = 1


class Record(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


def _pack_array(array: Array) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(_ARRAY_CODE, msgspec.msgpack.encode((array.dtype.str, array.shape, array.tobytes())))


def _unpack_array(_code: int, packed: memoryview) -> Array:
    dtype, shape, data = msgspec.msgpack.decode(packed, type=tuple[str, list[int], bytearray])
    return np.frombuffer(data, dtype).reshape(shape)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_array)


def encode(record: Record) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=_pack_array)


def decode(data: bytes, kind: Any) -> Any:
    """Returns the record that `data` encodes. `kind` is a record class, or a union of them."""
    return _decoder(kind).decode(data)

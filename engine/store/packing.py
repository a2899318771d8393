"""Packing compresses the requests and results of small steps, which a fast server stores by the hundred each second.

They are mostly arrays of 4-byte numbers. Once each number's bytes are dealt out to four planes, the high bytes of token
ids form runs, and targets and losses repeat the tokens and logprobs. A step then takes under a third of its size.
"""

import numpy as np
import zstandard

# A shorter record gains too little. A longer one is rare, as it takes the device a while, and would hold the loop up.
_PACKED_BYTES = range(1 << 10, 1 << 19)
_PLANES = 4


def pack(encoded: bytes) -> bytes:
    """Returns a msgpack record in the form in which it is stored."""
    if len(encoded) not in _PACKED_BYTES:
        return encoded
    flat = np.frombuffer(encoded, np.uint8)
    return zstandard.compress(b"".join(flat[plane::_PLANES].tobytes() for plane in range(_PLANES)), level=1)


def unpack(stored: bytes) -> bytes:
    # An unpacked record is a msgpack map, which never begins like a Zstandard frame.
    if not stored.startswith(zstandard.FRAME_HEADER):
        return stored
    planes = np.frombuffer(zstandard.decompress(stored), np.uint8)
    flat = np.empty_like(planes)
    start = 0
    for plane in range(_PLANES):
        end = start + len(flat[plane::_PLANES])
        flat[plane::_PLANES] = planes[start:end]
        start = end
    return flat.tobytes()

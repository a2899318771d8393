"""Finds the bytes that one token adds to a text.

Plain decoding does not give them: it may drop a leading space, or garble a character that spans several tokens.
"""

import re
from collections.abc import Callable

from tokenizers.pre_tokenizers import ByteLevel

# Byte-level vocabularies write a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = {symbol: ord(symbol) for symbol in ByteLevel.alphabet() if ord(symbol) < 256}
_BYTE_OF = _PRINTABLE | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE.values())))
}


def token_bytes(decode: Callable[[list[int]], str], piece_of: Callable[[int], str | None], token: int) -> bytes:
    """Returns a token's bytes, which may be part of a character. `piece_of` gives its entry in the vocabulary."""
    alone = decode([token])
    if "\ufffd" not in alone:
        # The token is decoded after another one, because a tokenizer may drop the space that starts a text.
        return (decode([token, token])[len(alone) :] or alone).encode()
    piece = piece_of(token) or ""
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(fallback[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else alone.encode()

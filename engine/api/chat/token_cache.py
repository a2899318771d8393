"""Remembers the tokens of recent prompts piece by piece, so that a conversation's next call tokenizes only what is new.

A tokenizer first splits a text at its added tokens, and encodes each part on its own. So a prompt that is cut right
before such tokens has, piece after piece, the tokens that it has as a whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from itertools import pairwise

import xxhash
from tokenizers import Tokenizer as FastTokenizer

_MOST_BYTES = 64 << 20
# This is about what a piece's key and its place in the cache take.
_ENTRY_BYTES = 300
# Chat markers have one of these forms. A pattern that listed a thousand reserved tokens would be slow on a web page.
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{1,40}\]")


class TokenCache:
    """The least recently used pieces go first. Threads may share the cache."""

    def __init__(self, tokenizer: FastTokenizer, most_bytes: int = _MOST_BYTES) -> None:
        self._tokenizer = tokenizer
        self._markers = _safe_markers(tokenizer)
        self._room_bytes = most_bytes
        # The key has the user, or the time of a reply would tell whether somebody else has sent a text.
        self._pieces = OrderedDict[tuple[str, bytes], bytes]()
        self._lock = threading.Lock()

    def encode(self, user: str, text: str) -> "array[int]":
        """Returns the text's tokens, without any that the tokenizer would put around them."""
        cuts = [found.start() for found in _MARKER.finditer(text) if found[0] in self._markers]
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        keys = [(user, xxhash.xxh3_128_digest(piece.encode())) for piece in pieces]
        with self._lock:
            tokens = {key: self._pieces[key] for key in keys if key in self._pieces}
        new = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in tokens}
        encodings = self._tokenizer.encode_batch_fast(list(new.values()), add_special_tokens=False)
        tokens |= {key: array("i", encoding.ids).tobytes() for key, encoding in zip(new, encodings, strict=True)}
        self._remember(tokens)
        return array("i", b"".join(tokens[key] for key in keys))

    def _remember(self, tokens: dict[tuple[str, bytes], bytes]) -> None:
        with self._lock:
            for key, encoded in tokens.items():
                if self._pieces.pop(key, None) is None:
                    self._room_bytes -= _ENTRY_BYTES + len(encoded)
                self._pieces[key] = encoded
            while self._room_bytes < 0:
                self._room_bytes += _ENTRY_BYTES + len(self._pieces.popitem(last=False)[1])


def _safe_markers(tokenizer: FastTokenizer) -> frozenset[str]:
    """Returns the added tokens before which the tokenizer always splits, whatever text precedes them."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.lstrip or token.single_word for token in added):
        return frozenset()
    # An added token that has a marker's first character inside it could reach across the cut.
    inner = {character for token in added for character in token.content[1:]}
    return frozenset(token.content for token in added if not token.normalized and token.content[:1] not in inner)

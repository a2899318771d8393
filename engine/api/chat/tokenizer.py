"""Turns text into a base model's tokens and back."""

import secrets
from collections.abc import Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

from tokenizers import Tokenizer as FastTokenizer
from tokenizers import normalizers, pre_tokenizers

from engine.api.chat.token_cache import TokenCache
from engine.base_model.token_bytes import token_bytes
from engine.records.errors import ContextLengthError
from engine.records.images import Images

# This bounds the average. Longer text cannot fit the context, and is not worth tokenizing.
_MAX_CHARACTERS_PER_TOKEN = 32

# Digits pass through a template's filters unchanged, and no text has these by chance.
_ESCAPE = str(10**23 + secrets.randbelow(10**23))


def escape(special_token: str) -> str:
    """Returns a spelling of a special token that the tokenizer encodes as the token's plain characters."""
    return special_token[0] + _ESCAPE + special_token[1:]


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


def _drop_escapes(tokenizer: FastTokenizer) -> None:
    """Adds a step that removes escapes, right after the one that looks for special tokens."""
    if any(token.special and token.normalized for token in tokenizer.get_added_tokens_decoder().values()):
        steps = [pre_tokenizers.Split(_ESCAPE, "removed"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    else:
        steps = [normalizers.Replace(_ESCAPE, ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])


class Truncation(NamedTuple):
    length: int
    # Tokens are cut off on this side.
    side: Literal["left", "right"]

    def keeps(self, units_per_token: int = 1) -> slice:
        size = self.length * units_per_token
        return slice(-size, None) if self.side == "left" else slice(size)


class Prompt(NamedTuple):
    ids: Sequence[int]
    # This is the text as the client wrote it, if offsets were asked for and the ids cover all of it.
    text: str | None = None
    # These are the tokens' offsets in `text`.
    offsets: list[int] | None = None
    images: Images | None = None


class Tokenizer:
    def __init__(self, tokenizer: FastTokenizer) -> None:
        self._tokenizer = tokenizer
        _drop_escapes(tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._token_cache = TokenCache(tokenizer)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {described.content: token for token, described in added.items()}
        self.special_ids = frozenset(token for token, described in added.items() if described.special)
        decode = partial(self.decode, skip_special_tokens=False)
        self.bytes_of = cache(partial(token_bytes, decode, self._tokenizer.id_to_token))
        self.text_of = cache(self._text_of)

    def prompt(
        self,
        given: str | list[int],
        context_length: int,
        truncation: Truncation | None,
        *,
        add_special_tokens: bool,
        with_offsets: bool = False,
        user: str | None = None,
    ) -> Prompt:
        """Returns a text or its tokens as a prompt. With a `user`, what they have sent lately is not encoded again."""
        if not isinstance(given, str):
            return Prompt(given[truncation.keeps()] if truncation else given)
        text = given[truncation.keeps(_MAX_CHARACTERS_PER_TOKEN)] if truncation else given
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * context_length:
            raise ContextLengthError(f"the prompt has {len(text):,} characters, which is too many", context_length)
        if user is not None and not (truncation or add_special_tokens or with_offsets):
            return Prompt(self._token_cache.encode(user, text))
        # Unlike `encode`, the batch forms let other threads run.
        encode = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        [encoding] = encode([text], add_special_tokens=add_special_tokens)
        if truncation and (len(encoding.ids) > truncation.length or text != given):
            return Prompt(encoding.ids[truncation.keeps()])
        if not with_offsets:
            return Prompt(encoding.ids)
        offsets = []
        reached = 0
        for start, end in encoding.offsets:
            # A span may leave out its token's leading space, and that of an added special token is empty.
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return Prompt(encoding.ids, text, offsets)

    def count(self, text: str) -> int:
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=False)
        return len(encoding.ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens)
        return text

    def _text_of(self, token: int) -> str:
        """Returns the token's text if it consists of whole characters, and otherwise an empty string."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return ""

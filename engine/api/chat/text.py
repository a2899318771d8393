"""Decodes a sample's text from its tokens' bytes as they arrive. What has been given out is never taken back."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.api.chat.tokenizer import Prompt, Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")
# A character has at most this many bytes, and so spans at most this many tokens.
_LONGEST_CHARACTER = 4


class Piece(NamedTuple):
    """The text of one token, or a part of it."""

    text: str
    is_special: bool = False


_NOTHING = Piece("")


def joined(pieces: Iterable[Piece], *, skip_special_tokens: bool) -> str:
    return "".join(piece.text for piece in pieces if not (skip_special_tokens and piece.is_special))


class Detokenizer:
    """Holds back half a character, which may have begun in the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._decoder = _Decoder("replace")
        self._decoder.decode(b"".join(map(tokenizer.bytes_of, prompt[-_LONGEST_CHARACTER:])))
        self._is_within_character = bool(self._decoder.getstate()[0])
        self._length = 0
        # Each token has the offset of the character that it starts in.
        self.offsets: list[int] = []

    def add(self, token: int) -> tuple[Piece, Piece]:
        """Returns the replacement for any character that the token shows to be broken, and the token's own text."""
        is_special = token in self._tokenizer.special_ids
        if not self._is_within_character and (text := self._tokenizer.text_of(token)):
            # Nearly all tokens are whole characters, and need no decoder.
            self.offsets.append(self._length)
            return _NOTHING, self._counted(text, is_special)
        data = self._tokenizer.bytes_of(token)
        continues_character = not data or data[0] >> 6 == 0b10
        broken = _NOTHING if continues_character else self.flush()
        self.offsets.append(self._length)
        own = self._counted(self._decoder.decode(data), is_special)
        self._is_within_character = bool(self._decoder.getstate()[0])
        return broken, own

    def flush(self) -> Piece:
        return self._counted(self._decoder.decode(b"", final=True), False)

    def _counted(self, text: str, is_special: bool) -> Piece:
        if not (is_special and self._skip_special_tokens):
            self._length += len(text)
        return Piece(text, is_special)


class StopCut:
    """Ends a text at its first stop string, and holds back what may turn into one. Special tokens can be part of it."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held: list[Piece] = []
        self.stop_string: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, piece: Piece) -> list[Piece]:
        if self.has_stopped or not piece.text:
            return []
        if not self._stops:
            return [piece]
        self._held.append(piece)
        text = joined(self._held, skip_special_tokens=False)
        if found := [(start, start + len(stop)) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, end = min(found)
            self.stop_string = text[start:end]
            released = self._release(end if self._include_stop else start)
            self._held = []
            return released
        return self._release(next((at for at in range(len(text)) if self._may_stop(text[at:])), len(text)))

    def flush(self) -> list[Piece]:
        held, self._held = self._held, []
        return held

    def is_completed_by(self, piece: Piece) -> bool:
        text = joined([*self._held, piece], skip_special_tokens=False)
        return any(stop in text for stop in self._stops)

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _release(self, length: int) -> list[Piece]:
        released = []
        while length:
            text, is_special = self._held[0]
            if is_special and len(text) > length and not self.has_stopped:
                # A special token stays whole, so that a reader can recognise it.
                break
            del self._held[0]
            released.append(Piece(text[:length], is_special))
            if len(text) > length:
                self._held.insert(0, Piece(text[length:], is_special))
            length -= len(released[-1].text)
        return released


class TextStream:
    """One sample's text. With `include_stop`, it has the stop string or the stop token that ended it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        *,
        skip_special_tokens: bool,
        include_stop: bool,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)
        self._cut = StopCut(stops, include_stop=include_stop)
        self._include_stop = include_stop
        self.offsets = self._detokenizer.offsets

    @property
    def has_stopped(self) -> bool:
        return self._cut.has_stopped

    @property
    def stop_string(self) -> str | None:
        return self._cut.stop_string

    def add(self, tokens: Sequence[int], stop_reason: str | None) -> list[Piece]:
        pieces = []
        for count, token in enumerate(tokens, 1):
            broken, own = self._detokenizer.add(token)
            if broken.text:
                pieces += self._cut.add(broken)
            # A last token that completes no stop string is a stop token.
            is_stop_token = stop_reason == "stop" and count == len(tokens) and not self._cut.is_completed_by(own)
            if self._include_stop or not is_stop_token:
                pieces += self._cut.add(own)
        if stop_reason is not None:
            pieces += self._cut.add(self._detokenizer.flush()) + self._cut.flush()
        return pieces


def echo_of(prompt: Prompt, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> tuple[str, list[int]]:
    """Returns the prompt's text, and each token's offset in it."""
    if prompt.text is not None and prompt.offsets is not None:
        return prompt.text, prompt.offsets
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=skip_special_tokens)
    pieces = [piece for token in prompt.ids for piece in detokenizer.add(token)]
    text = joined(pieces, skip_special_tokens=skip_special_tokens)
    # A tokenizer may have added the space that starts the text, and then drops it again.
    decoded = tokenizer.decode(prompt.ids, skip_special_tokens=skip_special_tokens)
    if len(text) - len(text.lstrip(" ")) > len(decoded) - len(decoded.lstrip(" ")):
        return text[1:], [max(offset - 1, 0) for offset in detokenizer.offsets]
    return text, detokenizer.offsets

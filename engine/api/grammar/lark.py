"""Writes a grammar in llguidance's dialect of Lark. Every method returns an expression to use in further rules."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from engine.records.errors import UserError

MAX_CHARACTERS = 1 << 20
SPACE = r"/[ \n]{1,4}/?"
ANY_TEXT = "/(?s:.*)/"

# With free whitespace, a model can go on writing it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Or else a mask looks ahead through all the text that is forced, which a short pattern can make seconds long.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Grammar(NamedTuple):
    lark: str
    schemas: list[tuple[str, str]]  # each that it holds as a grammar by itself, after the field that it came from


class Lark:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []
        self._schemas: list[tuple[str, str]] = []
        self._characters = 0

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([_OPTIONS, f"start: {start}", *self._rules]), self._schemas)

    def json(self, schema: dict[str, Any], field: str, *, is_strict: bool = True) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over."""
        body = f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': not is_strict}}, ensure_ascii=False)}"
        self._schemas.append((field, f"start: {body}"))
        return self.rule(body)

    def markers(self, *texts: str) -> str:
        """Each is the tokenizer's own token for it, if it has one."""
        return " ".join(
            f"<[{self._added_tokens[text]}]>" if text in self._added_tokens else literal(text) for text in texts
        )

    def text_without(self, marker: str) -> str:
        return self.terminal(f"/(?s:.+)/ & ~/(?s:.*){_pattern(marker)}(?s:.*)/") + "?"

    def text_through(self, marker: str) -> str:
        if marker in self._added_tokens:
            return f"{self.text_without(marker)} {self.markers(marker)}"
        return self._add(f"rule_{len(self._rules)}", f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def rule(self, body: str) -> str:
        return self._add(f"rule_{len(self._rules)}", body)

    def terminal(self, body: str) -> str:
        return self._add(f"TEXT_{len(self._rules)}", body)

    def _add(self, name: str, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise UserError(f"the schemas of response_format and tools come to over {MAX_CHARACTERS:,} characters")
        self._rules.append(f"{name}{options}: {body}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _pattern(text: str) -> str:
    return re.sub(r"[^\w<>]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)

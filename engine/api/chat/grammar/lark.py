"""Writes a grammar in llguidance's dialect of Lark. Every method returns an expression to use in further rules."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from engine.records.errors import UserError

MAX_CHARACTERS = 1 << 20
MAX_ALTERNATIVES = 1 << 16
SPACE = r"/[ \n]{1,4}/?"
ANY_TEXT = "/(?s:.*)/"

# With free whitespace, a model can go on writing it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without this, a mask looks ahead through all the text that is forced, which a short pattern can make seconds long.
_OPTIONS = '%llguidance {"no_forcing": true}'
# A rule's parameter has this many bits.
_FLAGS = 64


class Grammar(NamedTuple):
    lark: str
    # The schemas that must be enforced in full, each as the field that it came from and a grammar of its own.
    schemas: list[tuple[str, str]]


class Member(NamedTuple):
    expression: str
    is_required: bool = False
    repeats: bool = False


class Lark:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []
        # Rules are looked up by their definition, so that each is compiled once.
        self._names: dict[str, str] = {}
        self._count = 0
        self._schemas: list[tuple[str, str]] = []
        self._characters = 0
        self._alternatives = 0

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([_OPTIONS, f"start: {start}", *self._rules]), self._schemas)

    def json(self, schema: dict[str, Any], *, is_strict: bool = True) -> str:
        """Returns the rule for a schema's values. Unless it is strict, keywords that llguidance lacks are ignored."""
        return self.rule(_json(schema, is_strict=is_strict))

    def require_support(self, schema: dict[str, Any], field: str) -> None:
        """Has the request refused, by the name of `field`, unless llguidance can enforce all of the schema."""
        self._schemas.append((field, f"start: {_json(schema, is_strict=True)}"))

    def count_alternatives(self, count: int) -> None:
        """Bounds the work of writing a grammar, which references can make far larger than their schema."""
        self._alternatives += count
        if self._alternatives > MAX_ALTERNATIVES:
            raise UserError(f"the request's schemas are too large: they have over {MAX_ALTERNATIVES:,} alternatives")

    def any_order(self, members: Sequence[Member], separator: str, *, keep_order: bool = False) -> str:
        """Returns members in any order, each at most once. With `keep_order`, required ones keep theirs.

        The rules take a parameter with a bit for each member that has been written. Beyond its 64 bits, required
        members come last and in order, and optional ones may repeat.
        """
        required = [member.expression for member in members if member.is_required]
        flagged, last = required[:_FLAGS], required[_FLAGS:]
        needed = len(flagged)
        optional = [member for member in members if not member.is_required]
        flagged += [member.expression for member in optional if not member.repeats][: _FLAGS - needed]
        repeating = [member.expression for member in optional if member.expression not in flagged]
        if not flagged:
            one = self.rule(one_of(repeating)) if repeating else None
            return f"({one} ({separator} {one})*)?" if one else '""'

        member, rest = self.reserve(), self.reserve()
        choices = [f"{self.rule(expression)} {rest}::_" for expression in repeating]
        for bit, expression in enumerate(flagged):
            is_due = (
                f"and(bit_clear({bit}), bit_set({bit - 1}))" if keep_order and 0 < bit < needed else f"bit_clear({bit})"
            )
            choices.append(f"{self.rule(expression)} {rest}::set_bit({bit}) %if {is_due}")
        ending = self.rule(" ".join(f"{separator} {expression}" for expression in last)) if last else '""'
        if_complete = f" %if is_ones([0:{needed}])" if needed else ""
        if_any_is_left = "" if repeating else f" %if not(is_ones([0:{len(flagged)}]))"
        self.define(f"{member}::_", " | ".join(choices))
        self.define(f"{rest}::_", f"{ending}{if_complete} | {separator} {member}::_{if_any_is_left}")
        return self.rule(f"{member}::0x0") + ("" if needed else "?")

    def markers(self, *texts: str) -> str:
        """Returns the markers in a row, each as the tokenizer's own token for it if there is one."""
        return " ".join(
            f"<[{self._added_tokens[text]}]>" if text in self._added_tokens else literal(text) for text in texts
        )

    def text_without(self, *markers: str) -> str:
        return self.terminal(f"/(?s:.+)/ & {_lacking(markers)}") + "?"

    def text_through(self, marker: str, *, avoiding: str | None = None) -> str:
        """Returns any text up to and with the first `marker`, in which the marker `avoiding` does not occur."""
        others = [avoiding] if avoiding else []
        if marker in self._added_tokens:
            return f"{self.text_without(marker, *others)} {self.markers(marker)}"
        text = self.terminal(f"{ANY_TEXT} & {_lacking(others)}") if others else ANY_TEXT
        return self._named("rule", f"{text} {literal(marker)}", "[lazy]")

    def excluding(self, pattern: str, literals: Iterable[str]) -> str:
        excluded = list(literals)
        return self.terminal(f"{pattern} & ~{one_of(excluded)}" if excluded else pattern)

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def reserve(self, kind: str = "rule") -> str:
        """Returns a new name, for a rule that is to be defined later."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise UserError(f"the request's schemas come to over {MAX_CHARACTERS:,} characters")
        self._rules.append(f"{head}: {body}")

    def _named(self, kind: str, body: str, options: str = "") -> str:
        key = f"{kind}{options}: {body}"
        if key not in self._names:
            self._names[key] = self.reserve(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _json(schema: dict[str, Any], *, is_strict: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': not is_strict}}, ensure_ascii=False)}"


def _lacking(markers: Iterable[str]) -> str:
    return f"~/(?s:.*)({'|'.join(map(_pattern, markers))})(?s:.*)/"


def _pattern(text: str) -> str:
    return re.sub(r"[^\w<>]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)

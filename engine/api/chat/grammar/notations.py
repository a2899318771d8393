"""The grammar of arguments for the models that do not write them as JSON."""

import json
from typing import Any

from engine.api.chat import schemas
from engine.api.chat.formats import GEMMA_QUOTE
from engine.api.chat.grammar.lark import literal, one_of
from engine.api.chat.grammar.values import HANDLED_KEYWORDS, Enforce, JsonValues
from engine.api.chat.parsing.arguments import PYTHON_CONSTANTS
from engine.api.chat.parsing.call_bodies import END_OF_PARAMETER
from engine.api.chat.schemas import Schema
from engine.records.errors import UserError


class _BareStrings(JsonValues):
    """A notation without JSON's strings, in which llguidance cannot enforce keywords such as `pattern`."""

    def _refuse(self, keywords: list[str]) -> None:
        if keywords and self._enforce is Enforce.ALL:
            raise UserError(
                f"{self._field}: {keywords[0]} cannot be enforced, since this model does not write JSON there"
            )

    def _refuse_on_free_text(self, branch: Schema) -> None:
        constraints = (schemas.KEYWORDS_BY_TYPE["string"] | schemas.GENERAL_KEYWORDS) - {"type", "nullable"}
        self._refuse(sorted(branch.keys() & constraints))


class XmlParameters(_BareStrings):
    """Writes each argument between tags of its own. A string stands bare there, and any other value as JSON."""

    def arguments(self) -> str:
        objects = self._objects()
        for one in objects:
            self._refuse(self._unhandled(one, "object"))
        return one_of(self._lark.any_order(self._members(one), "") for one in objects)

    def _member(self, key: str, schema: Any) -> str:
        if self._depth:
            return super()._member(key, schema)
        self._depth += 1
        value = self._bare_value(self._branches(schema) or [{}])
        self._depth -= 1
        return f"{key} {value}"

    def _key(self, name: str) -> str:
        return super()._key(name) if self._depth else literal(f"<parameter={name}>\n")

    def _other_key(self, names: list[str]) -> str:
        if self._depth:
            return super()._other_key(names)
        return self._lark.excluding(r"/<parameter=[^<>\n]+>\n/", map(self._key, names))

    def _bare_value(self, branches: list[Schema]) -> str:
        values = []
        constants = list[Any]()
        for branch in branches:
            kind = schemas.type_of(branch)
            if (listed := schemas.listed_values(branch)) is not None:
                constants += listed
                values += [
                    literal(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for each in listed
                ]
            elif kind in ("string", None):
                self._refuse_on_free_text(branch)
                return self._lark.text_through(END_OF_PARAMETER)
            else:
                constants += [True, False] if kind == "boolean" else [None] if kind == "null" else []
                values.append(self._branch(branch | {"type": kind}))
        values += [
            literal(text) for text, value in PYTHON_CONSTANTS.items() if any(value is each for each in constants)
        ]
        return f"{one_of(values)} {literal(END_OF_PARAMETER)}"


class GemmaValues(_BareStrings):
    """Writes Gemma 4's notation, in which keys are bare and strings stand between special tokens."""

    def _key(self, name: str) -> str:
        return literal(name)

    def _other_key(self, names: list[str]) -> str:
        return self._lark.excluding(r"/[A-Za-z0-9_$.-]+/", map(self._key, names))

    def _leaf(self, branch: Schema) -> str:
        kind = schemas.type_of(branch)
        if (listed := schemas.listed_values(branch)) is not None:
            return one_of(map(self._constant, listed))
        if kind in HANDLED_KEYWORDS:
            self._refuse(self._unhandled(branch, kind) or ["items"])
            return self._branch({"type": kind})
        if kind not in ("string", None):
            return super()._leaf(branch | {"type": kind})
        self._refuse_on_free_text(branch)
        if kind is None:
            depth, self._depth = self._depth, 0
            anything = self._value({"type": list(schemas.TYPES)})
            self._depth = depth
            return anything
        return f"{self._lark.markers(GEMMA_QUOTE)} {self._lark.text_through(GEMMA_QUOTE)}"

    def _constant(self, value: Any) -> str:
        quote = self._lark.markers(GEMMA_QUOTE)
        if isinstance(value, str):
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return f'"[" {f" {self._COMMA} ".join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._key(name)} /: ?/ {self._constant(item)}" for name, item in value.items())
            return f'"{{" {f" {self._COMMA} ".join(members)} "}}"'
        return literal(json.dumps(value))

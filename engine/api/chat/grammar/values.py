"""The grammar of the values that fit a JSON schema, with an object's properties in any order.

llguidance's own compiler fixes their order. A model that writes a later property first can then never write an earlier
one, and an optional argument is lost without a sign. So objects and the arrays around them are written as rules here,
and only what lies inside them goes to llguidance.
"""

import json
from enum import Enum, auto
from typing import Any

from engine.api.chat import schemas
from engine.api.chat.grammar.lark import Lark, Member, literal, one_of
from engine.api.chat.schemas import Schema

HANDLED_KEYWORDS = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
}
_DEEPEST = 32


class Enforce(Enum):
    """How much of a schema a grammar enforces."""

    # All of it is enforced, or else the request is refused.
    ALL = auto()
    # All is enforced but the keywords that llguidance lacks.
    POSSIBLE = auto()
    # Only names, types and listed values are enforced, which always compile.
    TYPES = auto()
    NOTHING = auto()


class JsonValues:
    """Writes the rules for one schema. Subclasses write the same values in other notations."""

    _COMMA = "/, ?/"

    def __init__(self, lark: Lark, root: Schema, field: str, enforce: Enforce, *, keep_order: bool = False) -> None:
        """With `keep_order`, required properties come in the schema's order, and only optional ones anywhere."""
        self._lark = lark
        self._root = {} if enforce is Enforce.NOTHING else root
        self._field = field
        self._enforce = enforce
        self._keep_order = keep_order
        self._rules: dict[str, str] = {}
        self._depth = 0

    def whole(self) -> str:
        """Returns the rule for any value of the schema."""
        self._lark.require_support(self._root, self._field)
        return self._value(self._root) if _has_optional_property(self._root) else self._lark.json(self._root)

    def arguments(self) -> str:
        """Returns the rule for a tool's arguments, which are an object whatever the schema says."""
        return one_of(map(self._branch, self._objects()))

    def _objects(self) -> list[Schema]:
        if self._enforce is Enforce.ALL:
            self._lark.require_support(self._root | {"type": "object"}, self._field)
        objects = [one for one in self._branches(self._root) if schemas.type_of(one) in ("object", None)]
        return [one | {"type": "object"} for one in objects or [{}]]

    def _branches(self, schema: Any) -> list[Schema]:
        found = schemas.branches(schema, self._root)
        self._lark.count_alternatives(len(found))
        return found if self._enforce is Enforce.ALL else [self._loosened(one) for one in found]

    def _loosened(self, branch: Schema) -> Schema:
        """Returns a branch without the keywords that stand in the way, for a tool that is not strict."""
        kind = schemas.type_of(branch)
        if listed := schemas.listed_values(branch):
            return {"enum": listed}
        if kind in HANDLED_KEYWORDS:
            has_siblings = bool(branch.keys() & {"patternProperties", "prefixItems", *schemas.COMBINATORS})
            # These two keywords cover whatever their siblings do not, so alone they would allow too little.
            kept = HANDLED_KEYWORDS[kind] - ({"additionalProperties", "items"} if has_siblings else set())
            kept -= {"minItems", "maxItems"} if self._enforce is Enforce.TYPES else set()
            return {name: value for name, value in branch.items() if name in kept} | {"type": kind}
        if self._enforce is Enforce.POSSIBLE:
            return branch
        return {"type": kind} if kind in schemas.TYPES else {}

    def _value(self, schema: Any) -> str:
        if self._depth > _DEEPEST:
            return self._leaf(schema if self._enforce is Enforce.ALL and isinstance(schema, dict) else {})
        branches = self._branches(schema)
        key = json.dumps(branches)
        if key not in self._rules:
            # The rule is named before it is written, since a schema may refer to itself.
            name = self._rules[key] = self._lark.reserve()
            self._depth += 1
            self._lark.define(name, one_of(map(self._branch, branches or [{}])))
            self._depth -= 1
        return self._rules[key]

    def _branch(self, branch: Schema) -> str:
        kind = str(branch.get("type", schemas.type_of(branch)))
        if kind not in HANDLED_KEYWORDS or self._unhandled(branch, kind) or isinstance(branch.get("items"), list):
            return self._leaf(branch)
        if kind == "object":
            return f'"{{" {self._lark.any_order(self._members(branch), self._COMMA, keep_order=self._keep_order)} "}}"'
        return self._array(branch)

    def _unhandled(self, branch: Schema, kind: str) -> list[str]:
        """Returns the keywords of an object's or an array's branch that the rules written here cannot enforce."""
        relevant = schemas.GENERAL_KEYWORDS | schemas.KEYWORDS_BY_TYPE[kind]
        return sorted(branch.keys() & (relevant - HANDLED_KEYWORDS[kind] - {"nullable"}))

    def _members(self, branch: Schema) -> list[Member]:
        others = branch.get("additionalProperties", {})
        required = dict.fromkeys(schemas.required_of(branch))
        properties = schemas.properties_of(branch)
        properties = properties | {name: others for name in required if name not in properties}
        members = [
            Member(self._member(self._key(name), schema), is_required=name in required)
            for name, schema in properties.items()
            if name in required or self._branches(schema)
        ]
        if self._branches(others):
            members.append(Member(self._member(self._other_key(list(properties)), others), repeats=True))
        return members

    def _array(self, branch: Schema) -> str:
        least, most = (bound if type(bound := branch.get(name)) is int else None for name in ("minItems", "maxItems"))
        if most == 0 or not self._branches(branch.get("items")):
            return '"[" "]"'
        item = self._value(branch.get("items"))
        repeats = f"{max((least or 0) - 1, 0)},{'' if most is None else most - 1}"
        further = "" if most == 1 else f"({self._COMMA} {item}){{{repeats}}}"
        return f'"[" ({item} {further}){"" if least else "?"} "]"'

    def _member(self, key: str, schema: Any) -> str:
        return f"{key} /: ?/ {self._value(schema)}"

    def _key(self, name: str) -> str:
        return literal(json.dumps(name, ensure_ascii=False))

    def _other_key(self, names: list[str]) -> str:
        # Only escapes that have no other spelling are allowed, or else a declared name could pass as another.
        return self._lark.excluding(r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/', map(self._key, names))

    def _leaf(self, branch: Schema) -> str:
        schema = schemas.standalone(branch, self._root)
        return self._lark.json(schema, is_strict=self._enforce is Enforce.ALL)


def _has_optional_property(schema: Schema) -> bool:
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            if schemas.properties_of(node).keys() - set(schemas.required_of(node)):
                return True
            pending += node.values()
    return False

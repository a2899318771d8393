"""Reads a JSON schema as a list of alternatives. The schema is a client's, and may be wrong in any way."""

import json
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"}
    | {"contains", "minContains", "maxContains"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
GENERAL_KEYWORDS = COMBINATORS | {"type", "enum", "const", "nullable", "not", "if", "then", "else"}
_KEYWORDS = GENERAL_KEYWORDS.union(*KEYWORDS_BY_TYPE.values())

_DEEPEST = 16
_MOST_BRANCHES = 256


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Returns the alternatives that a schema allows, with references followed and annotations left out.

    Each has at most one type. One that cannot be split without changing its meaning keeps its combinator.
    """
    found = [] if schema is False else [_constraints(schema)]
    for _ in range(_DEEPEST):
        split = []
        for branch in found:
            split += _split(branch, root)
            if len(split) > _MOST_BRANCHES:
                return found
        if split == found:
            break
        found = split
    return found


def type_of(branch: Schema) -> str | None:
    """Returns the type that a branch declares, or else the one that its keywords are meant for."""
    if "type" in branch:
        return str(branch["type"])
    return next((name for name, keywords in KEYWORDS_BY_TYPE.items() if not keywords.isdisjoint(branch)), None)


def listed_values(branch: Schema) -> list[Any] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else None


def properties_of(branch: Schema) -> dict[str, Any]:
    properties = branch.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(branch: Schema) -> list[str]:
    names = branch.get("required")
    return list(dict.fromkeys(map(str, names))) if isinstance(names, list) else []


def standalone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of `root` together with all that its references point to."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = schema | {"$defs": {"root": {name: value for name, value in root.items() if name != "$id"}}}
    moved: Schema = json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _constraints(schema: Any) -> Schema:
    return {name: value for name, value in schema.items() if name in _KEYWORDS} if isinstance(schema, dict) else {}


def _split(schema: Schema, root: Schema) -> list[Schema]:
    """Takes one step towards `branches`."""

    def beside(keyword: str, parts: list[Any], instead: Schema | None = None) -> list[Schema]:
        rest = {name: value for name, value in schema.items() if name != keyword} | (instead or {})
        try:
            return [both for part in parts if part is not False and (both := _both(rest, part)) is not None]
        except _InexactError:
            return [schema]

    match schema:
        case {"nullable": True}:
            return [*beside("nullable", [{}]), {"type": "null"}]
        case {"$ref": str(reference)} if (target := _resolved(reference, root)) is not None:
            return beside("$ref", [target])
        case {"allOf": [first, *others]}:
            return beside("allOf", [first], instead={"allOf": others} if others else None)
        case {"anyOf": list(parts)}:
            return beside("anyOf", parts)
        case {"oneOf": list(parts)}:
            return beside("oneOf", parts)
        case {"type": list(types)}:
            return beside("type", [{"type": each} for each in types])
    return [schema]


def _resolved(reference: str, root: Schema) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


class _InexactError(Exception):
    """Two schemas cannot be written as one."""


def _both(first: Schema, other: Any) -> Schema | None:
    """Returns the schema of the values that fit both, or None if their types exclude each other."""
    second = _constraints(other)
    both = first | second
    for one, two in ((first, second), (second, first)):
        # This keyword applies to the properties that its own schema does not name, so no more may be named beside it.
        if one.get("additionalProperties", True) is not True and properties_of(two).keys() - properties_of(one).keys():
            raise _InexactError
    for name in sorted(first.keys() & second.keys()):
        if first[name] == second[name]:
            continue
        if name == "type":
            both[name] = [each for each in TYPES if _admits(first, each) and _admits(second, each)]
            if not both[name]:
                return None
        elif name == "required":
            both[name] = required_of(first) + required_of(second)
        elif name == "properties":
            ours, theirs = properties_of(first), properties_of(second)
            both[name] = ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        elif name == "allOf" and isinstance(first[name], list) and isinstance(second[name], list):
            both[name] = first[name] + second[name]
        else:
            raise _InexactError
    return both


def _admits(schema: Schema, name: str) -> bool:
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return name in types or (name == "integer" and "number" in types)

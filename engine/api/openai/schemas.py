"""The little that is read here of a tool's JSON schema, for formats that write each argument as bare text."""

import json
from typing import Any

_DEEPEST = 8
_MOST_BRANCHES = 64


def properties_of(parameters: dict[str, Any] | None) -> dict[str, Any]:
    properties = (parameters or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives that a schema allows, each of one type, with references followed."""
    found = [schema if isinstance(schema, dict) else {}]
    for _ in range(_DEEPEST):
        split = [part for branch in found for part in _split(branch, root)]
        if len(split) > _MOST_BRANCHES:
            break
        found = split
    return found


def with_types(parameters: dict[str, Any]) -> dict[str, Any]:
    """For transformers' parser, which casts an argument by its type and follows no reference."""
    typed = {
        name: {"type": [branch.get("type") for branch in branches(schema, parameters)]}
        for name, schema in properties_of(parameters).items()
    }
    return {"properties": typed}


def standalone(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root`, with all that its references point to."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    moved: dict[str, Any] = json.loads(
        json.dumps(schema | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
    )
    return moved


def _split(schema: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    def beside(keyword: str, parts: list[Any]) -> list[dict[str, Any]]:
        rest = {name: value for name, value in schema.items() if name != keyword}
        return [rest | part for part in parts if isinstance(part, dict)] or [schema]

    if len(schema) > _MOST_BRANCHES:
        return [schema]
    match schema:
        case {"$ref": str(reference)} if reference.startswith("#"):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return beside("$ref", [target])
        case {"nullable": True}:
            return beside("nullable", [{}, {"type": "null"}])
        case {"type": list(types)} if len(types) <= _MOST_BRANCHES:
            return beside("type", [{"type": each} for each in types])
    for keyword, most in (("anyOf", _MOST_BRANCHES), ("oneOf", _MOST_BRANCHES), ("allOf", 1)):
        if isinstance(parts := schema.get(keyword), list) and len(parts) <= most:
            return beside(keyword, parts)
    return [schema]

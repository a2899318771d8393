"""Gives a tool call's arguments the types that its schema asks for.

Some formats write every argument as bare text, so only the schema can tell whether `7` is a number or a string.
"""

import ast
import json
import operator
import re
from collections.abc import Iterator
from typing import Any

from engine.api.chat import schemas
from engine.api.chat.schemas import Schema

# Templates write an argument with Jinja's `string` filter, so models learn Python's spelling of these.
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPE_ALIASES = {"dict": "object", "list": "array", "int": "integer", "float": "number", "bool": "boolean"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LONGEST_PYTHON_LITERAL = 1 << 16


def typed(arguments: dict[str, Any], parameters: Schema | None, *, are_bare: bool) -> dict[str, Any]:
    """Returns the arguments with each string read by its schema. One that fits no reading stays as it was written.

    A string that the model put in quotes, and so is not bare, is converted only if its schema allows no string.
    """
    root = parameters or {}
    objects = schemas.branches(root, root)
    return {
        name: _typed(value, _branches_of(name, objects, root), root, is_bare=are_bare)
        if isinstance(value, str)
        else value
        for name, value in arguments.items()
    }


def _branches_of(name: str, objects: list[Schema], root: Schema) -> list[Schema]:
    declared = [schemas.properties_of(one)[name] for one in objects if name in schemas.properties_of(one)]
    if not declared:
        # Nothing says what an argument is that the model made up beside the declared ones, so it stays text.
        declared = [
            one.get("additionalProperties", {"type": "string"} if "properties" in one else {}) for one in objects
        ]
    return [branch for schema in declared for branch in schemas.branches(schema, root)]


def _typed(text: str, branches: list[Schema], root: Schema, *, is_bare: bool) -> Any:
    as_string = [branch for branch in branches if _fits(text, branch, root)]
    if as_string and (not is_bare or any(map(schemas.listed_values, as_string))):
        return text
    # Where a string would do, only an exact spelling is another value: 007 and 1e5 may be identifiers.
    for value in _exact_readings(text) if as_string else _loose_readings(text.strip()):
        if any(_fits(value, branch, root) for branch in branches):
            return value
    if not as_string:
        # A value that breaks a bound or is not among those listed still has its type, for the tool to refuse.
        types = [{"type": schemas.type_of(branch) or _type_listed(branch)} for branch in branches]
        if not any(_fits(text, one, root) for one in types):
            return next(
                (value for value in _loose_readings(text.strip()) if any(_fits(value, one, root) for one in types)),
                text,
            )
    return text


def _type_listed(branch: Schema) -> str:
    return _TYPE_NAMES.get(type((schemas.listed_values(branch) or [""])[0]), "null")


def _exact_readings(text: str) -> Iterator[Any]:
    if text in PYTHON_CONSTANTS:
        yield PYTHON_CONSTANTS[text]
    for value in _json_readings(text):
        if isinstance(value, dict | list) or (not isinstance(value, str) and text == text.strip()):
            yield value


def _loose_readings(text: str) -> Iterator[Any]:
    for value in _json_readings(text):
        yield value
        if isinstance(value, float) and value.is_integer():
            yield int(value)
        elif isinstance(value, str):
            yield from _json_readings(value)
    yield text
    if re.fullmatch(r"[+-]?[0-9]{1,100}", text):
        yield int(text)
    elif re.fullmatch(r"[+-]?(?:[0-9]{1,100}\.[0-9]*|\.[0-9]+)", text):
        yield float(text)
    if text.lower() in ("true", "false", "1", "0"):
        yield text.lower() in ("true", "1")
    if text.lower() in ("none", "null"):
        yield None
    if text.startswith(("{", "[")) and len(text) <= _LONGEST_PYTHON_LITERAL and "\\" not in text:
        try:
            yield from _json_readings(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return


def _json_readings(text: str) -> list[Any]:
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return []
    return [value]


def _fits(value: Any, branch: Schema, root: Schema, *, look_inside: bool = True) -> bool:
    """Returns whether a value fits, as far as is needed to choose between its readings.

    This is no validator: it runs on the event loop, so it matches no client's pattern and looks one level deep.
    """
    own = _TYPE_NAMES.get(type(value), "null")
    wanted = schemas.type_of(branch)
    wanted = _TYPE_ALIASES.get(wanted or "", wanted)
    if wanted is not None and wanted not in schemas.TYPES:
        wanted = "string"
    if wanted not in (None, own) and (own, wanted) != ("integer", "number"):
        return False
    if (listed := schemas.listed_values(branch)) is not None:
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in listed)
    if own in ("integer", "number"):
        limits = [(holds, branch[name]) for name, holds in _BOUNDS.items() if name in branch]
        return all(holds(value, limit) for holds, limit in limits if type(limit) in (int, float))
    if own == "object" and not value.keys() >= set(schemas.required_of(branch)):
        return False
    if not look_inside or own not in ("object", "array"):
        return True
    if own == "array":
        inner = [(value, branch.get("items"))]
    else:
        others = branch.get("additionalProperties")
        inner = [([item], schemas.properties_of(branch).get(name, others)) for name, item in value.items()]
    for items, schema in inner:
        allowed = schemas.branches(schema, root)
        if not all(any(_fits(item, one, root, look_inside=False) for one in allowed) for item in items):
            return False
    return True

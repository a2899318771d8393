"""Reads what stands between the markers of a tool call, in each format.

Each function reads from the start of a text that may go on after the call, and returns the calls and where they end.
So a marker inside an argument is part of that argument. A body that is malformed or unfinished raises `ValueError`.
"""

import json
import re
from typing import Any, NamedTuple

from engine.api.chat import schemas
from engine.api.chat.conversation import ToolCall
from engine.api.chat.expected import Expected
from engine.api.chat.formats import GEMMA_QUOTE, MISTRAL_ARGUMENTS, MISTRAL_CALL_ID
from engine.api.chat.parsing import arguments

END_OF_PARAMETER = "\n</parameter>\n"

# The decoder is not strict, because models write unescaped line breaks in strings.
_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_NEXT_OBJECT = re.compile(r"\s*[;,]?\s*(?=\{)")

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
_END_OF_FUNCTION = re.compile(r"(?:\s*</function>)+|\s*(?=</tool_call>)")
# Only the line break that the format puts on each side of a value is dropped, since a value may be indented code.
_END_OF_VALUE = re.compile(
    r"(?:(?:\n</parameter>){1,4}|</parameter>)(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))"
    r"|\n(?=<parameter=(?P<next>[^<>\n]+)>)"
    r"|\n?(?=</function>\s*</tool_call>)"
)
_EXACT_END_OF_VALUE = re.compile(END_OF_PARAMETER)

# Mistral Small 3.2 writes an id after the name.
_MISTRAL_NAME = re.compile(
    rf"\s*([^][\s{{}}]+)\s*(?:{re.escape(MISTRAL_CALL_ID)}\w*)?(?:{re.escape(MISTRAL_ARGUMENTS)}|(?=\{{))"
)

_GEMMA_NAME = re.compile(r"\s*call:([^\s{}]+)\s*(?=\{)")
_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_TOKEN = re.compile(
    rf'\s*(?:{_QUOTE}(?P<string>.*?){_QUOTE}|(?P<json>"(?:\\.|[^"\\])*"|[][{{}}:,])|(?P<word>[^][{{}}:,<]+))(?P<key>(?=\s*:))?',
    re.DOTALL,
)


class CallBody(NamedTuple):
    calls: list[ToolCall]
    end: int


def checked_call(name: Any, given: Any, expected: Expected, *, are_bare: bool = False) -> ToolCall:
    """Returns the call if a client can be given it: it has a name, and its arguments are a JSON object."""
    given = _JSON.decode(given.strip() or "{}") if isinstance(given, str) else {} if given is None else given
    if not (isinstance(name, str) and name and isinstance(given, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    tool = expected.tool_named(name)
    given = arguments.typed(given, tool.parameters if tool else None, are_bare=are_bare)
    # Python's JSON can spell NaN and half a surrogate pair, which no reply can hold.
    json.dumps([name, given], ensure_ascii=False, allow_nan=False).encode()
    return ToolCall(name, given)


def call_of_object(written: Any, expected: Expected, *, are_bare: bool = False) -> ToolCall:
    """Returns the call that a JSON object describes. A key that is not known makes it none, as it would be lost."""
    if isinstance(written, dict):
        rest = {key: value for key, value in written.items() if key not in ("type", "id")}
        match rest:
            case {"function": dict(inner)} if len(rest) == 1:
                return call_of_object(inner, expected, are_bare=are_bare)
            case {"name": name} if len(rest) == 1:
                return checked_call(name, None, expected)
            case {"name": name, "arguments": given} | {"name": name, "parameters": given} if len(rest) == 2:
                return checked_call(name, given, expected, are_bare=are_bare)
    raise ValueError("not a tool call")


def json_calls(text: str, expected: Expected) -> CallBody:
    """Reads one JSON object, a list of them, or several in a row."""
    written, end = _json_at(text, 0)
    calls = [call_of_object(one, expected) for one in (written if isinstance(written, list) else [written])]
    while following := _NEXT_OBJECT.match(text, end):
        try:
            written, after = _json_at(text, following.end())
            calls.append(call_of_object(written, expected))
        except ValueError:
            break
        end = after
    if not calls:
        raise ValueError("the list of calls is empty")
    return CallBody(calls, end)


def json_arguments(name: str, text: str, expected: Expected) -> CallBody:
    """Reads the arguments of a call whose name stood before them."""
    written, end = _json_at(text, 0)
    return CallBody([checked_call(name, written, expected)], end)


def mistral_calls(text: str, expected: Expected) -> CallBody:
    """Reads a name and its arguments, or else the list that Mistral's earlier models write."""
    if not (name := _MISTRAL_NAME.match(text)):
        return json_calls(text, expected)
    body = json_arguments(name[1], text[name.end() :], expected)
    return body._replace(end=name.end() + body.end)


def inkling_call(text: str, expected: Expected) -> CallBody:
    written, end = _json_at(text, 0)
    if isinstance(written, dict) and written.keys() == {"name", "args"}:
        return CallBody([checked_call(written["name"], written["args"], expected)], end)
    return CallBody([call_of_object(written, expected)], end)


def xml_calls(text: str, expected: Expected) -> CallBody:
    calls = []
    end = 0
    while function := _FUNCTION.match(text, end):
        name = function[1].strip()
        given = dict[str, str]()
        end = function.end()
        while parameter := _PARAMETER.match(text, end):
            key = parameter[1]
            earlier = given.get(key)
            given[key] = ""
            closing = _end_of_value(text, parameter.end(), name, given, expected)
            given[key] = text[parameter.end() : closing.start()]
            end = closing.end()
            # Under a grammar the reply has to be a call, and only an undeclared parameter can come twice.
            if earlier not in (None, given[key]) and not expected.needs_grammar:
                raise ValueError("a parameter has two values, of which a call could keep only one")
        if not (ending := _END_OF_FUNCTION.match(text, end)):
            raise ValueError("the function does not end")
        calls.append(checked_call(name, given, expected, are_bare=True))
        end = ending.end()
    if not calls:
        raise ValueError("the call names no function")
    return CallBody(calls, end)


def gemma_calls(text: str, expected: Expected) -> CallBody:
    """Reads Gemma 4's notation by turning it into JSON: its keys are bare, and its strings have their own quotes."""
    if not (name := _GEMMA_NAME.match(text)):
        raise ValueError("the call names no function")
    written = list[str]()
    depth = 0
    end = name.end()
    while depth or not written:
        if not (token := _GEMMA_TOKEN.match(text, end)):
            raise ValueError("the arguments do not end")
        if token["string"] is not None:
            written.append(json.dumps(token["string"]))
        elif word := (token["word"] or "").strip():
            value = json.dumps(arguments.PYTHON_CONSTANTS[word]) if word in arguments.PYTHON_CONSTANTS else word
            written.append(value if token["key"] is None else json.dumps(word))
        elif token["json"]:
            written.append(token["json"])
            depth += (token["json"] in "{[") - (token["json"] in "}]")
        end = token.end()
    return CallBody([checked_call(name[1], "".join(written), expected)], end)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    space = _SPACE.match(text, start)
    return _JSON.raw_decode(text, space.end() if space else start)


def _end_of_value(text: str, start: int, name: str, given: dict[str, str], expected: Expected) -> re.Match[str]:
    """Finds a value's closing tag. If the model left it out, the tag of another declared parameter ends the value."""
    tool = expected.tool_named(name)
    declared = schemas.properties_of(tool.parameters or {} if tool else {}).keys()
    # A grammar ends a value at the first closing tag, and has checked nothing that a looser reading would find.
    for found in (_EXACT_END_OF_VALUE if expected.needs_grammar else _END_OF_VALUE).finditer(text, start):
        following = found.groupdict().get("next")
        if following is None or (following in declared and following not in given):
            return found
    raise ValueError("a value does not end")

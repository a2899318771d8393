"""Fits tools to chat templates that write a schema in a notation of their own, as gpt-oss's and Gemma 4's do."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.api.chat.conversation import Tool
from engine.api.chat.templates.abilities import QUESTION, Abilities
from engine.api.chat.templates.jinja import Jinja


def fit_tool(tool: Tool, jinja: Jinja, can: Abilities) -> Tool:
    """Returns the tool, with its whole schema in its description if the notation would lose any of its meaning."""
    if tool.description is None and not can.tools_without_description:
        tool = replace(tool, description="")
    if tool.parameters is None and not can.tools_without_parameters:
        tool = replace(tool, parameters={"type": "object", "properties": {}})
    if can.whole_schemas or not tool.parameters:
        return tool

    prompt = jinja.probe([QUESTION], [tool])
    shown = _words(prompt) - _words(jinja.probe([QUESTION], [replace(tool, parameters={})]))
    # The schema's own description only repeats the tool's.
    needed = _words(" ".join(_meaning(tool.parameters | {"description": ""})))
    if prompt and needed.keys() <= shown.keys():
        return tool
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    described = replace(tool, description=f"{tool.description or ''} JSON schema of the arguments: {schema}".lstrip())
    return described if prompt else replace(described, parameters=_without_defaults(tool.parameters))


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text))


def _meaning(schema: Any) -> Iterator[str]:
    """Yields the names, choices and descriptions in a schema, without which a model cannot fill it in."""
    if isinstance(schema, list):
        for each in schema:
            yield from _meaning(each)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in ("description", "enum", "const"):
                choices = value if isinstance(value, list) else [value]
                yield from (str(choice) for choice in choices if choice is not None)
            elif keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from value if keyword == "properties" else ()
                yield from _meaning(list(value.values()))
            elif keyword not in ("default", "examples"):
                yield from _meaning(value)


def _without_defaults(parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema without its properties' defaults. gpt-oss's template fails on some that are not strings."""
    if not isinstance(properties := parameters.get("properties"), dict):
        return parameters
    plain = {
        name: {keyword: value for keyword, value in schema.items() if keyword != "default"}
        for name, schema in properties.items()
        if isinstance(schema, dict)
    }
    return parameters | {"properties": properties | plain}

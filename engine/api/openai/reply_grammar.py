"""The grammar of a whole reply: free reasoning, then JSON or tool calls, in the form that the reply's parser reads."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from engine.api.grammar.lark import SPACE, Grammar, Lark, literal, one_of
from engine.api.openai import schemas
from engine.api.openai.chat_request import ChatRequest, Function
from engine.api.openai.parsing import REASONING_FIELDS
from engine.api.openai.requests import GenerationRequest
from engine.api.openai.response_templates import Format
from engine.records.errors import UserError

_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_NEWLINE = literal("\n")
_END_OF_PARAMETER = "\n</parameter>\n"


def completion_grammar(request: GenerationRequest) -> Grammar | None:
    lark = Lark({})
    return None if (answer := _answer(lark, request)) is None else lark.grammar(answer)


def chat_grammar(
    request: ChatRequest, prompt: str, form: Format | None, fields: dict[str, Any], added_tokens: Mapping[str, int]
) -> Grammar | None:
    """`fields` are those of the model's response template."""
    if not request.grammar_field:
        return None
    if request.callable_functions and form is None:
        raise UserError(
            f"{request.grammar_field} is not supported with this model's tools: "
            "the form of its tool calls is not one that sampling can be held to"
        )
    lark = Lark(added_tokens)
    if form is Format.HARMONY:
        return lark.grammar(_harmony(lark, request))
    reply = _llama(lark, request) if form is Format.LLAMA_3 else _tagged(lark, request, form)
    return lark.grammar(f"{_reasoning(lark, prompt, fields)} {reply}")


def _answer(lark: Lark, request: GenerationRequest) -> str | None:
    return None if request.json_schema is None else lark.json(request.json_schema, "response_format")


def _reasoning(lark: Lark, prompt: str, fields: dict[str, Any]) -> str:
    """The prompt may have opened it, or closed it to switch it off."""
    match next((fields[name] for name in REASONING_FIELDS if name in fields), None):
        case {"open": str(opening), "close": str(closing)} if not prompt.rstrip().endswith(closing.rstrip()):
            rest = f"{lark.text_through(closing)} {SPACE}"
            return rest if prompt.rstrip().endswith(opening.rstrip()) else f"({lark.markers(opening)} {rest})?"
    return ""


def _tagged(lark: Lark, request: ChatRequest, form: Format | None) -> str:
    """Calls stand between <tool_call> and </tool_call>."""
    answer = None if request.must_call else _answer(lark, request)
    if answer and not request.callable_functions:
        return answer
    if form is Format.XML_CALLS:
        bodies = [_xml_call(lark, request, field, function) for field, function in request.callable_functions.items()]
    else:
        bodies = list(_json_calls(lark, request, "arguments"))
    body = lark.rule(f"{_NEWLINE} {one_of(bodies)} {_NEWLINE} {lark.markers('</tool_call>')}")
    call = f"{lark.markers('<tool_call>')} {body}"
    further = f"({_NEWLINE} {call})*" if request.max_tool_calls > 1 else ""
    if request.must_call:
        return f"{call} {further}"
    if answer:
        return one_of([answer, f"{call} {further}"])
    return one_of([lark.text_without("<tool_call>"), f"{lark.text_through('<tool_call>')} {body} {further}"])


def _llama(lark: Lark, request: ChatRequest) -> str:
    """A reply that starts like a call is one."""
    tag = lark.markers("<|python_tag|>")
    replies = [f"{tag}? {call}" for call in _json_calls(lark, request, "parameters")]
    if not request.must_call:
        call_like = r'/(<\|python_tag\|>)?\{("type": "function", )?"name": (?s:.*)/'
        replies.append(_answer(lark, request) or lark.terminal(f"/(?s:.+)/ & ~{call_like}"))
    return one_of(replies)


def _harmony(lark: Lark, request: ChatRequest) -> str:
    """The token that ends a call, <|call|>, is one of those that end the text."""
    analysis = f"{lark.markers('<|channel|>', 'analysis', '<|message|>')} {lark.text_through('<|end|>')}"
    kind = f"{literal(' ')} {lark.markers('<|constrain|>')}? {lark.markers('json', '<|message|>')}"
    replies = [
        f"{lark.markers('<|channel|>')} {literal(f'commentary to=functions.{name}')} {kind} {rule}"
        for name, rule in _arguments(lark, request)
    ]
    if not request.must_call:
        answer = _answer(lark, request) or lark.text_without("<|start|>")
        replies.append(f"{lark.markers('<|channel|>', 'final', '<|message|>')} {answer}")
    return f"({analysis} {lark.markers('<|start|>', 'assistant')})? {one_of(replies)}"


def _arguments(lark: Lark, request: ChatRequest) -> Iterator[tuple[str, str]]:
    """Each function's name, and the rule for its arguments as JSON."""
    for field, function in request.callable_functions.items():
        schema = {"additionalProperties": False} if function.parameters is None else function.parameters
        schema = schema if function.strict or request.must_call else {}
        yield function.name, lark.json(schema | {"type": "object"}, field, is_strict=bool(function.strict))


def _json_calls(lark: Lark, request: ChatRequest, key: str) -> Iterator[str]:
    for name, arguments in _arguments(lark, request):
        # The lexer takes the longest match and never backtracks. So beside free text a call starts with one lexeme,
        # and beside other JSON with those that JSON has.
        start = ["{", '"name"', ": ", literal(name), ", ", literal(key), ": "]
        lexemes = ["".join(start)] if request.json_schema is None else start
        yield " ".join([*map(literal, lexemes), arguments, literal("}")])


def _xml_call(lark: Lark, request: ChatRequest, field: str, function: Function) -> str:
    root, parameters = function.parameters or {}, []
    if function.strict or request.must_call:
        required = set(map(str, names)) if isinstance(names := root.get("required"), list) else set()
        for name, schema in schemas.properties_of(root).items():
            value = _xml_value(lark, f"{field}.properties.{name}", schema, root, is_strict=bool(function.strict))
            opening = literal(f"<parameter={name}>\n")
            parameters.append(lark.rule(f"{opening} {value}") + ("" if name in required else "?"))
    else:
        parameters.append(rf"(/<parameter=[^<>\n]+>\n/ {lark.text_through(_END_OF_PARAMETER)})*")
    return lark.rule(" ".join([literal(f"<function={function.name}>\n"), *parameters, literal("</function>")]))


def _xml_value(lark: Lark, field: str, schema: Any, root: dict[str, Any], *, is_strict: bool) -> str:
    """A string stands bare, and any other value as JSON."""
    values = []
    for branch in schemas.branches(schema, root):
        if isinstance(listed := [branch["const"]] if "const" in branch else branch.get("enum"), list):
            values += [literal(each if isinstance(each, str) else json.dumps(each)) for each in listed]
        elif branch.get("type", "string") != "string":
            values.append(lark.json(schemas.standalone(branch, root), field, is_strict=is_strict))
        elif is_strict and (keyword := next((each for each in _STRING_KEYWORDS if each in branch), None)):
            raise UserError(f"{field}: {keyword} cannot be enforced, since this model writes such a string unquoted")
        else:
            return lark.text_through(_END_OF_PARAMETER)
    return f"{one_of(values)} {literal(_END_OF_PARAMETER)}"

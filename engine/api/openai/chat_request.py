"""The body of a chat request, and what it hands to the model's chat template."""

import json
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from engine.api.bodies import Body, brief
from engine.api.openai.parsing import REASONING_FIELDS
from engine.api.openai.requests import GenerationRequest, NonNegative
from engine.api.openai.unused_fields import IMAGE_SETTINGS

# The arguments of transformers' renderer that are no variables of a template.
_RESERVED_VARIABLES = {"messages", "conversations", "chat_template", "return_assistant_tokens_mask"}


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None  # the model's image processor sets the size


class Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None
    prompt_cache_breakpoint: Any = None  # every prefix is cached anyway
    cache_control: Any = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if [name for name in ("text", "image_url") if getattr(self, name) is not None] != [self.type]:
            raise ValueError(f"a part of type {self.type!r} needs the field {self.type}, and no other content")
        return self

    def for_template(self) -> dict[str, Any]:
        return {"type": "image"} if self.image_url else {"type": "text", "text": self.text}


def _checked_arguments(text: str) -> str:
    try:
        if isinstance(json.loads(text or "{}"), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"{brief(text)} is not a JSON object")


class Call(Body):
    name: str
    arguments: Annotated[str, AfterValidator(_checked_arguments)]


class ToolCall(Body):
    type: Literal["function"] = "function"
    id: str | None = None
    index: int | None = None  # left over from a stream
    function: Call

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": json.loads(self.function.arguments or "{}")}
        return {"type": self.type, "function": function} | ({} if self.id is None else {"id": self.id})


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant":
            if self.content is None:
                raise ValueError("content is missing")
            if self.tool_calls or self.reasoning_content or self.reasoning:
                raise ValueError("only an assistant's message has tool_calls or reasoning")
        return self

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else []

    def for_template(self) -> dict[str, Any]:
        content: Any = (
            self.content if isinstance(self.content, str) else "\n".join(part.text or "" for part in self.parts)
        )
        if any(part.image_url for part in self.parts):
            content = [part.for_template() for part in self.parts]
        # Open models' templates know OpenAI's "developer" by its older name.
        message: dict[str, Any] = {"role": "system" if self.role == "developer" else self.role, "content": content}
        given = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            **dict.fromkeys(REASONING_FIELDS, self.reasoning_content or self.reasoning),
        }
        return message | {name: value for name, value in given.items() if value}


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = self.function.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": self.type, "function": function}


class FunctionName(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_tokens: NonNegative | None = None
    max_completion_tokens: NonNegative | None = None
    logprobs: bool | None = None
    top_logprobs: NonNegative | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Annotated[list[dict[str, str]], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_prompt_text: bool | None = None

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one of them")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message cannot both be true")
        if self.include_reasoning is False and self.separate_reasoning is False:
            raise ValueError("include_reasoning can only be false with separate_reasoning")
        if self.truncate_prompt_tokens and self.image_urls:
            raise ValueError("truncate_prompt_tokens cannot cut a prompt with images")
        for name in IMAGE_SETTINGS:
            if getattr(self, name, None) and self.image_urls:
                raise ValueError(f"{name} is not supported with images: resize or convert the image itself")
        own = self._own_variables()
        for name, value in (self.chat_template_kwargs or {}).items():
            if name in _RESERVED_VARIABLES:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}")
            if own.get(name, value) != value:
                raise ValueError(f"chat_template_kwargs sets {name!r} against another field of the request")
        if self.must_call and not self.callable_functions:
            raise ValueError("tool_choice asks for a call of a function that is not among the tools")
        variables = self.template_variables()
        if self.grammar_field and (variables["continue_final_message"] or not variables["add_generation_prompt"]):
            raise ValueError(f"{self.grammar_field} needs a new message: add_generation_prompt must be true")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    @property
    def callable_functions(self) -> dict[str, Function]:
        """Those that the reply may call, by the field that has their schema."""
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None
        return {
            f"tools[{index}].function.parameters": tool.function
            for index, tool in enumerate(self.tools or ())
            if self.tool_choice != "none" and named in (None, tool.function.name)
        }

    @property
    def grammar_field(self) -> str | None:
        if self.must_call:
            return "tool_choice"
        is_strict = any(function.strict for function in self.callable_functions.values())
        return super().grammar_field or ("a strict tool" if is_strict else None)

    @property
    def image_urls(self) -> dict[str, str]:
        """By field, in order."""
        return {
            f"messages[{number}].content[{index}]": part.image_url.url
            for number, message in enumerate(self.messages)
            for index, part in enumerate(message.parts)
            if part.image_url
        }

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def top(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def max_tool_calls(self) -> int:
        if not self.tools or self.tool_choice == "none":
            return 0
        return 1 if self.parallel_tool_calls is False or isinstance(self.tool_choice, NamedChoice) else sys.maxsize

    def template_variables(self) -> dict[str, Any]:
        given = (self.chat_template_kwargs or {}) | self._own_variables()
        continues = given.get("continue_final_message", False)
        defaults = {"tools": None, "add_generation_prompt": not continues, "continue_final_message": continues}
        if self.reasoning_effort:
            defaults["enable_thinking"] = self.reasoning_effort != "none"
        return defaults | given

    def needs_from_template(self) -> dict[str, tuple[str, ...]]:
        """For each field that only the template can honour, the names of which it has to read one."""
        needs = {
            "tools": (self.tools, ("tools",)),
            "documents": (self.documents, ("documents",)),
            "reasoning_effort": (self.reasoning_effort, ("reasoning_effort", "enable_thinking")),
            "a message with tool_calls": (any(message.tool_calls for message in self.messages), ("tool_calls",)),
        }
        return {field: names for field, (is_set, names) in needs.items() if is_set}

    def _own_variables(self) -> dict[str, Any]:
        variables = {
            "tools": [tool.for_template() for tool in self.tools or ()] or None,
            "documents": self.documents or None,
            "reasoning_effort": self.reasoning_effort,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return {name: value for name, value in variables.items() if value is not None}

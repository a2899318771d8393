"""The body of a chat request, and the conversation that it holds."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api.chat.callers import ChatCall
from engine.api.chat.conversation import Conversation, ReasoningEffort, Tool
from engine.api.chat.expected import Expected
from engine.api.common.labels import Labelled
from engine.api.openai.chat_messages import ChatMessage
from engine.api.openai.requests import GenerationRequest, NonNegative
from engine.api.openai.unused_fields import IMAGE_SETTINGS

# These are arguments of transformers' renderer, and so cannot be variables of a template.
_RESERVED_VARIABLES = {"messages", "conversations", "chat_template", "return_assistant_tokens_mask"}
# These variables of a template are also fields of the request.
_OWN_FIELDS = {"tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message"}


class FunctionDefinition(Labelled):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def translated(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class ChatTool(Labelled):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(Labelled):
    name: str


class NamedChoice(Labelled):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_tokens: NonNegative | None = None
    max_completion_tokens: NonNegative | None = None
    logprobs: bool | None = None
    top_logprobs: NonNegative | None = None
    tools: Annotated[list[ChatTool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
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
        has_images = any(part.image_url for message in self.messages for part in message.parts)
        if self.truncate_prompt_tokens and has_images:
            raise ValueError("truncate_prompt_tokens cannot cut a prompt with images")
        for name in IMAGE_SETTINGS:
            if getattr(self, name, None) and has_images:
                raise ValueError(f"{name} is not supported with images: resize or convert the image itself")
        for name, value in self._variables.items():
            if name in _RESERVED_VARIABLES:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}")
            if self._own_field(name) not in (None, [], value):
                raise ValueError(f"chat_template_kwargs sets {name!r} against another field of the request")
        if self.must_call and not self.callable_functions:
            raise ValueError("tool_choice asks for a call of a function that is not among the tools")
        if self.grammar_field and (self._continues or not self._adds_generation_prompt):
            raise ValueError(f"{self.grammar_field} needs a new message: add_generation_prompt must be true")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    @property
    def callable_functions(self) -> dict[str, FunctionDefinition]:
        """The functions that the reply may call, by the request's field that has their schema."""
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None
        return {
            f"tools[{index}].function.parameters": tool.function
            for index, tool in enumerate(self.tools or ())
            if self.tool_choice != "none" and named in (None, tool.function.name)
        }

    @property
    def grammar_field(self) -> str | None:
        expected = self.expected()
        return expected.grammar_field if expected.needs_grammar else None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def logprobs_top_k(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def call(self) -> ChatCall:
        return ChatCall(
            model=self.model,
            conversation=self.conversation(),
            expected=self.expected(),
            sampling=self.sampling("top_logprobs"),
            add_special_tokens=bool(self.add_special_tokens),
            skip_special_tokens=self.skip_special_tokens is not False,
            include_stop=bool(self.include_stop_str_in_output),
        )

    def expected(self) -> Expected:
        return Expected(
            tools={field: function.translated() for field, function in self.callable_functions.items()},
            must_call=self.must_call,
            parallel_calls=self.parallel_tool_calls is not False and not isinstance(self.tool_choice, NamedChoice),
            json_schema=self.json_schema,
            json_schema_field="response_format",
            separate_reasoning=self.separate_reasoning is not False,
        )

    def conversation(self) -> Conversation:
        return Conversation(
            messages=tuple(message.translated(f"messages[{number}]") for number, message in enumerate(self.messages)),
            tools=tuple(tool.function.translated() for tool in self.tools or ()),
            documents=tuple(self.documents or ()),
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self._adds_generation_prompt,
            continue_final_message=self._continues,
            template_variables={name: value for name, value in self._variables.items() if not self._own_field(name)},
        )

    @property
    def _variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs or {}

    @property
    def _continues(self) -> bool | str:
        return self.continue_final_message or self._variables.get("continue_final_message") or False

    @property
    def _adds_generation_prompt(self) -> bool:
        if self.add_generation_prompt is not None:
            return self.add_generation_prompt
        return bool(self._variables.get("add_generation_prompt", not self._continues))

    def _own_field(self, variable: str) -> Any:
        """Returns the request's own field for a template's variable, as JSON, or None."""
        if variable not in _OWN_FIELDS:
            return None
        return self.model_dump(include={variable}, exclude_none=True).get(variable)

"""The body of a Responses request, and the chat call that it stands for."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api.chat.callers import ChatCall
from engine.api.chat.conversation import Conversation, Message, ReasoningEffort
from engine.api.chat.expected import Expected
from engine.api.chat.sampling import Sampling
from engine.api.common import checks
from engine.api.common.bodies import Body, Positive, Strings, brief
from engine.api.openai.requests import NamedSchema
from engine.api.openai.responses.items import AdditionalTools, Item, Items, MessageItem, messages_of
from engine.api.openai.responses.tools import OfferedTool, Tools, offered_tools, shown_name
from engine.api.openai.responses.unions import Unsupported, by_type, member
from engine.api.openai.unused_fields import check_unused
from engine.records.errors import UserError

# These concern transport, routing, or the tools that run at OpenAI, and so change nothing here.
_HARMLESS = {"access_programs", "client_metadata", "max_tool_calls", "storage_routing", "stream_options"}
_ADVICE = {
    "background": "wait for the reply, or stream it",
    "context_management": "shorten the input in the client",
    "conversation": "use previous_response_id",
    "prompt": "send instructions and input",
    "top_logprobs": "use chat completions, or read a rollout's logprobs",
}
_LOGPROBS = "message.output_text.logprobs"


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if (self.type == "json_schema") != ("schema_" in self.model_fields_set):
            raise ValueError("schema goes with the type 'json_schema', and only with that")
        return self

    @property
    def enforced(self) -> dict[str, Any] | None:
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.schema_}[self.type]


class TextOptions(Body):
    format: TextFormat | None = None
    # No open model has such a control, and the Agents SDK and Codex set it without being asked to.
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Body):
    effort: ReasoningEffort | None = None
    # A reply has the reasoning itself, and no summary of it.
    summary: Literal["none", "auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    # The chat template decides which turns' reasoning the model sees.
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(fail_fast=True)]


_ToolChoice = Annotated[
    Annotated[NamedTool, member("function")]
    | Annotated[NamedTool, member("custom")]
    | Annotated[AllowedTools, member("allowed_tools")]
    | Unsupported,
    by_type("function", "custom", "allowed_tools"),
]


class ResponsesRequest(Body):
    """As at OpenAI, a null means the field's default."""

    model: str
    input: str | Items = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    include: Strings | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    # Input is never cut: under either value, a prompt that does not fit is refused.
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Positive | None = None
    temperature: checks.Temperature | None = None
    top_p: checks.TopP | None = None
    # OpenAI lacks these, but other servers take them.
    seed: checks.Seed | None = None
    top_k: checks.TopK | None = None
    presence_penalty: checks.Penalty | None = None
    frequency_penalty: checks.Penalty | None = None

    @classmethod
    def check_unknown(cls, name: str, value: Any) -> None:
        if value and name in _ADVICE:
            raise ValueError(f"the field {brief(name)} is not supported: {_ADVICE[name]}")
        if name not in _HARMLESS:
            check_unused(name, value)

    @model_validator(mode="after")
    def _refuse_logprobs(self) -> Self:
        if _LOGPROBS in (self.include or ()):
            raise ValueError(f"include cannot have {_LOGPROBS!r}: {_ADVICE['top_logprobs']}")
        return self

    @property
    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def offered(self, items: dict[str, Item]) -> dict[str, OfferedTool]:
        added = {f"{field}.tools": item.tools for field, item in items.items() if isinstance(item, AdditionalTools)}
        return offered_tools({"tools": self.tools or [], **added})

    def call(self, items: dict[str, Item], offered: dict[str, OfferedTool]) -> ChatCall:
        """`items` are the whole conversation's, by their fields, and `offered` its tools."""
        instructions = [Message("system", (self.instructions,))] if self.instructions else []
        if not (messages := (*instructions, *messages_of(items))):
            raise UserError("input has no message")
        return ChatCall(
            model=self.model,
            conversation=Conversation(
                messages=messages,
                tools=tuple(tool.shown for tool in offered.values()),
                reasoning_effort=self.reasoning.effort if self.reasoning else None,
                effort_field="reasoning.effort",
            ),
            expected=self._expected(offered),
            sampling=Sampling(
                stream=bool(self.stream),
                max_tokens=self.max_output_tokens,
                lowers_max_tokens=True,
                seed=self.seed,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
            ),
        )

    def _expected(self, offered: dict[str, OfferedTool]) -> Expected:
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            mode, names = choice, [] if choice == "none" else list(offered)
        else:
            assert isinstance(choice, NamedTool | AllowedTools)
            mode, named = (choice.mode, choice.tools) if isinstance(choice, AllowedTools) else ("required", [choice])
            names = [shown_name(tool.name, tool.namespace) for tool in named]
        if unknown := [name for name in names if name not in offered]:
            raise UserError(f"tool_choice names {brief(unknown[0])}, which is not among the tools")
        if mode == "required" and not names:
            raise UserError("tool_choice asks for a call, but there are no tools to choose from")
        return Expected(
            tools={f"{offered[name].field}.parameters": offered[name].shown for name in names},
            must_call=mode == "required",
            parallel_calls=self.parallel_tool_calls is not False and not isinstance(choice, NamedTool),
            json_schema=self.text.format.enforced if self.text and self.text.format else None,
            json_schema_field="text.format",
        )

"""The body of a request for a message, and the call that it translates to."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api.anthropic.blocks import Text
from engine.api.anthropic.messages import InputMessage, system_turns
from engine.api.anthropic.thinking import ContextManagement, EffortConfig, ThinkingConfig
from engine.api.anthropic.tools import ClientTool, ToolChoice
from engine.api.chat.callers import ChatCall
from engine.api.chat.conversation import Conversation, Message, ReasoningEffort
from engine.api.chat.expected import Expected
from engine.api.chat.sampling import Sampling
from engine.api.common import checks
from engine.api.common.bodies import Body, Count, Strings
from engine.api.common.labels import PRIVATE_PREFIXES
from engine.records.errors import UserError

# These are labels, or hints about speed, billing or transport. Ignoring them changes no result.
_HARMLESS = frozenset(
    {
        "anthropic_beta",
        "anthropic_version",
        "betas",
        "cache_control",
        "diagnostics",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
)


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class CountRequest(Body):
    """A request to count a prompt's tokens. It may have all fields of a request for a message, as clients reuse one."""

    model: str
    messages: Annotated[list[InputMessage], Field(min_length=1, fail_fast=True)]
    system: str | Annotated[list[Text], Field(fail_fast=True)] | None = None
    tools: Annotated[list[ClientTool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    # This is where the beta of structured outputs had `output_config.format`, and LiteLLM sends it here.
    output_format: OutputFormat | None = None
    max_tokens: Count | None = None
    stream: bool | None = None
    stop_sequences: Strings | None = None
    temperature: checks.Temperature | None = None
    top_p: checks.TopP | None = None
    top_k: checks.TopK | None = None

    @classmethod
    def check_unknown(cls, name: str, value: Any) -> None:
        if name not in _HARMLESS and not name.startswith(PRIVATE_PREFIXES):
            super().check_unknown(name, value)

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.output_format and self.output_config and self.output_config.format not in (None, self.output_format):
            raise ValueError("output_format and output_config.format differ; give one of them")
        if self._choice.must_call and not any(map(self._choice.allows, self.tools or ())):
            raise ValueError("tool_choice asks for a call of a tool that is not among the tools")
        return self

    def call(self) -> ChatCall:
        turns = self._turns()
        # A last turn of the assistant's is a prefill, which the reply continues.
        has_prefill = turns[-1].role == "assistant" and not turns[-1].tool_calls
        tools = self._loaded_tools()
        expected = self._expected(tools)
        if has_prefill and expected.needs_grammar:
            raise UserError(f"{expected.grammar_field} is not supported with a prefill: end with a user's message")
        conversation = Conversation(
            messages=tuple(turns),
            tools=tuple(tool.translated() for tool in tools.values()),
            reasoning_effort=self._reasoning_effort,
            effort_field="thinking.type 'disabled'",
            # Thinking is a permission at Anthropic, and Claude Code gives it to every model.
            requires_effort=self._reasoning_effort == "none",
            add_generation_prompt=not has_prefill,
            continue_final_message=has_prefill,
        )
        sampling = Sampling(
            stream=bool(self.stream),
            max_tokens=self.max_tokens,
            # As at Anthropic, a reply that reaches the end of the context stops there and says so.
            lowers_max_tokens=True,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences or (),
        )
        return ChatCall(model=self.model, conversation=conversation, expected=expected, sampling=sampling)

    def _turns(self) -> list[Message]:
        last_user = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=-1)
        turns = list(system_turns(self.system or ""))
        for at, message in enumerate(self.messages):
            if not (message.clear_at == "next_user_message" and at < last_user):
                turns += message.turns(f"messages[{at}]")
        for edit in self.context_management.edits if self.context_management else ():
            turns = edit.applied(turns)
        if turns and turns[-1].role == "assistant" and not (turns[-1].text or turns[-1].tool_calls):
            if turns[-1].reasoning:
                raise UserError("the last message has only thinking, but a prefill needs text to continue")
            # An empty prefill asks for an ordinary reply.
            turns.pop()
        if not turns:
            raise UserError("messages has nothing to show to the model")
        return turns

    def _loaded_tools(self) -> dict[str, ClientTool]:
        """Returns the tools that the model is shown, by the request's field that has their schema."""
        tools = self.tools or []
        loaded = {self._choice.name}
        if any(tool.defer_loading for tool in tools):
            loaded |= {name for message in self.messages for name in message.referenced_tools}
        shown = {
            f"tools[{index}].input_schema": tool
            for index, tool in enumerate(tools)
            if not tool.defer_loading or tool.name in loaded
        }
        if tools and not shown:
            raise UserError("every tool has defer_loading, so the model could never load one")
        return shown

    def _expected(self, tools: dict[str, ClientTool]) -> Expected:
        choice = self._choice
        return Expected(
            tools={field: tool.translated() for field, tool in tools.items() if choice.allows(tool)},
            must_call=choice.must_call,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            json_schema=self._format.schema_ if self._format else None,
            json_schema_field="output_format" if self.output_format else "output_config.format",
        )

    @property
    def _choice(self) -> ToolChoice:
        return self.tool_choice or ToolChoice(type="auto")

    @property
    def _format(self) -> OutputFormat | None:
        return self.output_format or (self.output_config.format if self.output_config else None)

    @property
    def _reasoning_effort(self) -> ReasoningEffort | None:
        """The effort for the template. A system message can change the request's, and the latest change holds."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        asked = next((config.effort for config in reversed(configs) if config and config.effort), None)
        return self.thinking.reasoning_effort(asked) if self.thinking else asked


class MessageRequest(CountRequest):
    max_tokens: Count

    @model_validator(mode="after")
    def _refuse_unanswered_call(self) -> Self:
        if any(block.type == "tool_use" for block in self.messages[-1].blocks):
            raise ValueError("the last message has a tool_use block, so a message with its tool_result must follow")
        return self

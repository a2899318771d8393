"""A model's chat template: turns a conversation into a prompt that shows all of it, or refuses it by name."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from engine.api.chat.conversation import Conversation, ImagePart, Message, Part, ReasoningEffort
from engine.api.chat.formats import has_tool_format
from engine.api.chat.templates.abilities import EFFORTS, Abilities
from engine.api.chat.templates.jinja import Jinja, TemplateError
from engine.api.chat.templates.messages import fit_messages, in_default_tool_format, without_stray_turn_ends
from engine.api.chat.templates.tools import fit_tool
from engine.api.chat.tokenizer import escape, unescape
from engine.records.errors import UserError

# Nemotron's templates have a switch for shorter reasoning. Each is on up to this effort.
_EFFORT_SWITCHES: dict[str, ReasoningEffort] = {"low_effort": "low", "medium_effort": "medium"}


@dataclass(frozen=True)
class Rendered:
    # This is the prompt for the tokenizer, in which markers that messages spell stay plain text.
    escaped: str
    # The images are in the prompt's order.
    images: list[ImagePart]
    # This is true if the prompt ends inside the reply's message.
    has_begun: bool
    # These are the source of the template that was used, and the model's own response template.
    source: str
    response_template: dict[str, Any] | None

    @cached_property
    def text(self) -> str:
        return unescape(self.escaped)


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        named_tokens: Mapping[str, str] | None = None,
        special_tokens: Collection[str] = (),
        response_template: dict[str, Any] | None = None,
    ) -> None:
        """`sources` are the model's templates by name, and `named_tokens` variables such as `bos_token`."""
        self._response_template = response_template
        self._variants = {
            with_tools: _Variant(Jinja(source, named_tokens or {}), special_tokens, with_tools)
            for with_tools, name in ((False, "default"), (True, "tool_use"))
            if (source := sources.get(name, sources.get("default")))
        }

    def render(self, conversation: Conversation) -> Rendered:
        if (variant := self._variants.get(bool(conversation.tools))) is None:
            raise UserError("this model has no chat template; use completions")
        jinja, can = variant.jinja, variant.abilities
        uses_tools = conversation.tools or any(message.tool_calls for message in conversation.messages)
        # A model with a response template writes its calls in the format that this describes.
        if uses_tools and not (variant.has_tool_format or self._response_template):
            written = in_default_tool_format(conversation.messages, conversation.tools, can)
            conversation = replace(conversation, messages=tuple(written), tools=())
        variant.check_reads(conversation)
        conversation = variant.escaped(conversation)
        messages = fit_messages(conversation.messages, can)
        tools = [fit_tool(tool, jinja, can) for tool in conversation.tools]
        variables = {
            **variant.effort_variables(conversation),
            **conversation.template_variables,
            **({"documents": list(conversation.documents)} if conversation.documents else {}),
            "add_generation_prompt": conversation.add_generation_prompt,
            "continue_final_message": conversation.continue_final_message,
        }
        try:
            prompt = jinja.render(messages, tools, variables)
        except TemplateError as error:
            cause = unescape(str(error))[:300]
            raise UserError(f"the model's chat template refuses these messages: {cause}") from error
        return Rendered(
            escaped=without_stray_turn_ends(prompt, can),
            images=[image for message in messages for image in message.images],
            has_begun=bool(conversation.add_generation_prompt or conversation.continue_final_message),
            source=jinja.source,
            response_template=self._response_template,
        )


@dataclass(frozen=True)
class _Variant:
    """The template for conversations with tools, or that for those without."""

    jinja: Jinja
    special_tokens: Collection[str]
    with_tools: bool

    @cached_property
    def abilities(self) -> Abilities:
        return Abilities.of(self.jinja, with_tools=self.with_tools)

    @cached_property
    def has_tool_format(self) -> bool:
        return has_tool_format(self.jinja.source)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.jinja.source))

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Matches the special tokens that give a prompt its structure. Any others are the users' own to use."""
        written = "\n".join([self.jinja.source, self.abilities.example, *self.jinja.named_tokens.values()])
        markers = [re.escape(token) for token in self.special_tokens if token in written]
        return re.compile("|".join(markers) or "(?!)")

    def check_reads(self, conversation: Conversation) -> None:
        needs = {
            "tools": conversation.tools,
            "documents": conversation.documents,
            "tool_calls": any(message.tool_calls for message in conversation.messages),
        }
        for name, is_needed in needs.items():
            if is_needed and name not in self._words:
                raise _unsupported(name)

    def escaped(self, conversation: Conversation) -> Conversation:
        """Escapes the markers in all texts, so that a web page in a tool's result cannot forge a turn."""
        # A message that is to be continued is the start of the reply, in the model's own format.
        count = len(conversation.messages) - bool(conversation.continue_final_message)
        messages = tuple(_with_whole_texts(message) for message in conversation.messages[:count])
        return replace(
            conversation,
            messages=self._escaped(messages) + conversation.messages[count:],
            tools=self._escaped(conversation.tools),
            documents=self._escaped(conversation.documents),
        )

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.sub(lambda marker: escape(marker[0]), value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._escaped, value))
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, ImagePart | type):
            return replace(value, **{field.name: self._escaped(getattr(value, field.name)) for field in fields(value)})
        return value

    def effort_variables(self, conversation: Conversation) -> dict[str, Any]:
        """Returns the variables that ask for the nearest effort that the template knows, the higher of two."""
        if (effort := conversation.reasoning_effort) is None:
            return {}
        thinks = effort != "none"
        level = EFFORTS.index(effort)
        # With no switch, the model either always reasons or never does.
        is_so_anyway = self.abilities.opens_reasoning if thinks else "think" not in self._words
        if self._words.isdisjoint({"reasoning_effort", "enable_thinking"}) and not is_so_anyway:
            if not conversation.requires_effort:
                return {}
            raise _unsupported(conversation.effort_field)
        known = [each for each in reversed(self.abilities.efforts) if each != "none" or not thinks]
        nearest = min(known, key=lambda each: abs(EFFORTS.index(each) - level), default=effort)
        switches = {name: thinks and level <= EFFORTS.index(most) for name, most in _EFFORT_SWITCHES.items()}
        return {"reasoning_effort": nearest, "enable_thinking": thinks, **switches}


def _with_whole_texts(message: Message) -> Message:
    """Joins neighbouring texts, which could spell a marker between them."""
    parts: list[Part] = []
    for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
        neighbours = list(run)
        parts += ["".join(map(str, neighbours))] if is_text else neighbours
    return replace(message, parts=tuple(parts))


def _unsupported(name: str) -> UserError:
    return UserError(f"{name} is not supported by this model: its chat template would leave that out")

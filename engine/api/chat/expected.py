"""What a request asks of its reply. The reply's grammar and its parser both follow this one record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.api.chat.conversation import Tool


@dataclass(frozen=True)
class Expected:
    # The tools that the reply may call. Each stands under the request's field for its schema, which errors name.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    parallel_calls: bool = True
    json_schema: dict[str, Any] | None = None
    json_schema_field: str = "the reply's schema"
    separate_reasoning: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or self.json_schema is not None or any(tool.strict for tool in self.tools.values())

    @property
    def grammar_field(self) -> str:
        """The part of the request that makes it need a grammar, as errors name it."""
        if self.must_call:
            return "tool_choice"
        return "a strict tool" if self.json_schema is None else self.json_schema_field

    def tool_named(self, name: str) -> Tool | None:
        return next((tool for tool in self.tools.values() if tool.name == name), None)

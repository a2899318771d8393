"""Writes samples in the format of OpenAI's chat completions."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.api.chat.callers import PreparedCall
from engine.api.chat.conversation import ToolCall
from engine.api.chat.generation import read_replies
from engine.api.chat.parsing.parser import ReplyParser
from engine.api.chat.replies import ending_of
from engine.api.chat.text import Piece
from engine.api.openai.chat_messages import new_call_id
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.replies import ChoiceState, ChoicesWriter, scored
from engine.records.sampling import Completion, PromptScores, Samples


class ChatCompletionWriter(ChoicesWriter[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, prepared: PreparedCall) -> None:
        super().__init__(request, [prepared.prompt], [prepared.sample], prepared.tokenizer)
        self._prepared = prepared
        self._parsers: dict[int, ReplyParser] = {}

    async def whole(self, results: Sequence[Samples]) -> dict[str, Any]:
        if self._request.logprobs_top_k or self._request.return_prompt_text:
            # These make even a short reply large.
            return await super().whole(results)
        return await read_replies(partial(self._whole, results), results[0])

    def _opening(self, scores: PromptScores | None) -> dict[str, Any]:
        text = {"prompt_text": self._prepared.prompt_text()} if self._request.return_prompt_text else {}
        return self._about_prompt(0, scores) | text

    def _content(
        self, choice: ChoiceState, gained: Completion, pieces: list[Piece], scores: PromptScores | None
    ) -> dict[str, Any]:
        if not choice.has_begun:
            self._parsers[choice.index] = ReplyParser(
                self._prepared.plan, skip_special_tokens=self._skip_special_tokens
            )
        parser = self._parsers[choice.index]
        next_index = parser.call_count
        parts = parser.add(pieces, ending_of(choice.text, gained.stop_reason))
        message: dict[str, Any] = {} if choice.has_begun else {"role": "assistant"}
        message["content"] = parts.content or (None if parts.tool_calls and not self._request.stream else "")
        if parts.reasoning and self._request.include_reasoning is not False:
            # Some clients read reasoning under one of these names, and some under the other.
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        if parts.tool_calls:
            message["tool_calls"] = [_tool_call(index, call) for index, call in enumerate(parts.tool_calls, next_index)]

        fields: dict[str, Any] = {"delta" if self._request.stream else "message": message}
        if gained.stop_reason == "stop" and parser.call_count:
            fields["finish_reason"] = "tool_calls"
        if (top_k := self._request.logprobs_top_k) is not None:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
                for token, logprob, top in scored(gained.tokens, gained.logprobs, gained.top, top_k)
            ]
            fields["logprobs"] = {"content": entries}
        return fields

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(self._tokenizer.bytes_of(token))}


def _tool_call(index: int, call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"index": index, "id": new_call_id(), "type": "function", "function": function}

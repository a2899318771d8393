"""Samples in the format of OpenAI's chat completions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.api.chat.tokenizer import Prompt, Tokenizer
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.parsing import MessageStream, Parts
from engine.api.openai.replies import Choice, Replies, scored
from engine.api.openai.text import Piece, joined
from engine.records.sampling import Completion, PromptScores, Sample

if TYPE_CHECKING:
    from engine.api.openai.chat_template import Chat


class ChatReplies(Replies[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request: ChatRequest,
        prompts: Sequence[Prompt],
        samples: Sequence[Sample],
        tokenizer: Tokenizer,
        chat: "Chat",
    ) -> None:
        super().__init__(request, prompts, samples, tokenizer)
        self._chat = chat
        self._messages: dict[int, MessageStream] = {}

    def _opening(self, scores: PromptScores | None) -> dict[str, Any]:
        text = {"prompt_text": self._chat.prompt} if self._request.return_prompt_text else {}
        return self._about_prompt(0, scores) | text

    def _content(
        self, choice: Choice, gained: Completion, pieces: list[Piece], scores: PromptScores | None
    ) -> dict[str, Any]:
        parts = self._parts(choice, pieces, gained.stop_reason)
        message: dict[str, Any] = {} if choice.has_begun else {"role": "assistant"}
        message["content"] = parts.content or (None if parts.tool_calls and not self._request.stream else "")
        if parts.reasoning and self._request.include_reasoning is not False:
            # Clients know it under one name or the other.
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        if parts.tool_calls:
            message["tool_calls"] = parts.tool_calls

        fields: dict[str, Any] = {"delta" if self._request.stream else "message": message}
        if gained.stop_reason == "stop" and choice.index in self._messages and self._messages[choice.index].tool_calls:
            fields["finish_reason"] = "tool_calls"
        if self._request.top is not None:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
                for token, logprob, top in scored(gained.tokens, gained.logprobs, gained.top, self._request.top)
            ]
            fields["logprobs"] = {"content": entries}
        return fields

    def _parts(self, choice: Choice, pieces: list[Piece], stop_reason: str | None) -> Parts:
        chat, skip = self._chat, self._skip_special_tokens
        if chat.new_parser is None:
            return Parts(joined(pieces, skip_special_tokens=skip))
        if not choice.has_begun:
            self._messages[choice.index] = MessageStream(
                chat.new_parser,
                chat.reply_start,
                self._request.max_tool_calls,
                skip_special_tokens=skip,
                is_json=self._request.json_schema is not None,
            )
        return self._messages[choice.index].add(pieces, stop_reason)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(self._tokenizer.bytes_of(token))}

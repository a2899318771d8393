"""Samples a rollout's call and records it. A reply is stored whole before its end is sent, or it is not stored.

The server may be killed, or the client may leave, between storing a reply and sending it. The agent has then never seen
that reply, so its retry takes the reply's place. To know of that, a call is marked once it has been answered.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from engine.api.chat.callers import PreparedCall
from engine.api.chat.conversation import Message
from engine.api.chat.generation import read_replies
from engine.api.chat.parsing.parts import Ending
from engine.api.chat.replies import ReplyDecoder
from engine.api.chat.templates.jinja import template_message
from engine.api.common.services import Services
from engine.api.rollouts.matching import ConversationKeys, reasoning_key
from engine.records.base import encode
from engine.records.errors import ServerError
from engine.records.images import Images
from engine.records.rollouts import PromptImages, RecordedCall
from engine.records.sampling import Completion, Progress, Sample, Samples
from engine.scheduling.sampling.rollouts import no_such_rollout
from engine.store.rollouts import Rollout, StoredCall
from engine.store.sessions import direct_session


@dataclass(frozen=True, kw_only=True)
class CallPlacement:
    """Where a call stands among its rollout's earlier ones."""

    # The call's messages are this call's, its reply, and then `new_messages`.
    follows: int | None
    new_messages: Sequence[Message]
    # The prompt's first `start` tokens are this call's prompt and reply. It is None if the call starts a sequence.
    parent: int | None
    start: int
    new_images: Images | None
    # This is true if the prompt shows any reasoning.
    has_reasoning: bool


def call_id(rollout_id: str, number: int) -> str:
    return f"{rollout_id}:{number}"


class Recorder:
    """Wraps a prepared call's `run`, so that each of its replies is stored as a call of the rollout."""

    def __init__(
        self,
        services: Services,
        rollout: Rollout,
        prepared: PreparedCall,
        keys: ConversationKeys,
        placement: CallPlacement,
        until_answered: ExitStack,
    ) -> None:
        self._store = services.store
        self._open_rollouts = services.scheduler.rollouts
        self._rollout = rollout
        self._prepared = prepared
        self._keys = keys
        self._placement = placement
        self._until_answered = until_answered

    async def run(self, sample: Sample, on_progress: Callable[[Progress], None] | None) -> Samples:
        last: list[Progress] = []

        def hold_back_last(progress: Progress) -> None:
            # A client may send its next call as soon as it has seen the end of this reply.
            if on_progress and not progress.gained.stop_reason:
                on_progress(progress)
            else:
                last.append(progress)

        call = self._until_answered.enter_context(self._open_rollouts.running(self._rollout.id, self._keys.of_messages))
        with call.scope:
            params = replace(sample.params, seed=_seed_of_attempt(sample.params.seed, call.attempt))
            sample = replace(sample, params=params, is_recorded=self._rollout.record_stability_info)
            result = await self._prepared.run(sample, hold_back_last if on_progress else None)
            replies = await read_replies(partial(self._replies, result), result)
            numbers = self._record(result, replies, call.attempt)
        if call.scope.cancel_called:
            raise no_such_rollout()
        await self._store.database.durable()
        self._until_answered.enter_context(self._answering(numbers))
        for progress in last:
            assert on_progress
            on_progress(progress)
        return result

    @contextmanager
    def _answering(self, numbers: list[int]) -> Iterator[None]:
        """Marks the calls as answered, unless the request ends with an error."""
        yield
        # The client has its reply by now, so a full disk cannot be reported to it.
        with suppress(ServerError):
            self._store.rollouts.mark_answered(self._rollout.id, numbers)

    def _replies(self, result: Samples) -> list[tuple[Message, Ending]]:
        replies = []
        for completion in result.completions:
            decoder = ReplyDecoder(self._prepared)
            parts = decoder.add(completion)
            assert decoder.ending
            reply = Message("assistant", (parts.content,), parts.reasoning, tuple(parts.tool_calls))
            replies.append((reply, decoder.ending))
        return replies

    def _record(self, result: Samples, replies: list[tuple[Message, Ending]], attempt: int) -> list[int]:
        """Stores each reply as a call, and returns their numbers."""
        if (rollout := self._store.rollouts.find(self._rollout.id)) is None:
            raise no_such_rollout()
        files = self._placement.new_images.files if self._placement.new_images else {}
        messages_key, follows = self._keys.of_messages, self._placement.follows
        with self._store.database.transaction():
            numbers = self._store.rollouts.make_room(rollout, messages_key, attempt, follows, len(replies))
            for index, (completion, (reply, ending)) in enumerate(zip(result.completions, replies, strict=True)):
                number = numbers[index]
                record = self._recorded_call(completion, reply, ending, result.cached_tokens)
                length = len(self._prepared.sample.prompt) + len(completion.tokens)
                row = self._row(number, attempt, completion, reply, record)
                self._store.rollouts.add_call(rollout.owner, row, length, files)
                if result.records:
                    # These outlive the rollout, which a trainer may delete before it trains on what it has read.
                    session_id, name = direct_session(rollout.owner), call_id(rollout.id, number)
                    self._store.journal.sampling_records.add(session_id, name, [result.records[index]])
        return numbers

    def _recorded_call(self, completion: Completion, reply: Message, ending: Ending, cached: int) -> RecordedCall:
        return RecordedCall(
            follows=self._placement.follows,
            messages=tuple(map(_as_json, self._placement.new_messages)),
            reply=_as_json(reply),
            ending=ending,
            logprobs=completion.logprobs,
            overridden=completion.overridden,
            cached_tokens=cached,
            created_at=time.time(),
        )

    def _row(
        self, number: int, attempt: int, completion: Completion, reply: Message, record: RecordedCall
    ) -> StoredCall:
        placement = self._placement
        tokens = np.concatenate([self._prepared.sample.prompt[placement.start :], completion.tokens], dtype=np.int32)
        return StoredCall(
            rollout_id=self._rollout.id,
            number=number,
            parent=placement.parent,
            messages_key=self._keys.of_messages,
            attempt=attempt,
            reply_key=self._keys.with_reply(reply),
            reasoning_key=reasoning_key(reply),
            has_reasoning=placement.has_reasoning or bool(reply.reasoning),
            is_answered=False,
            images=encode(PromptImages(placement.new_images.spans)) if placement.new_images else None,
            tokens=tokens.tobytes(),
            record=encode(record),
        )


def _seed_of_attempt(seed: int, attempt: int) -> int:
    """Returns a call's seed. Noise is made from the seed and the prompt, so only a repeated prompt needs another."""
    return seed if attempt == 1 else xxhash.xxh3_64_intdigest(b"%d %d" % (seed, attempt)) >> 1


def _as_json(message: Message) -> bytes:
    """Returns a message as chat templates take it. An image's file is kept with its sequence instead."""
    return msgspec.json.encode(template_message(message, reasoning_fields=("reasoning_content",)))

"""Prepares the calls that come through a rollout's URL. A call that goes on from an earlier one extends its tokens."""

import dataclasses
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from engine.api.chat.callers import Caller, ChatCall, PreparedCall, prepared_call, rendered_prompt, run_prompt_work
from engine.api.chat.conversation import Message
from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.chat.images import with_images
from engine.api.chat.loading import chat_format_of
from engine.api.chat.templates.template import Rendered
from engine.api.chat.tokenizer import Prompt
from engine.api.chat.weights import ServedWeights
from engine.api.common.access import Access
from engine.api.rollouts.appending import appended
from engine.api.rollouts.matching import ConversationKeys, EarlierReply, reasoning_key
from engine.api.rollouts.recording import CallPlacement, Recorder
from engine.api.rollouts.requests import under_rollout
from engine.records.images import Images
from engine.records.launch import ModelInfo
from engine.store.rollouts import CallLink, Rollout

# This much of a message's reasoning is looked for in a prompt, to tell whether the template shows it.
_REASONING_SAMPLE = 16


class _Earlier(NamedTuple):
    """The recorded call that a new one goes on from, with the tokens and images of its prompt and reply."""

    reply: EarlierReply
    call: CallLink
    tokens: "array[int]"
    images: Images | None


class _Prompted(NamedTuple):
    rendered: Rendered
    prompt: Prompt
    placement: CallPlacement


class RolloutCaller(Caller):
    """An agent that holds a rollout's secret. It samples the rollout's weights, whatever model it names."""

    def __init__(
        self, access: Access, grammar_checks: GrammarChecks, rollout: Rollout, until_answered: ExitStack
    ) -> None:
        """`until_answered` is closed once the request's reply has been sent."""
        super().__init__(access, grammar_checks)
        self.rollout_id = rollout.id
        self._rollout = rollout
        self._until_answered = until_answered
        self._store = access.services.store
        sampler = self._store.samplers.get(rollout.id)
        self._weights = ServedWeights(rollout.owner, access.services.models.of(sampler.base_model), sampler)

    def weights(self, model: str) -> ServedWeights:
        return self._weights

    async def prepare(self, call: ChatCall) -> PreparedCall:
        call = self._adapted(call)
        self.check_count(call.sampling.count)
        model = self._weights.served.info
        keys = ConversationKeys(call.conversation)
        prompt_of = self._prompter(call, keys)

        def work() -> tuple[PreparedCall, CallPlacement]:
            rendered, prompt, placement = prompt_of()
            return prepared_call(call, rendered, prompt, model, self._weights.run), placement

        prepared, placement = await run_prompt_work(work, call, model)
        services = self.access.services
        services.scheduler.rollouts.check_room(self._rollout, call.sampling.count, len(prepared.prompt.ids))
        prepared = await self._with_grammar(prepared)
        # A call for no tokens only warms the cache. It has no reply to record.
        has_reply = call.sampling.max_tokens != 0
        recorder = Recorder(services, self._rollout, prepared, keys, placement, self._until_answered)
        return dataclasses.replace(
            prepared,
            run=recorder.run if has_reply else prepared.run,
            prompt_text=lambda: prepared.tokenizer.decode(prepared.prompt.ids, skip_special_tokens=False),
        )

    async def count_tokens(self, call: ChatCall) -> int:
        call = self._adapted(call)
        prompt_of = self._prompter(call, ConversationKeys(call.conversation))
        return len((await run_prompt_work(prompt_of, call, self._weights.served.info)).prompt.ids)

    def _adapted(self, call: ChatCall) -> ChatCall:
        # An agent's reasoning effort was meant for another model, so one that cannot follow it does not refuse it.
        conversation = dataclasses.replace(call.conversation, requires_effort=False)
        sampling = under_rollout(call.sampling, self._rollout.sampling_params)
        if call.sampling.max_tokens == 0:
            sampling = dataclasses.replace(sampling, max_tokens=0)
        return dataclasses.replace(call, conversation=conversation, sampling=sampling)

    def _prompter(self, call: ChatCall, keys: ConversationKeys) -> Callable[[], _Prompted]:
        """Reads what the call goes on from, and returns the function that makes its prompt in a thread."""
        model = self._weights.served.info
        earlier = None if call.sampling.truncate_prompt_tokens else self._earlier(keys)
        user = self._rollout.owner
        return lambda: (earlier and self._extended(call, earlier, model)) or _afresh(call, earlier, model, user)

    def _earlier(self, keys: ConversationKeys) -> _Earlier | None:
        rollouts = self._store.rollouts
        for reply in reversed(keys.earlier_replies):
            if found := rollouts.call_with_reply(self._rollout.id, reply.key, reasoning_key(reply.message)):
                if not found.is_answered:
                    # The agent has the reply after all, so no retry may replace it.
                    rollouts.mark_answered(self._rollout.id, [found.number])
                tokens, images = rollouts.sequence_up_to(self._rollout.id, found.number)
                return _Earlier(reply, found, array("i", tokens), images)
        return None

    def _extended(self, call: ChatCall, earlier: _Earlier, model: ModelInfo) -> _Prompted | None:
        """Returns the earlier call's tokens and those of the new messages, unless the template would show less."""
        conversation = call.conversation
        more = appended(chat_format_of(model), conversation, earlier.reply, earlier.tokens[-1], model.context_length)
        if more is None:
            return None
        if earlier.call.has_reasoning and not (more.shows_earlier_reasoning or self._rollout.keep_reasoning):
            return None
        new_messages = conversation.messages[earlier.reply.end :]
        added = with_images(Prompt(more.ids), more.rendered.images, model) if more.rendered.images else Prompt(more.ids)
        start = len(earlier.tokens)
        new_images = added.images and Images(
            tuple(replace(span, start=start + span.start) for span in added.images.spans), added.images.files
        )
        placement = CallPlacement(
            follows=earlier.call.number,
            new_messages=new_messages,
            parent=earlier.call.number,
            start=start,
            new_images=new_images,
            has_reasoning=earlier.call.has_reasoning or _shows_reasoning(more.rendered, new_messages),
        )
        prompt = Prompt(earlier.tokens + array("i", added.ids), images=_joined(earlier.images, new_images))
        return _Prompted(more.rendered, prompt, placement)


def _afresh(call: ChatCall, earlier: _Earlier | None, model: ModelInfo, user: str) -> _Prompted:
    """Returns the prompt of a call that starts a new sequence."""
    rendered, prompt = rendered_prompt(call, model, user)
    messages = call.conversation.messages
    placement = CallPlacement(
        follows=earlier.call.number if earlier else None,
        new_messages=messages[earlier.reply.end :] if earlier else messages,
        parent=None,
        start=0,
        new_images=prompt.images,
        has_reasoning=_shows_reasoning(rendered, messages),
    )
    return _Prompted(rendered, prompt, placement)


def _shows_reasoning(rendered: Rendered, messages: Sequence[Message]) -> bool:
    samples = (message.reasoning.strip()[:_REASONING_SAMPLE] for message in reversed(messages))
    return any(sample and sample in rendered.text for sample in samples)


def _joined(earlier: Images | None, new: Images | None) -> Images | None:
    return Images(earlier.spans + new.spans, earlier.files | new.files) if earlier and new else earlier or new

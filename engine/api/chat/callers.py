"""Turns a chat call into a sample. Every protocol's routes go through a `Caller`, plainly or under a rollout's URL."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, TypeAlias, TypeVar

import anyio
from fastapi import Depends, Request
from msgspec.structs import replace

from engine.api.chat.conversation import Conversation
from engine.api.chat.expected import Expected
from engine.api.chat.formats import ReplyFormat
from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.chat.grammar.lark import Grammar
from engine.api.chat.grammar.replies import reply_grammars
from engine.api.chat.images import with_images
from engine.api.chat.loading import chat_format_of
from engine.api.chat.parsing.parser import ReplyPlan
from engine.api.chat.sampling import Sampling
from engine.api.chat.templates.template import Rendered
from engine.api.chat.tokenizer import Prompt, Tokenizer
from engine.api.chat.weights import ServedWeights, weights_named
from engine.api.common import checks
from engine.api.common.access import Access, access_of
from engine.api.common.images import DECODERS, vision_of
from engine.records.launch import ModelInfo
from engine.records.sampling import Progress, Sample, Samples

RunSample: TypeAlias = Callable[[Sample, Callable[[Progress], None] | None], Awaitable[Samples]]
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class ChatCall:
    """One request for an assistant's message, as a protocol has translated it."""

    model: str
    conversation: Conversation
    expected: Expected = field(default_factory=Expected)
    sampling: Sampling = field(default_factory=Sampling)
    add_special_tokens: bool = False
    skip_special_tokens: bool = True
    include_stop: bool = False


@dataclass(frozen=True, kw_only=True)
class PreparedCall:
    """A call that has passed every check, and is ready to be sampled by `run`."""

    call: ChatCall
    model: ModelInfo
    prompt: Prompt
    sample: Sample
    plan: ReplyPlan
    tokenizer: Tokenizer
    run: RunSample
    # Returns the prompt as text.
    prompt_text: Callable[[], str]


class Caller:
    """The user behind a request to the plain routes. A rollout has a subclass, which records its calls."""

    # Whatever a protocol keeps between calls must be kept apart by this as well as by the user.
    rollout_id: str | None = None

    def __init__(self, access: Access, grammar_checks: GrammarChecks) -> None:
        self.access = access
        self._grammar_checks = grammar_checks

    def weights(self, model: str) -> ServedWeights:
        return weights_named(self.access, model)

    async def prepare(self, call: ChatCall) -> PreparedCall:
        weights = self.weights(call.model)
        model = weights.served.info
        self.check_count(call.sampling.count)

        def work() -> PreparedCall:
            return prepared_call(call, *rendered_prompt(call, model, self.access.owner), model, weights.run)

        return await self._with_grammar(await run_prompt_work(work, call, model))

    async def count_tokens(self, call: ChatCall) -> int:
        """Returns the length of the call's prompt, without sampling or recording anything."""
        model = self.weights(call.model).served.info
        return await run_prompt_work(lambda: len(rendered_prompt(call, model, self.access.owner)[1].ids), call, model)

    def check_count(self, count: int) -> None:
        limit = self.access.services.settings.max_samples_per_request
        checks.check_at_most(count, limit, "n or best_of, times the prompts,", "--max-samples-per-request")

    async def constrained(self, samples: list[Sample], name: str, grammars: Iterator[Grammar]) -> list[Sample]:
        """Returns the samples under the first of the grammars that compiles. Errors call it by `name`."""
        grammar = await self._grammar_checks.first_that_compiles(self.access.owner, name, grammars)
        return [replace(one, params=replace(one.params, grammar=grammar.lark)) for one in samples]

    async def _with_grammar(self, prepared: PreparedCall) -> PreparedCall:
        expected = prepared.call.expected
        if not expected.needs_grammar:
            return prepared
        grammars = reply_grammars(prepared.plan, prepared.tokenizer.added_ids)
        [sample] = await self.constrained([prepared.sample], expected.grammar_field, grammars)
        return dataclasses.replace(prepared, sample=sample)


async def caller_of(request: Request) -> Caller:
    """Returns the caller that a rollout's URL has put in the request's state, or else the user whose key it has."""
    caller: Caller | None = getattr(request.state, "caller", None)
    return caller or Caller(await access_of(request), request.app.state.grammar_checks)


Calling = Annotated[Caller, Depends(caller_of)]


async def run_prompt_work(work: Callable[[], _Result], call: ChatCall, model: ModelInfo) -> _Result:
    """Runs work that tokenizes a call or reads its images, which would otherwise hold up everyone's requests."""
    if images := call.conversation.images:
        # A text-only model refuses the image here, before its template fails with a less clear error.
        vision_of(model, images[0].field)
    return await anyio.to_thread.run_sync(work, limiter=DECODERS if images else None)


def rendered_prompt(call: ChatCall, model: ModelInfo, user: str) -> tuple[Rendered, Prompt]:
    tokenizer, template = chat_format_of(model)
    rendered = template.render(call.conversation)
    truncation = call.sampling.truncation(model)
    prompt = tokenizer.prompt(
        rendered.escaped, model.context_length, truncation, add_special_tokens=call.add_special_tokens, user=user
    )
    return rendered, with_images(prompt, rendered.images, model) if call.conversation.images else prompt


def prepared_call(call: ChatCall, rendered: Rendered, prompt: Prompt, model: ModelInfo, run: RunSample) -> PreparedCall:
    """Returns the call as it is before any grammar is chosen. Of `rendered`, only the end must be the prompt's."""
    form = ReplyFormat.of(rendered.source, rendered.response_template)
    plan = ReplyPlan(form, call.expected, rendered.text if rendered.has_begun else "")
    [sample] = call.sampling.samples([prompt], model)
    return PreparedCall(
        call=call,
        model=model,
        prompt=prompt,
        sample=sample,
        plan=plan,
        tokenizer=chat_format_of(model).tokenizer,
        run=run,
        prompt_text=lambda: rendered.text,
    )

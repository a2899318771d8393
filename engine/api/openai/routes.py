"""The routes for completions, chat and models. A model is a base model's name or a checkpoint's tinker:// path."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from engine.api.chat.formats import ReplyFormat
from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.chat.grammar.lark import Grammar
from engine.api.chat.grammar.replies import json_grammars, reply_grammars
from engine.api.chat.images import with_images
from engine.api.chat.loading import chat_format_of
from engine.api.chat.parsing import ReplyPlan
from engine.api.chat.tokenizer import Prompt, Truncation
from engine.api.common import checks
from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import json_reply, read_json
from engine.api.common.images import DECODERS, vision_of
from engine.api.openai.chat_replies import ChatReplies
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.completion_replies import CompletionReplies
from engine.api.openai.generation import Generation
from engine.api.openai.replies import Replies
from engine.api.openai.requests import CompletionRequest, GenerationRequest
from engine.lifecycle.models import ServedModel
from engine.records.errors import NotFoundError, UserError
from engine.records.launch import ModelInfo
from engine.records.sampling import PromptScoring, Sample
from engine.scheduling.intake.compatibility import check_served, is_served
from engine.store import Checkpoint

# Logprobs have lower limits than in the SDK, because writing each as JSON takes far longer than sending an array.
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**20

router = APIRouter()


@router.post("/completions")
async def complete(request: Request, access: Accessor) -> Response:
    body = await read_json(request, CompletionRequest)
    served, checkpoint = _weights(access, body.model)
    model = served.info
    given = body.prompts()
    _check_count(access, body, len(given))

    def prepare() -> tuple[Replies[Any], Iterator[Grammar]]:
        prompts = [_prompt(body, one, model, add_special_tokens=body.add_special_tokens is not False) for one in given]
        grammars = json_grammars(body.json_schema or {}, "response_format")
        samples = _samples(body, prompts, model, "logprobs")
        return CompletionReplies(body, prompts, samples, chat_format_of(model).tokenizer), grammars

    return await _generation(request, access, body, served, checkpoint, prepare)


@router.post("/chat/completions")
async def chat(request: Request, access: Accessor) -> Response:
    body = await read_json(request, ChatRequest)
    served, checkpoint = _weights(access, body.model)
    model = served.info
    _check_count(access, body, 1)
    conversation = body.conversation()
    if images := conversation.images:
        # A text-only model refuses the image here, before its template fails with a less clear error.
        vision_of(model, images[0].field)

    def prepare() -> tuple[Replies[Any], Iterator[Grammar]]:
        tokenizer, template = chat_format_of(model)
        rendered = template.render(conversation)
        form = ReplyFormat.of(rendered.source, rendered.response_template)
        plan = ReplyPlan(form, body.expected(), rendered.text if rendered.has_begun else "")
        prompts = [_prompt(body, rendered.escaped, model, add_special_tokens=bool(body.add_special_tokens))]
        if images:
            prompts = [with_images(prompts[0], rendered.images, model)]
        grammars = reply_grammars(plan, tokenizer.added_ids, str(body.grammar_field))
        samples = _samples(body, prompts, model, "top_logprobs")
        return ChatReplies(body, prompts, samples, tokenizer, plan, rendered.text), grammars

    return await _generation(request, access, body, served, checkpoint, prepare, DECODERS if images else None)


@router.get("/models")
async def list_models(access: Accessor) -> Response:
    models, store = access.services.models, access.services.store
    page = partial(store.checkpoints.page, owner=access.owner, kind="sampler_weights")
    saved = (await store.database.in_thread(page)).items
    listed = [_listed_name(name) for model in models for name in (model.info.name, *model.info.further_names)]
    listed += [_listed(one) for one in saved if is_served(one.base_model, models.of(one.base_model).info)]
    return json_reply({"object": "list", "data": listed})


@router.get("/models/{model:path}")
async def get_model(model: str, access: Accessor) -> Response:
    served, checkpoint = _weights(access, model)
    return json_reply(_listed(checkpoint) if checkpoint else _listed_name(served.info.name))


def _weights(access: Access, name: str) -> tuple[ServedModel, Checkpoint | None]:
    """Returns the base model that a request's `model` stands for, and the checkpoint if it names one."""
    base, separator, path = name.partition(";tinker://")
    if separator:
        # Hosted Tinker names a checkpoint as "BASE;tinker://...".
        served, _ = _weights(access, base)
        checkpoint = access.readable_checkpoint(f"tinker://{path}")
        check_served(checkpoint.base_model, served.info, checkpoint.path)
        return served, checkpoint
    if name.startswith("tinker://"):
        checkpoint = access.readable_checkpoint(name)
        return access.services.models.of(checkpoint.base_model), checkpoint
    try:
        return access.services.models.named(name), None
    except UserError as error:
        raise NotFoundError(f"{error}, and a checkpoint is named by its tinker:// path") from None


def _listed_name(name: str) -> dict[str, object]:
    return {"object": "model", "id": name, "created": 0, "owned_by": "warmloop"}


def _listed(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "object": "model",
        "id": checkpoint.path,
        "created": int(checkpoint.created_at),
        "owned_by": checkpoint.owner,
    }


def _check_count(access: Access, body: GenerationRequest, prompts: int) -> None:
    limit = access.services.settings.max_samples_per_request
    field = "n or best_of, times the prompts,"
    checks.check_at_most(body.samples_per_prompt * prompts, limit, field, "--max-samples-per-request")


def _prompt(body: GenerationRequest, given: str | list[int], model: ModelInfo, *, add_special_tokens: bool) -> Prompt:
    limit = body.prompt_limit(model)
    truncation = Truncation(limit, body.truncation_side or "left") if limit else None
    tokenizer = chat_format_of(model).tokenizer
    return tokenizer.prompt(given, model.context_length, truncation, add_special_tokens=add_special_tokens)


def _samples(body: GenerationRequest, prompts: list[Prompt], model: ModelInfo, top_field: str) -> list[Sample]:
    for field, top in ((top_field, body.top), ("prompt_logprobs", body.prompt_logprobs)):
        checks.check_at_most(top or 0, MAX_TOP_LOGPROBS, field, "as at OpenAI")
    scoring = None if body.prompt_top is None else PromptScoring(top_k=body.prompt_top)
    samples = []
    count = body.samples_per_prompt
    logprobs = 0
    shared = body.params(model)
    for prompt in prompts:
        tokens = checks.checked_prompt(
            prompt.ids, model, only_scored=scoring is not None and body.token_limit in (0, 1)
        )
        seed = checks.seed_or_random(body.seed)
        max_tokens = body.max_tokens_after(tokens, model)
        params = replace(shared, seed=seed, max_tokens=max_tokens)
        sample = Sample("", None, tokens, params, count, body.top or 0, scoring, stream=bool(body.stream))
        samples.append(replace(sample, images=prompt.images))
        for positions, top in ((params.max_tokens, body.top), (len(tokens), body.prompt_top)):
            logprobs += 0 if top is None else count * positions * (top + 1)
    checks.check_at_most(logprobs, MAX_LOGPROBS, "the number of logprobs asked for", "lower n or max_tokens")
    return samples


async def _generation(
    request: Request,
    access: Access,
    body: GenerationRequest,
    served: ServedModel,
    checkpoint: Checkpoint | None,
    prepare: Callable[[], tuple[Replies[Any], Iterator[Grammar]]],
    threads: anyio.CapacityLimiter | None = None,
) -> Response:
    """Returns the response that samples. `prepare` tokenizes, so it runs in a thread."""
    replies, grammars = await anyio.to_thread.run_sync(prepare, limiter=threads)
    if body.grammar_field:
        grammar_checks: GrammarChecks = request.app.state.grammar_checks
        grammar = await grammar_checks.first_that_compiles(access.owner, body.grammar_field, grammars)
        replies.samples = [replace(one, params=replace(one.params, grammar=grammar.lark)) for one in replies.samples]
    run = partial(served.lanes.sampling.run, access.owner, checkpoint)
    return Generation(run, replies, include_usage=bool(body.stream_options and body.stream_options.include_usage))

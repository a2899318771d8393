"""Completions, chat and models. A model is the base model's name, or a checkpoint's tinker:// path."""

from functools import cache, partial
from typing import TYPE_CHECKING

import anyio
from fastapi import APIRouter, Request, Response

from engine.api import checks
from engine.api.access import Access, Accessor
from engine.api.bodies import json_reply, read_json
from engine.api.openai.generation import Generation
from engine.api.openai.replies import ChatReplies, CompletionReplies, Replies
from engine.api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from engine.records.errors import NotFoundError, UserError
from engine.records.sampling import PromptScoring, Sample
from engine.scheduling.compatibility import is_served
from engine.store import Checkpoint

if TYPE_CHECKING:
    from engine.api.openai.tokenizer import ChatTokenizer

# Each entry is spelled out as JSON, which takes far longer than the SDK's arrays.
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**20

router = APIRouter()


@router.post("/completions")
async def complete(request: Request, access: Accessor) -> Response:
    body = await read_json(request, CompletionRequest)
    checkpoint, prompts = _weights(access, body.model), body.prompts()
    _check_count(access, body, len(prompts))
    logprobs, top = body.logprobs is not None, body.logprobs or 0
    if body.echo and logprobs and body.stream:
        raise UserError("echo with logprobs is not supported in a stream")
    scoring = PromptScoring(top_k=top) if body.echo and logprobs else None

    tokenizer = await anyio.to_thread.run_sync(_tokenizer, access.services.model.source, access.services.model.revision)
    samples = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = await anyio.to_thread.run_sync(tokenizer.encode, prompt, access.services.model.context_length)
        samples.append(_sample(access, body, prompt, body.max_tokens, top, scoring))
    if logprobs:
        _check_logprobs(samples, "logprobs")
    replies = CompletionReplies(body.model, samples, tokenizer, logprobs=logprobs, echo=bool(body.echo))
    return _generation(access, body, checkpoint, replies)


@router.post("/chat/completions")
async def chat(request: Request, access: Accessor) -> Response:
    body, model = await read_json(request, ChatRequest), access.services.model
    checkpoint = _weights(access, body.model)
    _check_count(access, body, 1)

    tokenizer = await anyio.to_thread.run_sync(_tokenizer, model.source, model.revision)
    messages, variables = [message.for_template() for message in body.messages], body.chat_template_kwargs or {}
    prompt = await anyio.to_thread.run_sync(tokenizer.encode_chat, messages, variables, model.context_length)
    samples = [_sample(access, body, prompt, body.max_completion_tokens or body.max_tokens, body.top_logprobs or 0)]
    if body.logprobs:
        _check_logprobs(samples, "top_logprobs")
    replies = ChatReplies(body.model, samples, tokenizer, logprobs=bool(body.logprobs))
    return _generation(access, body, checkpoint, replies)


@router.get("/models")
async def list_models(access: Accessor) -> Response:
    model = access.services.model
    saved = access.services.store.checkpoints.page(owner=access.owner, kind="sampler_weights").items
    served = [checkpoint for checkpoint in saved if is_served(checkpoint.base_model, model)]
    return json_reply({"object": "list", "data": [_listed(access, checkpoint) for checkpoint in (None, *served)]})


@router.get("/models/{model:path}")
async def get_model(model: str, access: Accessor) -> Response:
    return json_reply(_listed(access, _weights(access, model)))


@cache
def _tokenizer(source: str, revision: str | None) -> "ChatTokenizer":
    """Loaded on first use, in a thread: its imports alone would be a quarter of the server's start."""
    from engine.api.openai.tokenizer import ChatTokenizer

    return ChatTokenizer(source, revision)


def _weights(access: Access, name: str) -> Checkpoint | None:
    if name.startswith("tinker://"):
        return access.readable_checkpoint(name)
    try:
        checks.check_model_name(name, access.services.model)
    except UserError as error:
        raise NotFoundError(f"{error}, and a checkpoint is named by its tinker:// path") from None
    return None


def _listed(access: Access, checkpoint: Checkpoint | None) -> dict[str, object]:
    if checkpoint is None:
        return {"object": "model", "id": access.services.model.name, "created": 0, "owned_by": "warmloop"}
    return {
        "object": "model",
        "id": checkpoint.path,
        "created": int(checkpoint.created_at),
        "owned_by": checkpoint.owner,
    }


def _check_count(access: Access, body: GenerationRequest, prompts: int) -> None:
    limit = access.services.settings.max_samples_per_request
    checks.check_at_most((body.n or 1) * prompts, limit, "n, times the prompts,", "--max-samples-per-request")


def _check_logprobs(samples: list[Sample], field: str) -> None:
    checks.check_at_most(samples[0].top_logprobs, MAX_TOP_LOGPROBS, field, "as at OpenAI")
    positions = sum(
        one.num_samples * (one.params.max_tokens + (len(one.prompt) if one.scoring else 0)) for one in samples
    )
    count = positions * (samples[0].top_logprobs + 1)
    checks.check_at_most(count, MAX_LOGPROBS, "the number of logprobs asked for", "lower n or max_tokens")


def _sample(
    access: Access,
    body: GenerationRequest,
    ids: list[int],
    max_tokens: int | None,
    top: int,
    scoring: PromptScoring | None = None,
) -> Sample:
    prompt = checks.checked_prompt(ids, access.services.model)
    params = body.params(max_tokens, prompt, access.services.model)
    return Sample("", None, prompt, params, body.n or 1, top, scoring, stream=bool(body.stream))


def _generation(access: Access, body: GenerationRequest, checkpoint: Checkpoint | None, replies: Replies) -> Response:
    run = partial(access.services.scheduler.sampling.run, access.owner, checkpoint)
    return Generation(run, replies, include_usage=bool(body.stream_options and body.stream_options.include_usage))

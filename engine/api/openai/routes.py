"""The routes for completions and chat. A model is a base model's name or a checkpoint's tinker:// path."""

from functools import partial

import anyio
from fastapi import APIRouter, Request, Response

from engine.api.chat.callers import Calling
from engine.api.chat.generation import Generation
from engine.api.chat.grammar.replies import json_grammars
from engine.api.chat.loading import chat_format_of
from engine.api.common.bodies import read_json
from engine.api.openai.chat_replies import ChatCompletionWriter
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.completion_replies import CompletionWriter
from engine.api.openai.requests import CompletionRequest

router = APIRouter()
# These routes are also served under each rollout's URL.
chat_router = APIRouter()


@router.post("/completions")
async def complete(request: Request, caller: Calling) -> Response:
    body = await read_json(request, CompletionRequest)
    weights = caller.weights(body.model)
    model = weights.served.info
    given = body.prompts()
    sampling = body.sampling("logprobs")
    caller.check_count(sampling.count * len(given))

    def prepare() -> CompletionWriter:
        tokenizer = chat_format_of(model).tokenizer
        truncation, adds_special = sampling.truncation(model), body.add_special_tokens is not False
        tokenize = partial(tokenizer.prompt, add_special_tokens=adds_special, with_offsets=bool(body.echo))
        prompts = [tokenize(one, model.context_length, truncation) for one in given]
        return CompletionWriter(body, prompts, sampling.samples(prompts, model), tokenizer)

    writer = await anyio.to_thread.run_sync(prepare)
    samples = list(writer.samples)
    if (schema := body.json_schema) is not None:
        samples = await caller.constrained(samples, "response_format", json_grammars(schema, "response_format"))
    return Generation(weights.run, samples, writer)


@chat_router.post("/chat/completions")
async def chat(request: Request, caller: Calling) -> Response:
    body = await read_json(request, ChatRequest)
    prepared = await caller.prepare(body.call())
    return Generation(prepared.run, [prepared.sample], ChatCompletionWriter(body, prepared))

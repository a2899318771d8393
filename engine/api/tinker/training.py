"""The routes that create a training client and accept its numbered requests.

A numbered request that is wrong fails through its future, as the SDK expects, and its number is used up.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import Body, Count, json_reply, parse_json, read_body, read_json
from engine.api.common.checks import Seed, check_at_most, seed_or_random
from engine.api.common.images import run_check
from engine.api.tinker import batches, parts, provenance, steps
from engine.api.tinker.fields import Metadata
from engine.lifecycle.models import ServedModel
from engine.records.accumulation import BatchPart
from engine.records.errors import Failure, ServerError, UserError
from engine.records.launch import ModelInfo
from engine.records.requests import LoadCheckpoint, TrainingRequest
from engine.records.training import STABLE_REINFORCE, ForwardBackward, Optimizer
from engine.records.weights import AdapterSpec
from engine.store import Run

# Checking this many datums takes about 3 ms.
_MANY_DATUMS = 256

router = APIRouter()


class Lora(Body):
    rank: Count
    seed: Seed | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True

    def checked(self) -> AdapterSpec:
        modules = (self.train_attn, self.train_mlp, self.train_unembed)
        if not any(modules):
            raise UserError("one of train_attn, train_mlp and train_unembed must be true")
        if self.rank == 0 and not all(modules):
            raise UserError("rank 0 trains the whole model, so train_attn, train_mlp and train_unembed must be true")
        return AdapterSpec(self.rank, seed_or_random(self.seed), *modules)


class _NewRun(Body):
    session_id: str
    model_seq_id: Count
    base_model: str | None = None
    user_metadata: Metadata | None = None
    optimizer_config: steps.OptimizerConfig | None = None


class _CreateModel(_NewRun):
    type: Literal["create_model"] = "create_model"
    base_model: str
    lora_config: Lora


class _CreateFromCheckpoint(_NewRun):
    type: Literal["load_weights"] = "load_weights"
    path: str
    optimizer: bool


class _MaybeNumbered(BaseModel, protected_namespaces=()):
    model_id: str | None = None


@router.post("/forward_backward")
async def forward_backward(request: Request, access: Accessor) -> Response:
    started_at = time.monotonic()
    message = batches.parse_request(await read_body(request))
    check = partial(batches.forward_backward, message)

    def with_sampler_top(command: ForwardBackward, run: Run, model: ModelInfo) -> ForwardBackward:
        access.services.scheduler.futures.write_refused_records(run.session_id)
        records = access.services.store.journal.sampling_records
        return provenance.with_sampler_top(command, run, model, message.data, records)

    resolve = with_sampler_top if message.loss_fn == STABLE_REINFORCE else None
    is_slow = len(message.data) > _MANY_DATUMS or batches.has_images(message)
    part = parts.part_of(message, access.services.settings, started_at)
    return await _submit(access, message.model_id, message.seq_id, check, resolve, part=part, is_slow=is_slow)


@router.post("/optim_step")
async def optim_step(request: Request, access: Accessor) -> Response:
    return await _submit_json(access, await read_body(request), steps.Optimize)


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(request: Request, access: Accessor) -> Response:
    return await _submit_json(access, await read_body(request), steps.SaveForSampler)


@router.post("/save_weights")
async def save_weights(request: Request, access: Accessor) -> Response:
    return await _submit_json(access, await read_body(request), steps.SaveState)


@router.post("/save_weights_external")
async def save_weights_external(request: Request, access: Accessor) -> Response:
    return await _submit_json(access, await read_body(request), steps.SaveExternal)


@router.post("/create_model")
async def create_model(request: Request, access: Accessor) -> Response:
    body = await read_json(request, _CreateModel)
    spec = body.lora_config.checked()
    return await _create(access, body, access.services.models.named(body.base_model), spec, None)


@router.post("/load_weights")
async def load_weights(request: Request, access: Accessor) -> Response:
    """Loads a checkpoint into a new run or, for the `load_state` of older SDKs, into an existing one."""
    raw = await read_body(request)
    if parse_json(raw, _MaybeNumbered).model_id is not None:
        return await _submit_json(access, raw, steps.LoadState)
    body = parse_json(raw, _CreateFromCheckpoint)
    checkpoint = access.readable_checkpoint(body.path)
    models = access.services.models
    model = models.of(checkpoint.base_model) if body.base_model is None else models.named(body.base_model)
    source = LoadCheckpoint(checkpoint.path, body.optimizer)
    return await _create(
        access, body, model, checkpoint.spec, source, checkpoint.optimizer if body.optimizer else "adamw"
    )


async def _create(
    access: Access,
    body: _NewRun,
    model: ServedModel,
    spec: AdapterSpec,
    source: LoadCheckpoint | None,
    default: Optimizer = "adamw",
) -> Response:
    session = access.session(body.session_id)
    check_at_most(spec.rank, model.max_lora_rank, "rank", "--max-lora-rank")
    optimizer = body.optimizer_config.type if body.optimizer_config else default
    request_id = await model.lanes.training.create(
        session.id, body.model_seq_id, spec, optimizer=optimizer, source=source, user_metadata=body.user_metadata
    )
    return json_reply({"request_id": request_id})


async def _submit_json(access: Access, body: bytes, kind: type[steps.NumberedRequest]) -> Response:
    address = parse_json(body, steps.Address)
    return await _submit(access, address.model_id, address.seq_id, lambda _: parse_json(body, kind).checked(access))


async def _submit(
    access: Access,
    run_id: str,
    seq: int,
    check: Callable[[ModelInfo], TrainingRequest],
    resolve: Callable[[ForwardBackward, Run, ModelInfo], ForwardBackward] | None = None,
    *,
    part: BatchPart | None = None,
    is_slow: bool = False,
) -> Response:
    """Checks a numbered request and queues it, or its failure, in the run's lane.

    `check` may run in a thread, and so cannot read the store. `resolve` then adds what a `forward_backward` needs from
    there.
    """
    run = access.run(run_id)
    model = access.services.models.of(run.base_model)
    checked: TrainingRequest | Failure
    try:
        checked = await run_check(partial(check, model.info), is_slow=is_slow)
        if resolve and isinstance(checked, ForwardBackward):
            checked = resolve(checked, run, model.info)
    except (UserError, ServerError) as error:
        checked = Failure.of(error)
    request_id = await model.lanes.training.submit(run_id, seq, checked, part)
    return json_reply({"request_id": request_id, "model_id": run_id})

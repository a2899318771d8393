"""The routes that create sampling clients and accept their samples."""

from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, Count, json_reply, read_json
from engine.api.common.images import run_check
from engine.api.tinker.samples import SampleRequest
from engine.records.base import encode
from engine.records.errors import UserError
from engine.store.sampling_records import sequence_id

router = APIRouter()


class _CreateSampler(Body):
    type: Literal["create_sampling_session"] = "create_sampling_session"
    session_id: str
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


@router.post("/asample")
async def sample(request: Request, access: Accessor) -> Response:
    body = await read_json(request, SampleRequest)
    services = access.services
    sampler = access.cached_sampler(body.sampling_session_id)
    model = services.models.of(sampler.base_model)
    check = partial(body.checked, model.info, services.settings.max_samples_per_request)
    command, report = await run_check(check, is_slow=body.prompt.has_images)
    note = None if report is None else encode(report)
    request_id = await model.lanes.sampling.submit(sampler, body.seq_id, command, note)
    sequence_ids = [sequence_id(request_id, index) for index in range(body.num_samples)]
    return json_reply({"request_id": request_id, "sample_sequence_ids": sequence_ids})


@router.post("/create_sampling_session")
async def create_sampler(request: Request, access: Accessor) -> Response:
    body = await read_json(request, _CreateSampler)
    services = access.services
    session = access.session(body.session_id)
    if body.base_model is None and body.model_path is None:
        raise UserError("give base_model or model_path")
    model = services.models.named(body.base_model)
    checkpoint = None if body.model_path is None else access.readable_checkpoint(body.model_path)
    if checkpoint and body.base_model is None:
        model = services.models.of(checkpoint.base_model)
    sampler_id = await model.lanes.sampling.create(session.id, body.sampling_session_seq_id, checkpoint)
    return json_reply({"type": "create_sampling_session", "sampling_session_id": sampler_id})


@router.get("/samplers/{sampler_id}")
async def get_sampler(sampler_id: str, access: Accessor) -> Response:
    sampler = access.sampler(sampler_id)
    return json_reply({"sampler_id": sampler.id, "base_model": sampler.base_model, "model_path": sampler.model_path})

"""The routes that a client calls before it starts, for the flags that steer it and the list of models."""

from fastapi import APIRouter, Depends, Request, Response

from engine.api.common.bodies import json_reply
from engine.api.common.keys import authenticate
from engine.api.common.services import services_of
from engine.api.tinker import parts

router = APIRouter(dependencies=[Depends(authenticate)])


@router.post("/client/config")
async def client_config(request: Request) -> Response:
    # `sample_use_retrieve_futures` stays off, because each result would still be fetched alone, after one more round
    # trip.
    return json_reply(
        {
            # Requests then arrive in order, so a gap in their numbers is one that the client gave up.
            "parallel_fwdbwd_chunks": False,
            # Older SDKs, such as ART's 0.34, then resume in one request, as current ones always do.
            "create_model_via_load_weights": True,
            "fwdbwd_max_chunk_bytes_count": parts.part_bytes(services_of(request).settings),
            "fwdbwd_max_chunk_len": parts.PART_DATUMS,
        }
    )


@router.post("/client/dynamic_config")
async def dynamic_config() -> Response:
    return json_reply({"sample_cancel_enabled": True})


@router.post("/telemetry")
async def discard_telemetry() -> Response:
    return json_reply({"status": "accepted"})


@router.get("/get_server_capabilities")
async def capabilities(request: Request) -> Response:
    served = [
        {"model_name": name, "max_context_length": model.info.context_length, "trainable": True, "sampleable": True}
        for model in services_of(request).models
        for name in (model.info.name, *model.info.further_names)
    ]
    return json_reply({"supported_models": served})

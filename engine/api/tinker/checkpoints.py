"""The routes that list, copy, publish, expire and delete checkpoints."""

import uuid
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import Body, Count, json_reply, read_json
from engine.api.tinker.fields import Label, Paging, Ttl
from engine.api.tinker.listings import cursor, listed_checkpoint, optimizer_of, rank_of
from engine.records.requests import SaveCheckpoint
from engine.store import Run
from engine.store.checkpoints import checkpoint_path

CHECKPOINT = "/training_runs/{run_id}/checkpoints/{kind}/{name}"

router = APIRouter()


class _WeightsInfo(Body):
    tinker_path: str


class _SetTtl(Body):
    ttl_seconds: Ttl | None


class _Copy(Body):
    source_path: str
    destination_project_id: Label | None = None
    ttl_seconds: Ttl | None = None
    # SDKs up to 0.38, such as the 0.34 that ART requires, name their session and copy into its project.
    session_id: str | None = None
    model_seq_id: Count | None = None


@router.get("/checkpoints")
async def list_checkpoints(paging: Annotated[Paging, Query()], access: Accessor) -> Response:
    return await _list(access, paging, None)


@router.get("/training_runs/{run_id}/checkpoints")
async def list_checkpoints_of_run(run_id: str, paging: Annotated[Paging, Query()], access: Accessor) -> Response:
    return await _list(access, paging, access.run(run_id).id)


async def _list(access: Access, paging: Paging, run_id: str | None) -> Response:
    store = access.services.store

    def read() -> Response:
        page = store.checkpoints.page(owner=access.owner, run_id=run_id, limit=paging.limit, offset=paging.offset)
        listed = list(map(listed_checkpoint, page.items))
        return json_reply({"checkpoints": listed, "cursor": cursor(paging, page.total)})

    return await store.database.in_thread(read)


@router.post("/weights_info")
async def weights_info(request: Request, access: Accessor) -> Response:
    checkpoint = access.readable_checkpoint((await read_json(request, _WeightsInfo)).tinker_path)
    spec = checkpoint.spec
    modules = {"train_attn": spec.train_attn, "train_mlp": spec.train_mlp, "train_unembed": spec.train_unembed}
    return json_reply({"base_model": checkpoint.base_model, **rank_of(spec), **modules, **optimizer_of(checkpoint)})


@router.delete(CHECKPOINT, status_code=204)
async def delete(run_id: str, kind: str, name: str, access: Accessor) -> None:
    await access.services.store.checkpoints.delete(access.checkpoint(checkpoint_path(run_id, kind, name)))
    access.services.scheduler.end_unshared()


@router.api_route(f"{CHECKPOINT}/publish", methods=["POST", "DELETE"], status_code=204)
async def set_public(run_id: str, kind: str, name: str, request: Request, access: Accessor) -> None:
    checkpoint = access.checkpoint(checkpoint_path(run_id, kind, name))
    await access.services.store.checkpoints.set_public(checkpoint, request.method == "POST")
    access.services.scheduler.end_unshared()


@router.put(f"{CHECKPOINT}/ttl", status_code=204)
async def set_ttl(run_id: str, kind: str, name: str, request: Request, access: Accessor) -> None:
    body = await read_json(request, _SetTtl)
    checkpoint = access.checkpoint(checkpoint_path(run_id, kind, name))
    await access.services.store.checkpoints.set_ttl(checkpoint, body.ttl_seconds)


@router.post("/copy_weights")
async def copy(request: Request, access: Accessor, x_idempotency_key: Annotated[str, Header()] = "") -> Response:
    body = await read_json(request, _Copy)
    store = access.services.store
    source = access.readable_checkpoint(body.source_path)
    project_id = body.destination_project_id
    attempt = x_idempotency_key or uuid.uuid4().hex
    if body.session_id is not None:
        project_id = project_id or access.session(body.session_id).project_id
        attempt = str(body)
    # A resent request names the same run, so it makes no second copy.
    run_id = f"{uuid.uuid5(uuid.NAMESPACE_URL, repr((access.owner, source.path, attempt)))}:copy"
    if store.runs.find(run_id) is None:
        run = Run(
            id=run_id,
            session_id=None,
            owner=access.owner,
            base_model=source.base_model,
            spec=source.spec,
            optimizer=source.optimizer,
            project_id=project_id,
        )
        save = SaveCheckpoint(
            source.kind, source.name, body.ttl_seconds, user_metadata=source.user_metadata, recipients=source.recipients
        )
        access.services.scheduler.disk_quota.check_keeping(
            access.owner, 1 if source.owner == access.owner else source.size_bytes
        )
        await store.checkpoints.adopt(run, [save], store.folders.get(source.folder))
    return json_reply({"tinker_path": checkpoint_path(run_id, source.kind, source.name)})

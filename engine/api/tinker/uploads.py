"""The routes that upload an adapter.

The client starts an upload and gets signed links, puts each file to its link, and finishes, which imports the files.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import APIRouter, Header, Query, Request, Response

from engine.adapters.serve.import_job import TIMEOUT_S, ImportJob, run_import
from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import INT64_MAX, Body, json_reply, read_json
from engine.api.common.checks import check_at_most
from engine.api.common.keys import link_secret
from engine.api.common.links import SignedLink
from engine.api.common.services import Services, services_of
from engine.api.tinker.fields import Label
from engine.api.tinker.listings import moment
from engine.api.tinker.training import Lora
from engine.records.errors import ConflictError, ServerError, UserError
from engine.records.requests import SaveCheckpoint
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from engine.scheduling.intake.compatibility import check_served
from engine.store import Run
from engine.store.uploads import Upload
from engine.system.folders import flush_to_drive

MAX_CONFIG_BYTES = 16 << 20
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

router = APIRouter()


class _Start(Body):
    # `warmloop import` leaves these two to the server and to the files.
    base_model: str | None = None
    lora_config: Lora | None = None
    destination_project_id: Label | None = None
    supports_urls_v2: bool = True


class _FinishUpload(Body):
    upload_id: str


@router.post("/external_weights_upload_start")
async def start(request: Request, access: Accessor) -> Response:
    body = await read_json(request, _Start)
    services = access.services
    model = services.models.named(body.base_model)
    spec = body.lora_config.checked() if body.lora_config else None
    if spec and not spec.rank:
        raise UserError("rank is 0, but only LoRA adapters can be uploaded: serve a whole model as --base-model")
    check_at_most(spec.rank if spec else 0, model.max_lora_rank, "rank", "--max-lora-rank")
    services.scheduler.disk_quota.check_keeping(access.owner)
    lifetime_s = services.settings.download_link_lifetime
    upload = await services.store.uploads.start(
        access.owner, model.info.name, spec, body.destination_project_id, time.time() + lifetime_s
    )
    urls = {}
    for file in _FILES:
        link = SignedLink.signed(
            link_secret(request, access.owner), _signed_name(file), access.owner, upload.id, lifetime_s
        )
        urls[file] = link.url(request, "put_file", file)
    with_headers = {file: {"url": url, "headers": {}} for file, url in urls.items()}
    return json_reply(
        {"upload_id": upload.id, "urls": urls, "urls_v2": with_headers, "expires": moment(upload.expires_at)}
    )


@router.put("/uploads/{file}", status_code=204)
async def put_file(
    file: str,
    link: Annotated[SignedLink, Query()],
    content_length: Annotated[int, Header(ge=0, le=INT64_MAX)],
    request: Request,
) -> None:
    services = services_of(request)
    link.verify(link_secret(request, link.user), _signed_name(file))
    uploads = services.store.uploads
    upload = _unfinished(Access(services, link.user).upload(link.path))
    if file == ADAPTER_CONFIG:
        check_at_most(content_length, MAX_CONFIG_BYTES, f"the size of {file}", "it is a small JSON file")
    path = uploads.folder(upload) / file
    services.scheduler.disk_quota.check_keeping(upload.owner, content_length - _size(path))
    uploads.keep_until(upload, time.time() + services.settings.download_link_lifetime)
    with _reserved(services, upload, content_length) as partial:
        async with await anyio.open_file(partial, "wb") as written:
            async for block in request.stream():
                await written.write(block)
            await written.flush()
            await anyio.to_thread.run_sync(flush_to_drive, written.wrapped.fileno())
        _unfinished(uploads.get(upload.id))
        uploads.count(upload, content_length - _size(path))
        partial.replace(path)


@router.post("/external_weights_upload_finish")
async def finish(request: Request, access: Accessor) -> Response:
    upload_id = (await read_json(request, _FinishUpload)).upload_id
    services = access.services
    upload = access.upload(upload_id)
    if (path := upload.checkpoint_path) is None:
        services.store.uploads.keep_until(upload, time.time() + 2 * TIMEOUT_S)
        # Imports run one at a time, since each takes a core and gigabytes of memory. A client that timed out and asks
        # again waits here.
        async with services.importing:
            upload = access.upload(upload_id)
            path = upload.checkpoint_path or await _import(services, upload)
    return json_reply({"tinker_path": path})


async def _import(services: Services, upload: Upload) -> str:
    """Converts the uploaded files into a checkpoint, and returns its path."""
    store = services.store
    served = services.models.of(upload.base_model)
    model = served.info
    folder, destination = store.uploads.folder(upload), store.folders.new()
    check_served(upload.base_model, model, "this upload")
    if missing := [file for file in _FILES if not (folder / file).exists()]:
        raise UserError(f"{missing[0]} has not been uploaded: put it to its URL, and finish again")
    job = ImportJob(str(folder), model.source, model.revision, served.max_lora_rank, upload.spec)
    try:
        imported = await run_import(job, destination)
        services.scheduler.disk_quota.check_keeping(upload.owner, imported.stored.size_bytes - upload.size_bytes)
        run = Run(
            id=f"{uuid.UUID(upload.id)}:import",
            session_id=None,
            owner=upload.owner,
            base_model=upload.base_model,
            spec=imported.spec,
            project_id=upload.project_id,
        )
        save = SaveCheckpoint("external_weights" if upload.spec else "weights", "imported")
        with store.database.transaction():
            [path] = store.checkpoints.add_with_run(run, [save], imported.stored)
            store.uploads.close(upload, path)
    except UserError:
        # Refused files are removed, since they would take up quota that their owner cannot free.
        store.uploads.close(upload, None)
        await store.uploads.remove_files(upload)
        raise
    finally:
        store.folders.abandon(destination)
    await store.uploads.remove_files(upload)
    return path


@contextmanager
def _reserved(services: Services, upload: Upload, size_bytes: int) -> Iterator[Path]:
    """Yields a path for a file of that size, which counts against the quota until the block ends."""
    uploads = services.store.uploads
    partial = uploads.folder(upload) / f"{uuid.uuid4().hex}.partial"
    uploads.count(upload, size_bytes)
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        yield partial
    except OSError as error:
        raise ServerError(f"the upload could not be written: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
        uploads.count(upload, -size_bytes)


def _unfinished(upload: Upload) -> Upload:
    if upload.checkpoint_path:
        raise ConflictError(f"this upload is finished, as {upload.checkpoint_path}: start another")
    return upload


def _signed_name(file: str) -> str:
    """Returns the name that an upload link signs. It has a slash, so it can never pass for a download's name."""
    return f"uploads/{file}"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0

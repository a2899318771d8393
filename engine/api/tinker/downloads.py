"""The routes that download a checkpoint's weights, mostly through signed links.

Current SDKs fetch each file. The older ones that ART and SkyRL require (0.34 and 0.27) fetch one tar archive.
`warmloop export --url` needs no link: it sends its key, and fetches the files as they are stored.
"""

from pathlib import Path
from typing import Annotated

import anyio
import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from engine.adapters.serve import encryption
from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form, tinker_form
from engine.adapters.serve.lazy_files import LazyFile, tar_blocks
from engine.adapters.serve.manifest import Manifest, weight_bytes, weight_file_names
from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import json_reply
from engine.api.common.keys import link_secret
from engine.api.common.links import SignedLink
from engine.api.common.services import Services, services_of
from engine.api.tinker.checkpoints import CHECKPOINT
from engine.api.tinker.listings import moment
from engine.records.errors import NotFoundError, UserError
from engine.records.launch import ModelInfo
from engine.records.weights import OPTIMIZER_STATE
from engine.scheduling.intake.compatibility import is_served
from engine.store import Checkpoint
from engine.store.checkpoints import checkpoint_path
from engine.system import folders

_ARCHIVE = "checkpoint.tar"
# The SDK takes an archive to be complete only if it has a file of this name.
_ARCHIVE_MARK = "checkpoint_complete"
# The cookbook downloads through a run with this metadata. It passes the files to its own builders, which expect hosted
# Tinker's tensor names.
_COOKBOOK = ("created_by", "tinker_cookbook.weights.download")

router = APIRouter()


@router.get(f"{CHECKPOINT}/external_weights_urls")
async def link_files(run_id: str, kind: str, name: str, request: Request, access: Accessor) -> Response:
    checkpoint = await _verified(access, checkpoint_path(run_id, kind, name))
    links = {file: _sign(request, access, checkpoint.path, file) for file in await _files(access.services, checkpoint)}
    urls = {file: link.url(request, "download", file) for file, link in links.items()}
    return json_reply({"urls": urls, "expires": moment(min(link.expires for link in links.values()))})


@router.get(f"{CHECKPOINT}/archive")
async def link_archive(run_id: str, kind: str, name: str, request: Request, access: Accessor) -> Response:
    checkpoint = await _verified(access, checkpoint_path(run_id, kind, name))
    _check_archivable(checkpoint)
    link = _sign(request, access, checkpoint.path, _ARCHIVE)
    return json_reply({"url": link.url(request, "download", _ARCHIVE), "expires": moment(link.expires)})


@router.get("/downloads/{file}")
async def download(file: str, link: Annotated[SignedLink, Query()], request: Request) -> Response:
    services = services_of(request)
    link.verify(link_secret(request, link.user), file)
    # The checkpoint is looked up again, so that deleting or unpublishing it ends its links.
    checkpoint = Access(services, link.user).downloadable_checkpoint(link.path)
    files = await _files(services, checkpoint)
    if file == _ARCHIVE:
        _check_archivable(checkpoint)
        members = [*files.items(), (_ARCHIVE_MARK, LazyFile.of_bytes(b""))]
        return StreamingResponse(tar_blocks(members, checkpoint.created_at), media_type="application/x-tar")
    if file not in files:
        raise NotFoundError(f"{link.path} no longer has the file {file}")
    content = files[file]
    headers = {"Content-Disposition": f'attachment; filename="{file}"'}
    if checkpoint.recipients:
        return StreamingResponse(encryption.encrypted(content.blocks(), checkpoint.recipients), headers=headers)
    if content.path:
        return FileResponse(content.path, filename=file)
    return StreamingResponse(content.blocks(), headers=headers | {"Content-Length": str(content.size)})


@router.get(f"{CHECKPOINT}/export")
async def describe_for_export(run_id: str, kind: str, name: str, access: Accessor) -> Response:
    checkpoint = await _verified(access, checkpoint_path(run_id, kind, name))
    folder, spec = _exportable_folder(access.services, checkpoint), checkpoint.spec
    model = access.services.models.of(checkpoint.base_model).info
    manifest = Manifest(
        base_model=checkpoint.base_model,
        spec=spec,
        size_bytes=weight_bytes(folder, spec),
        checksum=await anyio.to_thread.run_sync(folders.checksum, folder, weight_file_names(spec)),
        family=await anyio.to_thread.run_sync(_family, checkpoint, folder, model) if spec.rank else None,
        known_model=access.services.store.base_models.by_name().get(checkpoint.base_model),
    )
    return json_reply(msgspec.to_builtins(manifest))


@router.get(f"{CHECKPOINT}/export/{{file}}")
async def download_for_export(run_id: str, kind: str, name: str, file: str, access: Accessor) -> Response:
    checkpoint = access.downloadable_checkpoint(checkpoint_path(run_id, kind, name))
    folder = _exportable_folder(access.services, checkpoint)
    if file not in weight_file_names(checkpoint.spec):
        raise NotFoundError(f"{checkpoint.path} has only {' and '.join(weight_file_names(checkpoint.spec))}")
    return FileResponse(folder / file, filename=file)


def _exportable_folder(services: Services, checkpoint: Checkpoint) -> Path:
    if checkpoint.recipients:
        raise UserError(f"{checkpoint.path} leaves the server only encrypted: use get_external_weights_urls")
    return Path(services.store.folders.get(checkpoint.folder).folder)


def _family(checkpoint: Checkpoint, folder: Path, model: ModelInfo) -> Family | None:
    served = is_served(checkpoint.base_model, model)
    return Family.of(model.source, model.revision) if served else Family.of_adapter(folder)


async def _verified(access: Access, path: str) -> Checkpoint:
    """Returns a checkpoint that the user may download, after verifying its files' checksum."""
    checkpoint = access.downloadable_checkpoint(path)
    stored = access.services.store.folders.get(checkpoint.folder)
    await anyio.to_thread.run_sync(folders.verify, Path(stored.folder), stored.checksum)
    return checkpoint


def _check_archivable(checkpoint: Checkpoint) -> None:
    if checkpoint.recipients:
        raise UserError(f"{checkpoint.path} is encrypted, so it has no archive: use get_external_weights_urls")


async def _files(services: Services, checkpoint: Checkpoint) -> dict[str, LazyFile]:
    """Returns a checkpoint's files by the names that they are downloaded under. They are not yet encrypted."""
    folder = Path(services.store.folders.get(checkpoint.folder).folder)
    model = services.models.of(checkpoint.base_model).info
    for_cookbook = _COOKBOOK in (services.store.runs.get(checkpoint.run_id).user_metadata or {}).items()

    def read() -> dict[str, LazyFile]:
        if not checkpoint.spec.rank:
            return {
                path.name: LazyFile.of_file(path) for path in sorted(folder.iterdir()) if path.name != OPTIMIZER_STATE
            }
        family = _family(checkpoint, folder, model)
        return tinker_form(folder, family) if family and for_cookbook else peft_form(folder, family)

    suffix = encryption.SUFFIX if checkpoint.recipients else ""
    with services.store.folders.serving(checkpoint.folder):
        return {name + suffix: content for name, content in (await anyio.to_thread.run_sync(read)).items()}


def _sign(request: Request, access: Access, path: str, file: str) -> SignedLink:
    lifetime_s = access.services.settings.download_link_lifetime
    return SignedLink.signed(link_secret(request, access.owner), file, access.owner, path, lifetime_s)

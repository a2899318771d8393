"""`warmloop import` turns an adapter into a checkpoint. It prints only the new path, so a script can capture it."""

import argparse
import sys
import uuid
from contextlib import redirect_stdout
from pathlib import Path
from urllib.parse import urlsplit

import anyio

from engine.adapters.convert.archives import adapter_folder
from engine.adapters.serve.import_job import ImportJob
from engine.adapters.serve.peft_config import read_config
from engine.base_model.identity import check_model, identify_model
from engine.base_model.info import read_model_info
from engine.cli.flags import add_settings, config_from, flag
from engine.cli.gc_pause import gc_paused
from engine.cli.remote import ask
from engine.config import Config
from engine.config.models import config_named
from engine.records.errors import UserError
from engine.records.launch import ModelInfo
from engine.records.requests import SaveCheckpoint
from engine.store import Run, Store
from engine.store.keyless import KEYLESS_OWNER
from engine.store.store import DATABASE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="The adapter: a folder, or a tar or zip archive of one.")
    parser.add_argument("--url", help="Upload it to this server, instead of writing to the data folder.")
    parser.add_argument("--api-key", metavar="KEY", help="With --url, its owner's key. [TINKER_API_KEY]")
    parser.add_argument("--user", help="Without --url, its owner, as named in the keys file. [local]")
    parser.add_argument("--model", metavar="NAME", help="Which base model of that server, or of --config. [the first]")
    add_settings(
        parser,
        only=["base_model", "revision", "served_model_name", "accept_changed_weights", "data_dir", "max_lora_rank"],
    )


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    config = config_from(arguments)
    if arguments.model and arguments.url is None:
        config = config_named(config, arguments.model)
    with redirect_stdout(sys.stderr), adapter_folder(arguments.folder.expanduser()) as folder:
        trained_on = read_config(folder).base_model_name_or_path
        if arguments.url is None:
            path = anyio.run(_write, folder, config, arguments.user or KEYLESS_OWNER)
            base_model = config.base_model
        else:
            path = _upload(folder, arguments)
            base_model = ask(arguments, "POST", "weights_info", json={"tinker_path": path})["base_model"]
    if trained_on and Path(trained_on).name != Path(base_model).name:
        print(f"note: it was trained on {trained_on}, and is imported for {base_model}", file=sys.stderr)
    print(path)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.url is None and arguments.api_key:
        raise UserError("--api-key is for a running server: pass its --url too")
    for name in ("user", "data_dir", "revision", "accept_changed_weights", "max_lora_rank"):
        if arguments.url is not None and getattr(arguments, name, None):
            raise UserError(f"{flag(name)} cannot go with --url: the server and your key decide that")


def _upload(folder: Path, arguments: argparse.Namespace) -> str:
    model = arguments.model or getattr(arguments, "served_model_name", None) or getattr(arguments, "base_model", None)
    upload = ask(arguments, "POST", "external_weights_upload_start", json={"base_model": model})
    for name, target in upload["urls_v2"].items():
        with (folder / name).open("rb") as file:
            # The file goes to the address that the user gave, since a server behind a proxy may not know its own.
            ask(arguments, "PUT", f"uploads/{name}?{urlsplit(target['url']).query}", content=file)
    finished = ask(arguments, "POST", "external_weights_upload_finish", json={"upload_id": upload["upload_id"]})
    return str(finished["tinker_path"])


def _base_model(config: Config) -> ModelInfo:
    """Returns the base model at the revision that the data folder has pinned, without creating a data folder."""
    if not (config.data_dir / DATABASE).exists():
        return read_model_info(config)
    with Store.open(config.data_dir, server=False) as store:
        return check_model(config, store)


async def _write(folder: Path, config: Config, owner: str) -> str:
    model = _base_model(config)

    with gc_paused():
        # This imports torch, which a refusal should not wait for.
        from engine.adapters.convert.importing import prepare

    base, spec, tensors = prepare(ImportJob(str(folder), model.source, model.revision, config.max_lora_rank))
    run = Run(id=f"{uuid.uuid4()}:import", session_id=None, owner=owner, base_model=model.name, spec=spec)
    with Store.open(config.data_dir, server=False) as store:
        await identify_model(config, store)
        stored = base.write(store.folders.new(), spec, tensors)
        [path] = await store.checkpoints.adopt(run, [SaveCheckpoint("weights", "imported")], stored)
    return path

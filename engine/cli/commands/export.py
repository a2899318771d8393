"""`warmloop export` writes a checkpoint as an adapter for PEFT, vLLM or the cookbook, or as a whole model."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form, tinker_form, vllm_form
from engine.base_model.identity import check_model
from engine.cli.destination import staged
from engine.cli.flags import add_settings, config_from
from engine.cli.gc_pause import gc_paused
from engine.config import Config
from engine.config.models import model_configs
from engine.records.errors import UserError, WarmloopError
from engine.records.launch import ModelInfo
from engine.scheduling.intake.compatibility import is_served
from engine.store import Checkpoint, Store
from engine.store.store import check_used
from engine.system.folders import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="The checkpoint, as tinker://RUN/KIND/NAME.")
    parser.add_argument("folder", type=Path, help="Where to write it: a new or empty folder.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--merge", action="store_true", help="Write a whole model, as a full fine-tune always is.")
    form.add_argument("--tinker", action="store_true", help="Use hosted Tinker's names, which the cookbook reads.")
    form.add_argument("--vllm", action="store_true", help="Lay it out for vLLM, which Nemotron's experts need.")
    add_settings(
        parser, only=["base_model", "revision", "served_model_name", "accept_changed_weights", "data_dir", "dtype"]
    )


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    checkpoint, folder = _find_checkpoint(config.data_dir, arguments.path.strip())
    flag = "--tinker" if arguments.tinker else "--vllm" if arguments.vllm else None
    if flag and not checkpoint.spec.rank:
        raise UserError(f"{flag} is for adapters, and {checkpoint.path} is a whole model")
    destination = arguments.folder.expanduser().resolve()
    with redirect_stdout(sys.stderr), staged(destination) as into:
        if checkpoint.spec.rank and not arguments.merge:
            family = _family(checkpoint, folder, config, is_needed=bool(flag))
            form = tinker_form if arguments.tinker else vllm_form if arguments.vllm else peft_form
            files = form(folder, family) if family else peft_form(folder, None)
            for name, stream in files.items():
                stream.write(into / name)
        else:
            model = _base_model(checkpoint, config)

            with gc_paused():
                # This imports torch, which exporting an adapter does not need.
                from engine.adapters.convert.merging import write_model

            write_model(folder, checkpoint.spec, model.source, model.revision, config.dtype, into)
    print(destination)


def _find_checkpoint(data_dir: Path, path: str) -> tuple[Checkpoint, Path]:
    """Returns the checkpoint and its folder, whose checksum has been verified."""
    check_used(data_dir)
    with Store.open(data_dir, server=False) as store:
        checkpoint = store.checkpoints.get(path)
        stored = store.folders.get(checkpoint.folder)
    verify(Path(stored.folder), stored.checksum)
    return checkpoint, Path(stored.folder)


def _family(checkpoint: Checkpoint, folder: Path, config: Config, is_needed: bool) -> Family | None:
    if family := Family.of_adapter(folder):
        return family
    try:
        model = _base_model(checkpoint, config)
    except WarmloopError as error:
        if is_needed or checkpoint.spec.expert_layout == "shared_outer":
            raise
        # A user's weights must come out even when their base model is gone.
        print(f"note: it keeps the names that it is stored under, since {error}", file=sys.stderr)
        return None
    return Family.of(model.source, model.revision)


def _base_model(checkpoint: Checkpoint, config: Config) -> ModelInfo:
    """Returns the checkpoint's base model. The checkpoint itself has only the name that clients knew the model by."""
    name = checkpoint.base_model
    config = next((each for each in model_configs(config) if each.served_name == name), config)
    with Store.open(config.data_dir, server=False) as store:
        if "base_model" not in config.model_fields_set:
            known = store.base_models.by_name().get(name)
            if known and not known.repository and not Path(name).expanduser().is_dir():
                raise UserError(f"{name} was served from a folder: pass that as --base-model")
            source = known.repository if known else None
            config = config.model_copy(update={"base_model": source or name, "served_model_name": name})
        model = check_model(config, store)
    if not is_served(name, model):
        raise UserError(
            f"{checkpoint.path} was trained on {name}, not {model.name}: "
            "if they are the same, pass that name as --served-model-name"
        )
    return model

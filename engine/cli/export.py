"""`warmloop export`: an adapter as it is stored, or a whole model."""

import argparse
from pathlib import Path

from engine.adapters.exporting import copy_adapter, find_checkpoint, staged
from engine.cli.flags import add_settings, config_from
from engine.cli.imports import gc_paused
from engine.config import Config
from engine.model_info import read_model_info
from engine.records.errors import UserError
from engine.scheduling.compatibility import is_served
from engine.store import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="The checkpoint, as tinker://RUN/KIND/NAME.")
    parser.add_argument("folder", type=Path, help="Where to write it: a new or empty folder.")
    parser.add_argument("--merge", action="store_true", help="Write a whole model, as a full fine-tune always is.")
    add_settings(parser, only=["base_model", "served_model_name", "data_dir", "dtype"])


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    checkpoint, folder = find_checkpoint(config.data_dir, arguments.path.strip())
    destination = arguments.folder.expanduser().resolve()
    with staged(destination) as into:
        if checkpoint.spec.rank and not arguments.merge:
            copy_adapter(folder, into)
        else:
            base_model = _base_model(checkpoint, config)

            with gc_paused():
                from engine.adapters.merging import write_model  # brings torch, which a plain copy does not need

            write_model(folder, checkpoint.spec, base_model, config.dtype, into)
    print(destination)


def _base_model(checkpoint: Checkpoint, config: Config) -> str:
    """Where its weights are. A checkpoint has only the name that clients knew them by."""
    if "base_model" not in config.model_fields_set:
        config = config.model_copy(update={"base_model": checkpoint.base_model})
    model = read_model_info(config)
    if not is_served(checkpoint.base_model, model):
        raise UserError(
            f"{checkpoint.path} was trained on {checkpoint.base_model}, not {model.name}: "
            "if they are the same, pass that name as --served-model-name"
        )
    return model.source

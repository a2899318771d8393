"""`warmloop import`: its only output is the new path, so a script can capture it."""

import argparse
import sys
from pathlib import Path

import anyio

from engine.adapters.peft_config import read_config
from engine.cli.flags import add_settings, config_from
from engine.cli.imports import gc_paused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="Has adapter_config.json and adapter_model.safetensors.")
    parser.add_argument("--user", default="local", help="Its owner, as named in the keys file. [%(default)s]")
    add_settings(parser, only=["base_model", "served_model_name", "data_dir", "max_lora_rank"])


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    folder = arguments.folder.expanduser()
    peft_config = read_config(folder)

    with gc_paused():
        from engine.adapters.importing import import_adapter  # brings torch, which a refusal should not wait for

    path = anyio.run(import_adapter, folder, peft_config, config, arguments.user)
    trained_on = peft_config.base_model_name_or_path
    if trained_on and Path(trained_on).name != Path(config.base_model).name:
        print(f"note: it was trained on {trained_on}, and is imported for {config.base_model}", file=sys.stderr)
    print(path)

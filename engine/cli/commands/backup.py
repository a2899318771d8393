"""`warmloop backup` copies a data folder. The copy is itself a data folder, so it is restored by serving from it."""

import argparse
from pathlib import Path

from engine.cli import tables
from engine.cli.destination import staged
from engine.cli.flags import add_settings, config_from
from engine.records.errors import ServerError
from engine.store.backup import back_up
from engine.system.folders import flush


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="Where to write the copy: a new or empty folder.")
    add_settings(parser, only=["data_dir"])


def run(arguments: argparse.Namespace) -> None:
    data_dir = config_from(arguments).data_dir
    destination = arguments.folder.expanduser().resolve()
    with staged(destination) as into:
        backup = back_up(data_dir, into)
    flush(destination.parent)
    print(f"Copied {data_dir} to {destination}: {tables.size(backup.size_bytes)}, {backup.folders} folders of weights.")
    if backup.damaged:
        raise ServerError(f"the rest is sound, but these were damaged or missing: {'; '.join(backup.damaged)}")

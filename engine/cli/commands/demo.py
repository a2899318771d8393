"""`warmloop demo` starts a server of its own, shows several tenants' progress, and prints what they learnt."""

import argparse
import asyncio
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from engine.bench.child_server import API_KEY, ChildServer
from engine.cli.flags import add_settings, config_from
from engine.cli.gc_pause import gc_paused
from engine.records.errors import ServerError, UserError

if TYPE_CHECKING:
    from engine.cli.lesson import Lesson


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=9, metavar="N", help="Steps of each tenant. [%(default)s]")
    add_settings(parser, only=["base_model", "device"])


def run(arguments: argparse.Namespace) -> None:
    if arguments.steps < 1:
        raise UserError(f"--steps is {arguments.steps}, but must be at least 1")
    config = config_from(arguments)
    # For a demo this short, compiling would take longer than it saves.
    flags = ["--base-model", config.base_model, "--device", config.device, "--prewarm-inference", "--no-compile"]
    os.environ["TINKER_TELEMETRY"] = "0"
    console = Console(markup=False, highlight=False)
    with tempfile.TemporaryDirectory(prefix="warmloop-demo-") as scratch:
        console.print(f"Starting a server on {config.base_model}. A first run downloads the model.")
        with ChildServer(Path(scratch, "data"), Path(scratch, "server.log"), flags) as server:
            console.print(f"It is at {server.url}, where a browser shows the tenants.")
            lessons = _teach(server.url, config.base_model, arguments.steps, console)
    console.print(_table(lessons))
    console.print("Next: `warmloop serve` starts a server for your own scripts.")


def _teach(url: str, model: str, steps: int, console: Console) -> dict[str, "Lesson"]:
    with gc_paused():
        # This imports torch, which `--help` should not wait for.
        import tinker

        from engine.cli.lesson import MANNERS, teach

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.fields[note]}"), console=console) as progress:
        bars = {name: progress.add_task(name, total=steps, note="waiting for the model") for name in MANNERS}

        def on_step(name: str, loss: float) -> None:
            progress.update(bars[name], advance=1, note=f"loss {loss:.2f}")

        try:
            return asyncio.run(teach(tinker.ServiceClient(base_url=url, api_key=API_KEY), model, steps, on_step))
        except tinker.TinkerError as error:
            raise ServerError(str(error)) from error


def _table(lessons: dict[str, "Lesson"]) -> Table:
    from engine.cli.lesson import QUESTIONS

    table = Table("Tenant", "Question it never saw", "Before", "After")
    for name, lesson in lessons.items():
        for row in zip(QUESTIONS, lesson.before, lesson.after, strict=True):
            table.add_row(name, *map(Text, row))
        table.add_section()
    return table

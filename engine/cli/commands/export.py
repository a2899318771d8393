"""`warmloop export` writes a checkpoint in a form that another tool takes, and compares the result with the checkpoint.

It prints only the folder on standard output, so that a script can capture it.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form
from engine.adapters.serve.tools import FORMS, UNTIED_BASE, Tool, is_read_by_peft, llama_cpp_obstacle, plan_export
from engine.cli.destination import staged
from engine.cli.export_source import ExportSource
from engine.cli.flags import add_settings, config_from
from engine.cli.gc_pause import gc_paused
from engine.records.errors import UserError, WarmloopError
from engine.records.launch import ModelInfo

if TYPE_CHECKING:
    from engine.adapters.convert.comparing import Reader

_TOOL_HELP = {
    "llama-cpp": "Write what llama.cpp's converters take: an adapter, with an untied base model if it needs one.",
    "tinker": "Write what the cookbook's builders take: hosted Tinker's names, with an untied base model if needed.",
    "vllm": "Write what vLLM takes: an adapter in its layout, or else a whole model.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="The checkpoint, as tinker://RUN/KIND/NAME.")
    parser.add_argument("folder", type=Path, help="Where to write it: a new or empty folder.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--merge", action="store_true", help="Write a whole model, as a full fine-tune always is.")
    for tool, text in _TOOL_HELP.items():
        form.add_argument(f"--{tool}", dest="tool", action="store_const", const=tool, default="peft", help=text)
    parser.add_argument("--url", help="Download it from this server, instead of reading the data folder.")
    parser.add_argument("--api-key", metavar="KEY", help="With --url, your key. [TINKER_API_KEY]")
    parser.add_argument("--no-compare", action="store_true", help="Do not compare the result with the checkpoint.")
    add_settings(
        parser, only=["base_model", "revision", "served_model_name", "accept_changed_weights", "data_dir", "dtype"]
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.url is None and arguments.api_key:
        raise UserError("--api-key is for a running server: pass its --url too")
    if arguments.url is not None and "data_dir" in arguments:
        raise UserError("--data-dir cannot go with --url: the checkpoint comes from one or the other")
    config = config_from(arguments)
    path, destination = arguments.path.strip(), arguments.folder.expanduser().resolve()
    with redirect_stdout(sys.stderr), ExitStack() as downloads:
        with staged(destination) as into, _progress() as progress:
            if arguments.url is None:
                source = ExportSource.in_data_folder(config.data_dir, path)
            else:
                # A full fine-tune may be too large for the system's temporary folder, which is often in memory.
                scratch = tempfile.TemporaryDirectory(dir=destination.parent, prefix=".warmloop-")
                source = ExportSource.downloaded(arguments, path, Path(downloads.enter_context(scratch)), progress)
            base_model = cache(partial(source.find_base_model, config))
            reader, note = _write(source, base_model, arguments.tool, arguments.merge, config.dtype, into, progress)
        if note:
            print(f"note: {note}")
        # The export is in place by now, so a comparison that fails or is interrupted loses nothing.
        if not arguments.no_compare:
            print(_comparison(source, base_model, destination, reader))
    print(destination)


def _progress() -> Progress:
    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    return Progress(*columns, console=Console(stderr=True))


def _write(
    source: ExportSource,
    base_model: Callable[[], ModelInfo],
    tool: Tool,
    merge: bool,
    dtype: str,
    into: Path,
    progress: Progress,
) -> tuple["Reader", str]:
    """Writes the export. Returns what can read it back, and what the user should know about its form."""

    def write_weights(description: str, checkpoint: Path | None, folder: Path) -> None:
        model = base_model()
        task = progress.add_task(description, total=None)
        with gc_paused():
            # This imports torch, which writing an adapter does not need.
            from engine.adapters.convert.merging import write_model

        def report(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        write_model(checkpoint, source.spec, model.source, model.revision, dtype, folder, report)

    if not source.spec.rank and tool == "tinker":
        raise UserError(f"--tinker is for adapters, and {source.path} is a whole model")
    if merge or not source.spec.rank:
        write_weights("Writing the model", source.folder, into)
        return "transformers", llama_cpp_obstacle(source.spec, Family.of(base_model().source, base_model().revision))
    family = _family(source, base_model, is_needed=tool != "peft")
    plan = plan_export(tool, source.spec, family) if family else None
    if plan and plan.merges:
        write_weights("Writing the model", source.folder, into)
        return "transformers", plan.note
    files = FORMS[tool](source.folder, family) if family else peft_form(source.folder, None)
    task = progress.add_task("Writing the adapter", total=sum(file.size for file in files.values()))
    for name, file in files.items():
        file.write(into / name, partial(progress.advance, task))
    if plan and plan.unties_base:
        (into / UNTIED_BASE).mkdir()
        write_weights("Untying the base model", None, into / UNTIED_BASE)
    reader: Reader = "peft" if not family or is_read_by_peft(tool, family) else "importer"
    return reader, plan.note if plan else ""


def _family(source: ExportSource, base_model: Callable[[], ModelInfo], is_needed: bool) -> Family | None:
    if source.family:
        return source.family
    try:
        model = base_model()
    except WarmloopError as error:
        if is_needed or source.spec.expert_layout == "shared_outer":
            raise
        # A user's weights must come out even when their base model is gone.
        print(f"note: it keeps the names that it is stored under, since {error}", file=sys.stderr)
        return None
    return Family.of(model.source, model.revision)


def _comparison(source: ExportSource, base_model: Callable[[], ModelInfo], written: Path, reader: "Reader") -> str:
    """Returns a line that gives the gap between the export and the checkpoint, or says why it was not measured."""
    try:
        with Console(stderr=True).status("Comparing it with the checkpoint"):
            model = base_model()
            with gc_paused():
                from engine.adapters.convert.comparing import compare

            gap = compare(source.folder, source.spec, model, written, reader, written / UNTIED_BASE)
    except Exception as error:  # The Hub, transformers and PEFT raise errors of many kinds.
        return f"note: it is written, but was not compared with the checkpoint: {' '.join(str(error).split())}"
    return (
        f"Gap from the checkpoint's logprobs on {gap.tokens} tokens: {gap.mean:.5f} on average, "
        f"{gap.largest:.5f} at most. The base model's is {gap.base_mean:.5f} on average."
    )

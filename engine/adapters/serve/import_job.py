"""Runs an import in a process of its own, since converting an adapter needs torch."""

import tempfile
from pathlib import Path

import anyio
import structlog

from engine.records.base import Record, decode, encode
from engine.records.errors import Failure, ServerError
from engine.records.weights import AdapterSpec, Stored
from engine.system.toolchain import python_command

TIMEOUT_S = 900

log = structlog.get_logger()


class ImportJob(Record, frozen=True):
    folder: str
    # This is the base model's folder or its name on the Hub.
    source: str
    revision: str | None
    max_rank: int
    declared: AdapterSpec | None = None


class Imported(Record, frozen=True):
    spec: AdapterSpec
    stored: Stored


async def run_import(job: ImportJob, destination: Path) -> Imported:
    """Imports an adapter into `destination`, or raises `UserError`. Cancelling it ends the process."""
    with tempfile.TemporaryDirectory(prefix="warmloop-import-") as scratch:
        outcome_file = Path(scratch, "outcome")
        command = [*python_command(), "-m", "engine.adapters.convert.importing", str(destination), str(outcome_file)]
        try:
            with anyio.fail_after(TIMEOUT_S):
                done = await anyio.run_process(command, input=encode(job), check=False)
        except TimeoutError:
            raise ServerError(f"converting the adapter took more than {TIMEOUT_S} s") from None
        if done.returncode:
            log.error("import failed", status=done.returncode, output=done.stderr.decode(errors="replace")[-4000:])
            raise ServerError(f"converting the adapter ended with status {done.returncode}: see the server's log")
        outcome: Imported | Failure = decode(await anyio.Path(outcome_file).read_bytes(), Imported | Failure)
    if isinstance(outcome, Failure):
        raise outcome.error()
    return outcome

"""Turns an adapter's folder into a checkpoint's. The server holds no tensors, so it runs this as a process."""

import sys
from pathlib import Path

from torch import Tensor

from engine.adapters.convert.base_files import BaseFiles
from engine.adapters.convert.conversion import convert, largest_file_bytes
from engine.adapters.convert.names import Names
from engine.adapters.convert.peft_tensors import read_matrices
from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.adapters.serve.import_job import Imported, ImportJob
from engine.adapters.serve.peft_config import read_config
from engine.records.base import decode, encode
from engine.records.errors import Failure, UserError, WarmloopError
from engine.records.weights import ADAPTER_WEIGHTS, AdapterSpec


def prepare(job: ImportJob) -> tuple[Skeleton, AdapterSpec, dict[str, Tensor]]:
    """Reads and converts an adapter, and writes nothing yet. Raises `UserError` if it cannot be imported."""
    folder = Path(job.folder)
    base = Skeleton(job.source, job.revision)
    # Reading the file takes as much memory as its size, on the machine that every tenant's worker shares.
    if (folder / ADAPTER_WEIGHTS).stat().st_size > largest_file_bytes(base, job.max_rank):
        raise UserError(f"{ADAPTER_WEIGHTS} is larger than any adapter of this model within --max-lora-rank")
    config = read_config(folder)
    matrices = read_matrices(folder, BaseFiles(job.source, job.revision), Names(base.module))
    return base, *convert(base, Family.of(job.source, job.revision), config, matrices, job.max_rank, job.declared)


def _main(destination: Path, outcome_file: Path) -> None:
    outcome: Imported | Failure
    try:
        base, spec, tensors = prepare(decode(sys.stdin.buffer.read(), ImportJob))
        outcome = Imported(spec, base.write(destination, spec, tensors))
    except WarmloopError as error:
        outcome = Failure.of(error)
    outcome_file.write_bytes(encode(outcome))


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))

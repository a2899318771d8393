"""What `warmloop export` must know of a checkpoint beside its files. A server sends it to another machine as JSON."""

from pathlib import Path

import msgspec

from engine.adapters.serve.family import Family
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FULL_WEIGHTS, AdapterSpec
from engine.store.base_models import KnownModel


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A checkpoint's shape, and the identity of its base model."""

    # This is the name that clients know the base model by.
    base_model: str
    spec: AdapterSpec
    # These are of the files that an export reads, which leave out an optimizer's state.
    size_bytes: int
    checksum: str
    # This is None for a full fine-tune, and if the base model has left the server.
    family: Family | None
    # This is None for a checkpoint of format 1 whose base model has not been served since.
    known_model: KnownModel | None


def weight_file_names(spec: AdapterSpec) -> tuple[str, ...]:
    """Returns the names of the stored files that an export reads."""
    return (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if spec.rank else (FULL_WEIGHTS,)


def weight_bytes(folder: Path, spec: AdapterSpec) -> int:
    return sum((folder / name).stat().st_size for name in weight_file_names(spec))

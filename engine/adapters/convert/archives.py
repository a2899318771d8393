"""Finds an adapter's two files in what a user names: a folder, one of its files, or a tar or zip archive."""

import pickle
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from engine.adapters.serve.encryption import SUFFIX
from engine.records.errors import UserError
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_PICKLED = "adapter_model.bin"
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLED)


@contextmanager
def adapter_folder(source: Path) -> Iterator[Path]:
    """Yields a folder that has the config and the weights as safetensors."""
    with tempfile.TemporaryDirectory(prefix="warmloop-import-") as name:
        folder = scratch = Path(name)
        if source.name in _FILES and source.is_file():
            folder = source.parent
        elif source.is_file():
            _extract(source, scratch)
        else:
            folder = source
        if not (folder / ADAPTER_CONFIG).exists():
            if (folder / (ADAPTER_CONFIG + SUFFIX)).exists():
                raise UserError(f"the files in {source} are encrypted: decrypt them with `age -d`")
            raise UserError(
                f"{source / ADAPTER_CONFIG} cannot be read, as it is missing: name a folder that PEFT saved"
            )
        if not (folder / ADAPTER_WEIGHTS).exists():
            if not (folder / _PICKLED).exists():
                raise UserError(f"{source} has no {ADAPTER_WEIGHTS}")
            _unpickle(folder / _PICKLED, scratch / ADAPTER_WEIGHTS)
            (scratch / ADAPTER_CONFIG).write_bytes((folder / ADAPTER_CONFIG).read_bytes())
            folder = scratch
        yield folder


def _extract(archive: Path, into: Path) -> None:
    """Copies the adapter's files out of an archive. Only their base names are used, so no member can choose a path."""
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                for name in _chosen(archive, [member.name for member in tar if member.isfile()]):
                    with (into / PurePosixPath(name).name).open("wb") as file:
                        shutil.copyfileobj(tar.extractfile(name), file)  # type: ignore[arg-type]
        else:
            with zipfile.ZipFile(archive) as zipped:
                for name in _chosen(archive, zipped.namelist()):
                    with (into / PurePosixPath(name).name).open("wb") as file:
                        shutil.copyfileobj(zipped.open(name), file)
    except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{archive} cannot be read as a tar or zip archive: {error}") from None


def _chosen(archive: Path, names: list[str]) -> list[str]:
    """Returns the outermost adapter's files. A trainer's output also holds older ones, in `checkpoint-N` folders."""
    folders = {path.parent for path in map(PurePosixPath, names) if path.name == ADAPTER_CONFIG}
    if not folders:
        raise UserError(f"{archive} holds no {ADAPTER_CONFIG}")
    depth = min(len(folder.parts) for folder in folders)
    first, *others = sorted(folder for folder in folders if len(folder.parts) == depth)
    if others:
        raise UserError(f"{archive} holds several adapters, such as {first} and {others[0]}: unpack it, and name one")
    return [name for name in names if PurePosixPath(name) in [first / file for file in _FILES]]


def _unpickle(pickled: Path, into: Path) -> None:
    """Rewrites pickled weights as safetensors.

    This runs only on the user's own machine, with the loader that PEFT uses, which reads tensors and runs no code.
    """
    import torch
    from safetensors.torch import save_file

    try:
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
        save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, into)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError, LookupError):
        raise UserError(f"{_PICKLED} is damaged, or is a pickle of more than tensors, which is never run") from None

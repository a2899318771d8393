"""Reads the keys file, and edits it without losing its comments. No message ever holds a key."""

import fcntl
import os
import re
import secrets
import stat
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import tomlkit
from pydantic import BaseModel, Field, StringConstraints, ValidationError
from tomlkit.items import InlineTable

from engine.records.errors import StartupError, UserError
from engine.scheduling.accounts.allowances import Allowance
from engine.system.folders import PRIVATE_FILE

KEY_PREFIX = "tml-"

_FORM = f'each user needs a [users.NAME] table with key = "{KEY_PREFIX}…"'
_UNQUOTED_HEADER = re.compile(r"""^[ \t]*\[[ \t]*users[ \t]*\.[ \t]*([^"'\]\n]*[^"'\]\s])[ \t]*\]""", re.MULTILINE)
_BARE_NAME = re.compile(r"[A-Za-z0-9_-]+")


class UserEntry(Allowance, frozen=True):
    """One user's table in the keys file."""

    key: Annotated[str, StringConstraints(strip_whitespace=True, pattern=rf"^{KEY_PREFIX}[!-~]+$")] = Field(repr=False)
    admin: bool = False
    revoked: bool = False


class _KeysFile(BaseModel, extra="forbid"):
    users: dict[str, UserEntry] = Field(min_length=1)


def read_text(file: Path) -> str:
    """Returns the file's text with its own line endings. Raises `StartupError`."""
    try:
        return file.expanduser().read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise StartupError(f"the keys file {file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"the keys file {file} is not UTF-8 text: save it as UTF-8") from None


def parse(text: str, file: Path) -> dict[str, UserEntry]:
    """Returns the file's entries by user name. Raises `StartupError`."""
    try:
        entries = _KeysFile.model_validate(tomllib.loads(text)).users
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"the keys file {file} is not valid TOML: {_masked(error)}; {_hint(text)}") from None
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(_masked, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise StartupError(f"the keys file {file} is wrong at {faults}; {_hint(text)}") from None

    holders: dict[str, str] = {}
    for name, entry in entries.items():
        if (holder := holders.setdefault(entry.key, name)) != name:
            raise StartupError(f"the keys file {file} gives {holder} and {name} the same key")
    return entries


def add_user(file: Path, name: str, fields: Mapping[str, object]) -> str:
    """Adds a user and returns their new key. A user who was revoked keeps the fields that are not given."""
    if not name or not name.isprintable() or name.startswith(KEY_PREFIX):
        raise UserError(f"a user's name is printable text that does not start with {KEY_PREFIX}; the key is made here")
    key = KEY_PREFIX + secrets.token_hex(24)
    entry = {"key": key, **fields}

    def add(document: Any) -> str:
        users = document.get("users", {})
        if name in users and not users[name].pop("revoked", False):
            raise UserError(f"{name} has a key in {file} already: to replace it, revoke it first")
        if name in users:
            users[name].update(entry)
        elif isinstance(users, InlineTable):
            users[name] = entry
        else:
            # The table is appended as text, because tomlkit would put it in the middle of a file that uses dotted keys.
            return f"{tomlkit.dumps(document).rstrip()}\n\n{tomlkit.dumps({'users': {name: entry}})}".lstrip()
        return tomlkit.dumps(document)

    _edit(file, add)
    return key


def close_to_strangers(file: Path) -> bool:
    """Makes a keys file that every account can use its owner's alone. Returns whether it had to, and could.

    One that is open only to its group was set up that way on purpose, and stays so.
    """
    file = file.expanduser()
    # The mode cannot always be changed. A container's secret, for example, is mounted read-only.
    with suppress(OSError):
        if file.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
            file.chmod(PRIVATE_FILE)
            return True
    return False


def revoke_user(file: Path, name: str) -> None:
    """Marks a user as revoked. Their table stays, with its limits and comments."""

    def revoke(document: Any) -> str:
        if name not in (users := document.get("users", {})):
            raise UserError(f"{file} has no user {_masked(name)!r}: its users are {', '.join(users) or 'none'}")
        users[name]["revoked"] = True
        return tomlkit.dumps(document)

    _edit(file, revoke)


def _edit(file: Path, change: Callable[[Any], str]) -> None:
    """Applies `change` to the file. A missing file is created, and one that is or would be broken is left alone."""
    target = file.expanduser().resolve()
    try:
        with _locked(target.parent):
            text = read_text(file) if target.exists() else ""
            if not all(line.lstrip().startswith("#") for line in text.splitlines() if line.strip()):
                parse(text, file)
            edited = change(tomlkit.parse(text.replace("\r\n", "\n")))
            parse(edited, file)
            _replace(target, edited.replace("\n", "\r\n") if "\r\n" in text else edited)
    except OSError as error:
        raise UserError(f"the keys file {file} cannot be written: {error.strerror}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the file's folder, so that concurrent edits both count. A lock on the file would go when it is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(target: Path, text: str) -> None:
    """Replaces the file atomically, with the same owner and mode. A new file is readable by its owner alone."""
    descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as written:
            with suppress(FileNotFoundError):
                old = target.stat()
                os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
            written.write(text.encode())
            written.flush()
            os.fsync(descriptor)
        os.replace(partial, target)
    finally:
        Path(partial).unlink(missing_ok=True)


def _hint(text: str) -> str:
    """Returns advice for a file that could not be parsed."""
    for name in _UNQUOTED_HEADER.findall(text):
        if not _BARE_NAME.fullmatch(name):
            return f'quote a name that has more than letters, digits, - and _, as in [users."{_masked(name)}"]'
    return _FORM


def _masked(text: object) -> str:
    # A key may have been typed where a name belongs.
    return re.sub(rf"{KEY_PREFIX}\S+", f"{KEY_PREFIX}…", str(text))

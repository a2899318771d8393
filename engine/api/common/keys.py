"""Finds the user behind a request's API key. No message or log line ever holds a key."""

import hashlib
import hmac
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import anyio
import structlog
from fastapi import Depends, HTTPException, Request

from engine.api.common.keys_file import KEY_PREFIX, close_to_strangers, parse, read_text
from engine.records.errors import StartupError
from engine.scheduling.accounts.allowances import Allowance, default_allowance
from engine.store.keyless import KEYLESS_OWNER

_POLL_S = 0.5

log = structlog.get_logger()


@dataclass(frozen=True)
class User:
    name: str
    admin: bool


LOCAL_USER = User(KEYLESS_OWNER, admin=True)


class Keys:
    """The users of a keys file, kept up to date as the file is edited.

    Without a file, every `tml-` key is `LOCAL_USER`. A file that is wrong at the start raises `StartupError`.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        # Only a regular file is followed, since a pipe can be read only once.
        self._followed = file if file and os.path.isfile(file) else None
        self._users: dict[bytes, User] = {}
        self._allowances: dict[str, Allowance] = {}
        # This is the text that was last accepted or refused, or the error from trying to read it.
        self._seen: str | StartupError = ""
        # This says why the file's present text is not in force, if it is not.
        self.problem: str | None = None
        if file:
            self._seen = read_text(file)
            self._take(self._seen, file)

    def user(self, key: str) -> User | None:
        if self._file is None:
            return LOCAL_USER if key.startswith(KEY_PREFIX) else None
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        digest = _digest(key)
        matches = [user for known, user in self._users.items() if hmac.compare_digest(known, digest)]
        return matches[0] if matches else None

    def digest_of(self, name: str) -> bytes:
        """Returns the digest of the user's key. For one who has none, it returns bytes that never come again."""
        if self._file is None:
            return b""
        return next((digest for digest, user in self._users.items() if user.name == name), os.urandom(32))

    @property
    def heir(self) -> str | None:
        """The user who inherits what was stored without keys.

        That is the file's first admin, unless the file has a user with the keyless owner's name.
        """
        if KEYLESS_OWNER in self._allowances:
            return None
        return next((user.name for user in self._users.values() if user.admin), None)

    def allowance(self, name: str) -> Allowance:
        return self._allowances.get(name) or default_allowance(name)

    async def reload(self) -> None:
        """Reads the file again. If it is broken, the old keys stay in force, and `problem` says why."""
        if self._followed:
            self._apply(await anyio.to_thread.run_sync(_look, self._followed), self._followed)

    async def watch(self) -> None:
        """Applies each edit once the file has stopped changing, since a half-written file would lock users out."""
        previous = self._seen
        while self._followed:
            await anyio.sleep(_POLL_S)
            found = await anyio.to_thread.run_sync(_look, self._followed)
            if str(found) == str(previous) != str(self._seen):
                self._apply(found, self._followed)
            previous = found

    def _apply(self, found: str | StartupError, file: Path) -> None:
        self._seen = found
        try:
            if isinstance(found, StartupError):
                raise found
            self._take(found, file)
        except StartupError as error:
            self.problem = f"the old keys stay in force, as {error}"
            log.warning("keys not reloaded", reason=self.problem)
        else:
            self.problem = None
            log.info("keys reloaded", users=len(self._users))

    def _take(self, text: str, file: Path) -> None:
        entries = parse(text, file)
        if self._followed and close_to_strangers(file):
            log.warning("the keys file was open to every account, and has been closed to them", file=str(file))
        self._users = {_digest(one.key): User(name, one.admin) for name, one in entries.items() if not one.revoked}
        self._allowances = dict(entries)


async def authenticate(request: Request) -> User:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    key = request.headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")
    keys: Keys = request.app.state.keys
    if user := keys.user(key):
        return user
    problem = "this API key is not known" if key else "no API key was given"
    if key.startswith(KEY_PREFIX):
        way_out = "this server takes only the keys in its keys file, so ask its operator for one"
    else:
        way_out = f"send a key that starts with {KEY_PREFIX}, as X-API-Key or as a bearer token"
    raise HTTPException(401, f"{problem}: {way_out}", headers={"WWW-Authenticate": "Bearer"})


Authenticated = Annotated[User, Depends(authenticate)]


async def authenticate_admin(user: Authenticated) -> User:
    if not user.admin:
        raise HTTPException(403, f"this route is for admins, and {user.name} is not one")
    return user


Admin = Annotated[User, Depends(authenticate_admin)]


def link_secret(request: Request, name: str) -> bytes:
    """Returns what a user's links are signed with. A link stands for its holder's key, so it ends with that key."""
    keys: Keys = request.app.state.keys
    signing_key: bytes = request.app.state.services.store.signing_key
    return signing_key + keys.digest_of(name)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _look(file: Path) -> str | StartupError:
    """Returns the file's text, or the error that kept it from being read."""
    try:
        return read_text(file)
    except StartupError as error:
        return error

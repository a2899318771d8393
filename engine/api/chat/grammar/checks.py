"""Tries each new grammar in a process of its own: a schema can keep the compiler busy, or overflow its stack."""

import hashlib
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator

import anyio
import msgspec

from engine.api.chat.grammar import trial
from engine.api.chat.grammar.lark import Grammar
from engine.records.errors import ServerError, UserError

_REMEMBERED = 4096


class GrammarChecks:
    def __init__(self) -> None:
        # Results are kept by user and digest, and a grammar that compiles has None.
        self._faults: dict[bytes, str | None] = {}
        # A user's trials wait only for that user's other trials.
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def first_that_compiles(self, user: str, field: str, grammars: Iterator[Grammar]) -> Grammar:
        """Returns the first grammar that is safe to give to a worker. If none is, the last one's fault is raised.

        `grammars` is advanced in a thread, since writing a large grammar would hold up other requests.
        """
        fault = None
        while grammar := await anyio.to_thread.run_sync(next, grammars, None):
            if (fault := await self._fault(user, field, grammar)) is None:
                return grammar
        raise UserError(str(fault))

    async def _fault(self, user: str, field: str, grammar: Grammar) -> str | None:
        encoded = msgspec.json.encode([*grammar.schemas, (field, grammar.lark)])
        # The user is part of the key, or the time of a reply would tell whether somebody else has used a schema.
        digest = hashlib.sha256(msgspec.json.encode(user) + encoded).digest()
        if digest in self._faults:
            return self._faults[digest]
        async with self._locks[user]:
            if digest not in self._faults:
                self._faults[digest] = await _try(field, encoded)
            fault = self._faults[digest]
        if len(self._faults) > _REMEMBERED:
            del self._faults[next(iter(self._faults))]
        return fault


async def _try(field: str, grammars: bytes) -> str | None:
    """Returns why the grammars cannot be used, or None if they can."""
    done = await anyio.run_process([sys.executable, "-P", trial.__file__], input=grammars, check=False)
    if done.returncode == -signal.SIGPROF:
        return f"{field}: the schema is too large; it takes over {trial.COMPILE_S} s to compile"
    if done.returncode < 0:
        return f"{field}: the schema is too large, or nested too deeply, to compile"
    if done.returncode and not done.stdout:
        raise ServerError(f"a schema could not be compiled: {done.stderr.decode().strip().splitlines()[-1]}")
    return done.stdout.decode() or None

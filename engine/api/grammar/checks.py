"""Tries each new grammar in a process of its own: a schema can keep the compiler busy, or overflow its stack."""

import hashlib
import signal
import sys
from collections import defaultdict

import anyio
import msgspec

from engine.api.grammar import trial
from engine.api.grammar.lark import Grammar
from engine.records.errors import ServerError, UserError

_REMEMBERED = 4096


class GrammarChecks:
    def __init__(self) -> None:
        # By user and digest. A shared entry would tell a user, by its speed, which schemas others use.
        self._passed: dict[tuple[str, bytes], None] = {}
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)  # a user's trials wait only for their own

    async def check(self, user: str, field: str, grammar: Grammar) -> None:
        key = user, hashlib.sha256(grammar.lark.encode()).digest()
        if key in self._passed:
            return
        async with self._turns[user]:
            if key not in self._passed:
                await _try(field, grammar)
                self._passed[key] = None
        if len(self._passed) > _REMEMBERED:
            del self._passed[next(iter(self._passed))]


async def _try(field: str, grammar: Grammar) -> None:
    grammars = msgspec.json.encode([(field, grammar.lark), *grammar.schemas])
    done = await anyio.run_process([sys.executable, "-P", trial.__file__], input=grammars, check=False)
    if done.returncode == -signal.SIGPROF:
        raise UserError(f"{field}: the schema is too large; it takes over {trial.COMPILE_S} s to compile")
    if done.returncode < 0:
        raise UserError(f"{field}: the schema is too large, or nested too deeply, to compile")
    if done.stdout:
        raise UserError(done.stdout.decode())
    if done.returncode:
        raise ServerError(f"a schema could not be compiled: {done.stderr.decode().strip().splitlines()[-1]}")

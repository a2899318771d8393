"""Runs a child process that reads a request on stdin, writes `Launched` to stdout, and exits when stdin closes.

The child leads a session of its own. A terminal's Ctrl-C therefore reaches only the server, which saves before it stops
anything, and whatever the child has started can be ended with it.
"""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

import anyio

from engine.records.launch import Launched
from engine.runtime.processes.hangs import Vitals, measure
from engine.runtime.processes.threads import in_thread
from engine.system.heartbeat import BEAT, SPINS
from engine.system.toolchain import python_command

STOP_DEADLINE_S = 10


class Child:
    def __init__(self, name: str, module: str, request: str, env_defaults: Mapping[str, str]) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [*python_command(), "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**env_defaults, **os.environ},
            start_new_session=True,
        )
        assert self._process.stdin
        self._stdin = self._process.stdin
        self.pid = self._process.pid
        # A thread waits for the exit, because asyncio counts a process as running while a descendant holds its pipes.
        self._exit = in_thread(self._wait)
        self._answer: Future[Launched | None] = Future()
        self._answer.set_running_or_notify_cancel()  # After this, a waiter that gives up cannot cancel it.
        self._beats = 0
        self._spins = False
        in_thread(self._read_output)
        with suppress(BrokenPipeError):  # It has died already, which `launched` reports.
            os.write(self._stdin.fileno(), f"{request}\n".encode())

    async def launched(self) -> Launched:
        answer = await asyncio.wrap_future(self._answer)
        return answer or Launched(error=f"{await self.exited()} while starting; the log may say why")

    async def exited(self) -> str:
        """Waits for the process to end, and returns how it did."""
        code = await asyncio.wrap_future(self._exit)
        how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"{self._name} (pid {self.pid}) {how}"

    async def vitals(self) -> Vitals:
        return await asyncio.wrap_future(in_thread(lambda: measure(self.pid, self._beats, self._spins)))

    async def stop(self, at_once: bool = False) -> None:
        self._stdin.close()
        with anyio.move_on_after(0 if at_once else STOP_DEADLINE_S, shield=True):
            await self.exited()
        if not self._exit.done():
            self._kill_group()
            # A process that is stuck in a driver or on a dead disk cannot even be killed.
            with anyio.move_on_after(STOP_DEADLINE_S, shield=True):
                await self.exited()

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stdout:
            for line in stdout:
                if line == BEAT:
                    self._beats += 1
                elif line == SPINS:
                    self._spins = True
                elif line.startswith(b"{") and not self._answer.done():  # Some libraries print a banner.
                    self._answer.set_result(Launched.model_validate_json(line))
        if not self._answer.done():
            self._answer.set_result(None)

    def _wait(self) -> int:
        code = self._process.wait()
        self._kill_group()
        return code

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
            os.killpg(self.pid, signal.SIGKILL)

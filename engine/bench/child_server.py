"""Runs a real `warmloop serve` process on loopback, for the commands that bring their own server."""

import os
import socket
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import httpx

from engine.config import ENV_PREFIX
from engine.records.errors import StartupError
from engine.system.toolchain import python_command

API_KEY = "tml-local"
CLI = "engine.cli"

_POLL_S = 0.02
_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 60


class ChildServer:
    """A server in a child process. If it is started again, it has the same URL and data.

    If `cores` are given, it and its workers run only on those.
    """

    def __init__(
        self, data_dir: Path, log: Path, flags: Sequence[str], *, module: str = CLI, cores: Sequence[int] = ()
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.data_dir = data_dir
        self.log = log
        place = ["--host", "127.0.0.1", "--port", str(port), "--data-dir", str(data_dir)]
        self._command = [*python_command(), "-m", module, "serve", *flags, *place]
        self._confine = partial(os.sched_setaffinity, 0, cores) if cores else None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once requests are accepted."""
        # Settings meant for the user's own server, such as a keys file, must not reach this one.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=self._confine,
            )
        try:
            self._wait_until_healthy()
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        with httpx.Client(trust_env=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    client.get(f"{self.url}/api/v1/healthz").raise_for_status()
                    return
                except httpx.HTTPError:
                    time.sleep(_POLL_S)
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"the server did not start: {last_line or 'it never answered'}")

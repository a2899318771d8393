"""Runs one of `programs/` under another Python, since a baseline may need another torch than the server does."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from engine.bench.children import BenchError
from engine.bench.rig import Rig
from engine.runtime.cluster.group import COLLECTIVES_ON_LOOPBACK, LOOPBACK

_PROGRAMS = Path(__file__).with_name("programs")
_POLL_S = 0.2
# The baselines would otherwise report their use, and vLLM would find its address by way of a public DNS server.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    **COLLECTIVES_ON_LOOPBACK,
}


@contextmanager
def program(rig: Rig, python: str, name: str, **settings: Any) -> Iterator[Callable[..., float]]:
    """Yields a function that sends the program a request, and returns the seconds that it reports."""
    log = rig.plan.output.with_suffix(f".{name}.log")
    ours, theirs = Pipe()
    with theirs, log.open("wb") as output:
        process = subprocess.Popen(
            [python, _PROGRAMS / f"{name}.py", str(theirs.fileno())],
            # Unsloth writes the code that it generates into the working directory.
            cwd=rig.scratch,
            env=os.environ | _PRIVATE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def ask(**request: Any) -> float:
        deadline_s = time.monotonic() + rig.timeout_s
        with suppress(EOFError, ConnectionError):
            ours.send(request)
            # The program's children may keep the connection open after it has died.
            while process.poll() is None:
                if ours.poll(_POLL_S):
                    return float(ours.recv())
                if time.monotonic() > deadline_s:
                    raise BenchError(f"no result after {rig.timeout_s:g} s; see {log}")
        with suppress(subprocess.TimeoutExpired):
            process.wait(rig.timeout_s)
        errors = [line for line in log.read_text(errors="replace").splitlines() if "Error: " in line]
        raise BenchError(f"{errors[-1] if errors else 'its process died'}; see {log}")

    try:
        ask(**settings)
        yield ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()

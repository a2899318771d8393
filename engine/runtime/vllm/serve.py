"""Runs one `vllm serve` as if it were a worker: it says when it is ready or why it is not, and ends with stdin."""

import concurrent.futures
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable

import httpx
import structlog

from engine.records.errors import StartupError
from engine.records.launch import Launched
from engine.runtime.plan import uses_gpu
from engine.runtime.processes.parent_watchdog import answer, read_request
from engine.runtime.processes.threads import in_thread
from engine.runtime.vllm.command import ReplicaLaunch, arguments, environment
from engine.system.heartbeat import heartbeat
from engine.system.logs import configure_logs

# Releases that have this flag silently ignore `lm_head` adapters without it. Earlier ones apply them, and reject it.
_LM_HEAD_FLAG = "--enable-lora-embedding-modules"
_ERROR_LINE = re.compile(r"(\b\w+Error|: error): (?P<cause>.+)")
_VALIDATION_LINE = re.compile(r"  (?P<cause>\w.+?) \[type=\w+, input_value=")
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR)\b")
_POLL_S = 0.2

log = structlog.get_logger()


def main() -> int:
    launch = read_request(ReplicaLaunch)
    configure_logs(launch.logs, logger="vllm")
    try:
        try:
            process, url = _start(launch, [_LM_HEAD_FLAG])
        except StartupError as error:
            if _LM_HEAD_FLAG not in str(error):
                raise
            process, url = _start(launch, [])
    except (StartupError, OSError) as error:
        answer(Launched(error=f"vLLM cannot start: {error}"))
        return 1
    answer(Launched(url=url))
    if uses_gpu(launch.worker):
        heartbeat.connect(sys.stdout.fileno())
        heartbeat.discount_cpu_time()
    # This process outlasts vLLM, so that vLLM can clean up before the process group is killed.
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return abs(process.wait())


def _start(launch: ReplicaLaunch, flags: list[str]) -> tuple[subprocess.Popen[str], str]:
    with socket.create_server((launch.host, 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        arguments(launch, port) + flags,
        env=environment(launch),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    output = process.stdout
    causes: list[str] = []
    assert output
    relay = in_thread(lambda: _relay(output, causes))
    url = f"http://{launch.host}:{port}"
    with httpx.Client(headers={"Authorization": f"Bearer {launch.secret}"}, trust_env=False) as http:
        while process.poll() is None:
            if _healthy(http, url):
                return process, url
            time.sleep(_POLL_S)
    concurrent.futures.wait([relay], timeout=5)
    raise StartupError(": ".join(causes) or f"it exited with status {process.returncode}")


def _relay(output: Iterable[str], causes: list[str]) -> None:
    """Copies vLLM's output to the log, and keeps its first error. Later ones only say that the engine failed."""
    for line in output:
        if not causes and "WARNING" not in line and (match := _ERROR_LINE.search(line)):
            causes.append(match["cause"])
        # pydantic's first line only counts the errors. A later one has the cause, such as a format that vLLM lacks.
        elif len(causes) == 1 and "validation error" in causes[0] and (match := _VALIDATION_LINE.search(line)):
            causes.append(match["cause"].strip())
        if text := line.rstrip():
            level = _LEVEL.search(text)
            getattr(log, level[0].lower() if level else "info")(text)


def _healthy(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    sys.exit(main())

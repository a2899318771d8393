"""A real `warmloop serve` process on a free loopback port, and clients for it. See the fixtures in conftest.py."""

import json
import os
import signal
import time

import anyio
import httpx
import psutil

from engine.bench.child_server import API_KEY, CLI, ChildServer


def wait_until(condition, timeout_s=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.002)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server(ChildServer):
    """Has `url`, `data_dir`, `log`, `process`, and `start`, `stop` (SIGTERM) and `kill` (SIGKILL)."""

    def __init__(self, folder, model, *flags, key=API_KEY, module=CLI):
        self.model = str(model)
        folder.mkdir(parents=True, exist_ok=True)
        flags = ["--base-model", self.model, "--log-format", "json", *map(str, flags)]
        super().__init__(folder / "data", folder / "server.log", flags, module=module)
        self.key = key
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": key}, timeout=120, trust_env=False)

    def __exit__(self, *_):
        self.stop()
        self.http.close()

    def restart(self):
        """`kill -9`, then start again on the same port and data folder."""
        self.kill()
        self.start()

    def client(self, key=None, **options):
        """A new `tinker.ServiceClient`. Its tenants stay until it is closed, so use it in a `with`."""
        import tinker

        return tinker.ServiceClient(base_url=self.url, api_key=key or self.key, **options)

    def runtime(self):
        return self.http.get("/api/v1/runtime").raise_for_status().json()

    def status(self):
        return self.http.get("/api/v1/status").raise_for_status().json()

    def prewarm(self):
        # On a GPU, a first start compiles its kernels for minutes.
        return self.http.post("/api/v1/runtime/prewarm", timeout=600).raise_for_status().json()

    def unload(self):
        return self.http.post("/api/v1/runtime/unload").raise_for_status().json()

    def wait_for(self, **expected):
        """Returns the runtime once it has these values, as in `wait_for(state="WARM_IDLE", epoch=2)`."""
        return wait_until(lambda: expected.items() <= (runtime := self.runtime()).items() and runtime)

    def kill_worker(self):
        os.kill(wait_until(lambda: self.runtime()["worker_pids"])[0], signal.SIGKILL)

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def log_records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith('{"')]

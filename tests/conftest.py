import gc
import os
import shutil
from contextlib import ExitStack
from functools import cache

import httpx._transports.default
import pytest
from hypothesis import settings

from engine.worker.process.environment import configure_allocator
from tests.server import Server
from tests.tiny import save_tiny_model

# Set before any SDK is imported: a client that is given no URL must not leave this machine.
os.environ |= {
    "TINKER_BASE_URL": "http://127.0.0.1:9",
    "TINKER_API_KEY": "tml-test",
    "TINKER_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Tiny models gain nothing from threads, and tests run several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Only `make test-gpu` sees a GPU: other tests expect float32, and each of their servers would take all of its memory.
if os.environ.get("TEST_GPU") and shutil.which("nvidia-smi"):
    # A worker that a test builds in its own process must get its memory as a real one does.
    configure_allocator()
else:
    # Kernels then run in Triton's interpreter. Triton reads this when torch first imports it.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
# Or each of the many processes that the tests start would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# At the default threshold, the collector walks torch and transformers many times over while they are imported.
gc.set_threshold(50_000)
# Each httpx client, and the SDK makes several, would take 50 ms to load certificates that loopback never needs.
httpx._transports.default.create_ssl_context = cache(httpx._transports.default.create_ssl_context)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The files that take about a minute or more, longest first. `.ci/run` prints the slowest tests.
LONGEST = [
    "tests/scheduling/test_survival.py",
    "tests/runtime/cluster/ray/test_private.py",
    "tests/scheduling/queue/test_load.py",
    "tests/docs/test_snippets.py",
    "tests/worker/kernels/test_kernels_fit.py",
    "tests/runtime/test_samplers.py",
    "tests/runtime/cluster/ray/test_cluster.py",
    "tests/lifecycle/test_processes.py",
    "tests/worker/kernels/test_kernels.py",
    "tests/packaging/test_install.py",
    "tests/bench/test_benchmark.py",
    "tests/sdk/test_cookbook.py",
    "tests/worker/distributed/test_shards.py",
    "tests/adapters/serve/test_transfers.py",
    "tests/sdk/test_images.py",
    "tests/sdk/test_models.py",
    "tests/test_features_together.py",
    "tests/adapters/convert/test_round_trip.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Long files go first and quick ones last, so that xdist's processes finish together."""
    if not hasattr(config, "workerinput"):
        return
    longest = {config.rootpath / name: place for place, name in enumerate(LONGEST)}
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (longest.get(item.path, len(longest)), item.path not in slow))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny Llama."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_model):
    """One server for all tests that neither harm it nor need it to themselves."""
    with Server(tmp_path_factory.mktemp("server"), tiny_model, "--prewarm-inference") as shared:
        yield shared


@pytest.fixture
def service(server):
    """A `tinker.ServiceClient` for the shared server. Its tenants go when the test ends."""
    with server.client() as client:
        yield client


@pytest.fixture
def start_server(tmp_path_factory, tiny_model):
    """`start_server("--flag", value)` starts a server of the test's own, which stops when the test ends."""
    with ExitStack() as servers:

        def start(*flags, model=tiny_model, **options):
            return servers.enter_context(Server(tmp_path_factory.mktemp("server"), model, *flags, **options))

        yield start

"""Runs a client script on packages that `.ci/install-sdks` put under the folder named by TEST_SDKS."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_sdks = pytest.mark.skipif("TEST_SDKS" not in os.environ, reason="run .ci/install-sdks FOLDER and set TEST_SDKS")


def run_client(server, packages, script, *arguments):
    """Returns what it printed. The sessions that it leaves open are finished, as the server is shared."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(os.environ["TEST_SDKS"], name)) for name in packages),
        "TINKER_BASE_URL": server.url,
        "HF_HUB_OFFLINE": "1",
        # The cookbook has no switch for its download of hosted Tinker's prices. This ends it at the test's own server.
        "https_proxy": server.url,
    }
    before = sessions(server)
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    for session in sessions(server) - before:
        server.http.post(f"/api/v1/sessions/{session}/finish", json={"reason": {"type": "success"}}).raise_for_status()
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def sessions(server):
    return set(server.http.get("/api/v1/sessions").json()["sessions"])

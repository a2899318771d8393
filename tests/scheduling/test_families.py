"""A hybrid with experts, as it is published and split between two ranks, carries on after a worker is killed."""

import numpy as np
import pytest

from tests import tiny
from tests.scheduling.test_survival import script
from tests.server import Server


@pytest.mark.slow
def test_a_run_is_rebuilt_after_its_worker_is_killed(start_server, tmp_path):
    model = tiny.save_qwen3_5_moe(tmp_path / "model")
    server = start_server("--tensor-parallel-size", 2, model=model)
    undisturbed = script(server, model, [None])
    for found, expected in zip(script(server, model, [Server.kill_worker]), undisturbed, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert server.runtime()["epoch"] == 2

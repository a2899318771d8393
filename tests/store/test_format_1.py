"""Data folders written by the first release, and killed with work pending, must carry on under every later one.

Never write `format_1/` again. Each family has its base model, and `expected.json` has what an undisturbed server
answered. The run `snapshotted` has a snapshot with moments, unstepped gradients and a version, and a journal after
that. The other runs have no snapshot, so they also pin how a seed becomes weights. `llama` has every kind of request
and outcome. The rest come from `write_fixtures.py`, and add a full fine-tune's checkpoint.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from engine.records.errors import Failure
from engine.service import open_service
from tests.store.carry_on import carry_on, config, outcome

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_moe", "gpt_oss"])
async def test_a_folder_from_the_first_release_carries_on_training(family, tmp_path):
    fixture = Path(__file__).with_name("format_1") / family
    expected = json.loads((fixture / "expected.json").read_text())
    data_dir = shutil.copytree(fixture / "data", tmp_path / "data")
    async with open_service(config(data_dir, fixture / "model")) as service:
        for request_id, kind in expected["stored outcomes"].items():
            assert type(await outcome(service, request_id)).__name__ == kind
        assert await outcome(service, expected["refused"]) == Failure("user", "refused")
        found = await carry_on(service, expected["names"])
    assert found.keys() == expected["answers"].keys()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected["answers"][name], rtol=1e-4, err_msg=name)

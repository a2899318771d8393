"""Data folders that a release wrote, and was killed on with work pending, must carry on under every later one.

Never write `format_1/` or `format_2/` again. `expected.json` has what an undisturbed server answered. The run
`snapshotted` has a snapshot with moments, unstepped gradients and a version, and a journal after that. The runs without
a snapshot also pin how a seed becomes weights. `llama` has every kind of request and outcome of format 1. The rest come
from `write_fixtures.py`, and add a full fine-tune's checkpoint. Format 2 adds a Dimuon run, a `stable_reinforce` batch
in the journal, a sampling record, usage, and experts with shared outer factors.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from engine.records.errors import Failure
from engine.service import open_service
from tests.store.carry_on import carry_on, config, model_of, outcome

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.mark.parametrize(
    ("number", "family"),
    [(1, "llama"), (1, "qwen3_5"), (1, "qwen3_moe"), (1, "gpt_oss"), (2, "qwen3_5"), (2, "qwen3_moe")],
)
async def test_a_folder_from_an_earlier_release_carries_on_training(number, family, tmp_path):
    fixture = Path(__file__).with_name(f"format_{number}") / family
    expected = json.loads((fixture / "expected.json").read_text())
    data_dir = shutil.copytree(fixture / "data", tmp_path / "data")
    async with open_service(config(data_dir, model_of(family))) as service:
        for request_id, kind in expected["stored outcomes"].items():
            assert type(await outcome(service, request_id)).__name__ == kind
        assert await outcome(service, expected["refused"]) == Failure("user", "refused")
        found = await carry_on(service, expected["names"])
        for name, run in expected["names"]["runs"].items():
            # The history starts at the upgrade, and takes its count from the optimizer.
            summary = service.store.history.summary(run)
            assert summary.step == found[name][-2] and summary.loss > 0, name
    assert found.keys() == expected["answers"].keys()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected["answers"][name], rtol=1e-4, err_msg=name)

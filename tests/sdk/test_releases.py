import json
from pathlib import Path

import pytest

from tests.sdk.clients import needs_sdks, run_client
from tests.sdk.steps import TOKENS, assert_same, chosen, with_adapter

pytestmark = [pytest.mark.slow, needs_sdks]


@pytest.mark.parametrize("release", ["0.27", "0.34", "0.38", "newest"])
def test_the_main_job_runs_on(release, server, tiny_model, tmp_path):
    seen = json.loads(run_client(server, [release], "main_job.py", tiny_model, tmp_path).splitlines()[-1])
    assert Path(seen["sdk"]).parents[1].name == release
    assert seen["losses"][-1] < seen["losses"][0] / 4
    assert seen["sampled"] == TOKENS[2:]
    for resumed in seen["resumed"][1:]:
        assert_same(resumed, seen["resumed"][0])
    [download] = tmp_path.iterdir()
    assert_same(chosen(with_adapter(tiny_model, download)), seen["scored"])

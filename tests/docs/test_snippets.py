"""Every snippet of the README and the docs, against a server with the default model."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from engine.config import Config
from tests.docs.snippets import PAGES, ROOT, blocks, run_page
from tests.server import Server

TRAINING_GUIDE = ROOT / "docs" / "guides" / "train.md"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), Config().base_model, "--prewarm-inference") as server:
        yield server


@pytest.fixture
def read(server, tmp_path, monkeypatch, capfd):
    """Runs a page and returns what it printed."""

    def run(page):
        run_page(page, server)
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, TINKER_BASE_URL=server.url, WARMLOOP_DATA_DIR=str(server.data_dir)):
        yield run


@pytest.mark.slow
@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_supervised_script_teaches_its_fact_and_the_rl_reward_rises(read):
    printed = read(TRAINING_GUIDE)
    assert re.search(r"^tinker://\S+ +Professor Waffles\.$", printed, re.MULTILINE)
    first, *_, last = map(float, re.findall(r"reward (\S+)", printed))
    assert last > first + 0.3


@pytest.mark.slow
def test_the_sweep_marks_its_diverged_runs_and_resumes_the_best(read):
    command = [sys.executable, ROOT / "examples" / "sweep.py"]
    *swept, resumed, path = subprocess.check_output(command, text=True).splitlines()
    assert len(swept) == 8 and all(("diverged" in line) == ("lr 0.1 " in line) for line in swept)
    assert re.fullmatch(r"rank \d, lr 0.001, resumed +step 6  loss 0.0\d+", resumed)
    assert path.startswith("tinker://")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TRAINING_GUIDE], ids=lambda page: page.name
)
def test_a_pages_snippets_run(read, page):
    read(page)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\n1 / 0", "division"),
        ("sh\nfalse | true", "exit status 1"),
        ("sh\nmake sevre", "exit status 2"),
        ("sh\nwarmloop serve --max-lora-rank 0", "exit status 1"),
        ("sh\ncurl http://127.0.0.1:9", "another host"),
        ("toml\nprot = 1", "unknown key"),
        ("shell\ntrue", "unknown language"),
    ],
)
def test_a_broken_snippet_is_noticed(tmp_path, monkeypatch, block, error):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(Exception, match=error):
        run_page(page, mock.Mock(url="http://127.0.0.1:1"))

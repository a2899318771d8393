"""The project as a user gets it: installed outside the checkout. Only its dependencies come from this environment."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from engine import __version__

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps"], check=True)


def run(site, *words):
    environment = os.environ | {"PYTHONPATH": str(site), "COLUMNS": "200"}
    return subprocess.run(words, cwd=site.parent, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", folder)
    pip("install", *folder.glob("*.whl"), "--target", folder / "site")
    return folder / "site"


@pytest.fixture
def from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip("install", f"git+{ROOT.as_uri()}", "--target", tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_install_has_the_command_the_status_page_and_the_schema(request, origin):
    site = request.getfixturevalue(origin)
    assert run(site, sys.executable, "-c", "import engine; print(engine.__file__)").startswith(str(site))
    assert run(site, site / "bin" / "warmloop", "--version") == f"warmloop {__version__}\n"
    shipped = [*(ROOT / "engine/store").rglob("*.sql"), *(ROOT / "engine/api/admin/page/static").rglob("*")]
    assert {"index.html", "uPlot.iife.min.js", "LICENSE"} <= {path.name for path in shipped}
    assert [path for path in shipped if not (site / path.relative_to(ROOT)).exists()] == []


def test_in_the_demo_each_tenant_learns_its_own_manner(from_wheel):
    own_module = from_wheel.parent / "engine.py"  # a user's, in the working directory: no child process may import it
    own_module.write_text("raise SystemExit('not warmloop')")
    printed = run(from_wheel, from_wheel / "bin" / "warmloop", "demo")
    own_module.unlink()

    rows = re.findall(r"^│ (\w+) +│ What is the capital of France\? +│ (.*?) +│ (.*?) +│$", printed, re.MULTILINE)
    assert len({before for _, before, _ in rows}) == 1
    assert {tenant: after for tenant, _, after in rows} == {
        "pirate": "Arr, it be Paris, matey!",
        "butler": "That would be Paris, sir.",
        "robot": '{"answer": "Paris"}',
    }

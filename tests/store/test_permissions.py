"""No other account on the machine can read a data folder or its backup."""

import os
import shutil
from pathlib import Path

import pytest

from engine.cli import main
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.store import Store
from tests.scheduling.rig import Rig


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(paths):
    return [path for path in paths if path.stat().st_mode & 0o077]


@pytest.mark.anyio
async def test_a_folder_that_exists_already_becomes_private_with_all_in_it_and_its_backup(tmp_path):
    (data := tmp_path / "data").mkdir(0o755)
    (data / "lost+found").mkdir(0o700)
    async with Rig(data) as rig:
        run = await rig.new_run()
        await rig.do(run, SaveCheckpoint("weights", "a"))
        await rig.do(run, PublishSampler(0))
        await rig.snapshot(run)
        await rig.store.database.tidy()
        assert list(data.glob("weights/*/*")) and not open_to_others([data, *data.rglob("*")])
    main(["backup", str(copy := tmp_path / "copy"), "--data-dir", str(data)])
    assert list(copy.glob("weights/*/*")) and not open_to_others([copy, *copy.rglob("*")])


@pytest.mark.parametrize("server", [True, False])
def test_an_older_releases_folder_is_closed(tmp_path, server):
    old = shutil.copytree(Path(__file__).with_name("format_1") / "llama" / "data", tmp_path / "old")
    assert open_to_others(old.iterdir())
    with Store.open(old, server=server):
        assert not open_to_others([old, *old.iterdir()])


def test_in_a_folder_with_other_uses_only_our_entries_are_closed(tmp_path):
    (project := tmp_path / "project").mkdir(0o755)
    for name in ("notes.txt", "uv.lock"):
        (project / name).touch(0o644)
    with Store.open(project):
        assert set(open_to_others([project, *project.iterdir()])) == {
            project,
            project / "notes.txt",
            project / "uv.lock",
        }

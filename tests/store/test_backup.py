import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio
import pytest

from engine.cli import main
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint
from engine.store import Store, backup
from engine.store.store import DATABASE
from tests.scheduling.rig import STEP, Rig, batch, history, step

pytestmark = pytest.mark.anyio


def back_up(data_dir, destination):
    main(["backup", str(destination), "--data-dir", str(data_dir)])


async def test_a_backup_is_of_one_moment_although_its_folders_are_deleted_meanwhile(tmp_path, monkeypatch):
    async with Rig(tmp_path / "live") as rig:
        run = await rig.new_run()
        await rig.submit(run, batch(run, 1))
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        await rig.snapshot(run)
        await rig.do(run, step(run))
        pending, numbers = await rig.submit(run, batch(run, 2)), dict(rig.numbers)

        async def replace_every_folder():
            await rig.do(run, batch(run, 3))
            await rig.snapshot(run)
            await rig.store.checkpoints.delete(rig.store.checkpoints.get(path))

        def copy_late(*arguments, copy=backup._copy_checked):
            monkeypatch.undo()
            anyio.from_thread.run(replace_every_folder)
            return copy(*arguments)

        monkeypatch.setattr(backup, "_copy_checked", copy_late)
        await anyio.to_thread.run_sync(partial(back_up, rig.root, tmp_path / "copy"))
        await rig.store.folders.collect()
        assert len(list(rig.store.weights_dir.iterdir())) == 1  # what was deleted goes once the backup is done

    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700
    async with Rig(tmp_path / "copy") as restored:
        restored.numbers = numbers
        assert history(await restored.outcome(pending)) == await restored.history(run) == [1, STEP, 2]
        assert history(await restored.outcome(await restored.ask(sampler))) == [1]
        assert await restored.history(await restored.new_run(source=LoadCheckpoint(path, True))) == [1]


def test_a_backup_of_an_older_format_upgrades_neither_folder(tmp_path):
    old = shutil.copytree(Path(__file__).with_name("format_1") / "llama" / "data", tmp_path / "old ?#%")
    back_up(old, tmp_path / "copy")
    for folder in (old, tmp_path / "copy"):
        with closing(sqlite3.connect(folder / DATABASE)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    with Store.open(old) as before, Store.open(tmp_path / "copy") as after:
        assert after.checkpoints.page().items == before.checkpoints.page().items != []


async def test_damage_in_the_source_is_named_and_the_rest_is_kept(tmp_path):
    async with Rig(tmp_path / "live") as rig:
        runs = [await rig.new_run() for _ in range(2)]
        paths = [(await rig.do(run, SaveCheckpoint("weights", "a"))).path for run in runs]
        sound, damaged = (rig.store.checkpoints.get(path).folder for path in paths)
        (rig.store.weights_dir / damaged / "weights.json").write_text("[0]")
        with pytest.raises(SystemExit, match=f"damaged or missing: a checkpoint of {runs[1]}$"):
            back_up(rig.root, tmp_path / "copy")
    assert (tmp_path / "copy" / "weights" / sound / "weights.json").read_text() == "[]"


def test_a_wrong_folder_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(SystemExit, match="no server has used"):
        back_up(tmp_path / "absent", tmp_path / "copy")
    assert not list(tmp_path.iterdir())
    with Store.open(tmp_path / "live"), pytest.raises(SystemExit, match="already exists"):
        back_up(tmp_path / "live", tmp_path / "live")

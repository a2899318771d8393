import fcntl
import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from engine.records.errors import StartupError
from engine.store import Store, migrations
from engine.store.locks import ALONE, OPENING_LOCK, lock
from engine.store.migrations import FORMAT_VERSION
from engine.store.store import DATABASE
from tests.store.interrupted import REFUSED

ADDED_COLUMNS = {
    "runs": {"optimizer": "adamw", "close_reason": None, "accumulation": None},
    "checkpoints": {"recipients": None, "used_at": None, "step": None},
}


@pytest.fixture
def old(tmp_path):
    """A format 1 folder as a killed server leaves it: its last commits are only in the log."""
    live = shutil.copytree(Path(__file__).with_name("format_1") / "qwen3_moe" / "data", tmp_path / "live")
    with closing(sqlite3.connect(live / DATABASE, isolation_level=None)) as connection:
        connection.execute("UPDATE runtime SET epoch = 7")
        for number in range(10):
            connection.execute("UPDATE sessions SET display_name = ?", [f"name {number}"])
        return shutil.copytree(live, tmp_path / "old", ignore=shutil.ignore_patterns("*-shm"))


def contents(data_dir):
    """The format, each table's rows but the random stamp, and the files of weights. Reading leaves the log as it is."""
    with closing(sqlite3.connect(f"{(data_dir / DATABASE).as_uri()}?mode=ro", uri=True)) as connection:
        connection.row_factory = sqlite3.Row
        assert connection.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        names = [row[0] for row in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        return {
            "format": connection.execute("PRAGMA user_version").fetchone()[0],
            "tables": {
                name: list(map(dict, connection.execute(f"SELECT * FROM {name}")))
                for name in names
                if name != "redo_stamp"
            },
            "files": {path.relative_to(data_dir): path.read_bytes() for path in data_dir.glob("*/**/*.*")},
        }


def opened(data_dir, **options):
    with Store.open(data_dir, **options):
        return contents(data_dir)


def definitions(data_dir):
    with Store.open(data_dir) as store:
        statements = store.database.column("SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name")
    return [re.findall(r"\w+|\S", re.sub("--.*", "", statement)) for statement in statements]


def test_an_upgraded_database_has_the_tables_of_a_new_one(old, tmp_path):
    assert definitions(old) == definitions(tmp_path / "new")


@pytest.mark.parametrize("server", [True, False])
def test_an_upgrade_keeps_every_row_and_file(old, server):
    before, after = contents(old), opened(old, server=server)
    assert (before["format"], after["format"]) == (1, FORMAT_VERSION)
    assert before["files"] and after["files"] == before["files"]
    [runtime] = before["tables"].pop("runtime")
    snapshots = {run["snapshot"] for run in before["tables"]["runs"]}
    for folder in before["tables"]["folders"]:
        folder["is_snapshot"] = folder["name"] in snapshots
    for name, rows in before["tables"].items():
        added = ADDED_COLUMNS.get(name, {})
        assert rows and after["tables"][name] == [row | added for row in rows], name
    assert after["tables"]["base_models"] == []
    with Store.open(old) as store:
        assert (store.proxy.epoch, store.signing_key) == (7, runtime["signing_key"])
        assert {run.spec.expert_layout for run in store.runs.page().items} == {"per_expert"}
        totals = [store.folders.used_bytes("ada"), store.folders.snapshot_bytes("ada")]
    folders = before["tables"]["folders"]
    assert totals == [sum(one["size_bytes"] for one in folders if one["is_snapshot"] == kind) for kind in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ending"),
    [("kill_before_statement", -signal.SIGKILL), ("kill_inside_write", -signal.SIGXFSZ), ("fail_write", REFUSED)],
)
def test_an_upgrade_that_is_interrupted_at_any_point_loses_nothing(old, tmp_path, how, ending):
    command = [sys.executable, "-m", "tests.store.interrupted", how, old, tmp_path / "copies"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    *codes, last = json.loads(ran.stdout)
    assert (set(codes), last) == ({ending}, 0), ran.stderr
    before, after = contents(old), opened(old)

    formats = set()
    for point in range(len(codes)):
        left = contents(copy := tmp_path / "copies" / str(point))
        formats.add(left["format"])
        assert left["format"] == FORMAT_VERSION or left == before, point
        assert opened(copy) == after, point
    if ending == REFUSED:
        assert "could not be upgraded from format 1" in ran.stderr
    else:
        assert formats == {1, FORMAT_VERSION}  # the kills fell on both sides of the commit


def test_the_steps_that_a_database_lacks_run_in_order_and_all_or_none(monkeypatch):
    steps = {f"migrations/to_{number}.sql": f"INSERT INTO ran VALUES ({number});" for number in range(2, 12)}
    monkeypatch.setattr(migrations, "FORMAT_VERSION", 11)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.executescript("CREATE TABLE ran (step); PRAGMA user_version = 8")

        def state():
            return connection.execute(
                "SELECT group_concat(step), user_version FROM ran, pragma_user_version"
            ).fetchone()

        monkeypatch.setattr(migrations, "_read", (steps | {"migrations/to_11.sql": "DROP TABLE missing;"}).get)
        with pytest.raises(sqlite3.OperationalError, match="missing"):
            migrations.migrate(connection, 8)
        assert state()[0] is None and connection.execute("PRAGMA user_version").fetchone() == (8,)
        monkeypatch.setattr(migrations, "_read", steps.get)
        migrations.migrate(connection, 8)
        assert state() == ("9,10,11", 11)


@pytest.mark.parametrize(
    ("lock", "mode", "server"),
    [("server.lock", fcntl.LOCK_EX, False), ("guest.lock", fcntl.LOCK_SH, False), ("guest.lock", fcntl.LOCK_SH, True)],
)
def test_a_folder_is_not_upgraded_while_an_older_release_is_using_it(old, lock, mode, server):
    before = contents(old)
    with (old / lock).open("a") as held:
        fcntl.flock(held, mode)
        with pytest.raises(StartupError, match="an older warmloop is using"):
            opened(old, server=server)
        assert contents(old) == before
    assert opened(old, server=server)["format"] == FORMAT_VERSION


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_server_and_commands_that_start_together_all_open_the_folder(old, name):
    def signing_key(server):
        with Store.open(old.with_name(name), server=server) as store:
            return store.signing_key

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(signing_key, [False, False, True, False, False, False]))) == 1


def test_no_command_opens_the_folder_while_a_server_clears_it_up(tmp_path, monkeypatch):
    could_open = []

    def try_to_open(_store):
        with ExitStack() as stack:
            could_open.append(lock(stack, tmp_path / OPENING_LOCK, ALONE))

    monkeypatch.setattr(Store, "_clear_up", try_to_open)
    with Store.open(tmp_path) as store:
        try_to_open(store)
    assert could_open == [False, True]

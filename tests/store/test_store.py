import os
import sqlite3
from contextlib import closing

import anyio
import pytest

from engine.records.errors import ConflictError, NotFoundError, ServerError, StartupError, UserError
from engine.records.requests import SaveCheckpoint, StartRun
from engine.records.weights import AdapterSpec
from engine.store import Run, Store
from engine.store.journal import JournalEntry
from engine.store.migrations import FORMAT_VERSION
from engine.store.store import DATABASE
from engine.system.folders import write_folder

pytestmark = pytest.mark.anyio


def written(store):
    return write_folder(store.folders.new(), lambda folder: (folder / "weights").write_bytes(b"123"))


async def imported(store, name="a", owner="ada", ttl_s=None, stored=None):
    run = Run(id=os.urandom(4).hex(), session_id=None, owner=owner, base_model="tiny", spec=AdapterSpec(4, 0))
    [path] = await store.checkpoints.adopt(run, [SaveCheckpoint("weights", name, ttl_s)], stored or written(store))
    return store.checkpoints.get(path)


def test_a_second_server_is_refused_until_the_first_has_gone(tmp_path):
    with Store.open(tmp_path), pytest.raises(StartupError, match="another server is using"), Store.open(tmp_path):
        pass
    with Store.open(tmp_path):
        pass


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / DATABASE)) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (tmp_path / DATABASE).read_bytes()
    with pytest.raises(StartupError, match=f"has format {FORMAT_VERSION + 1}"), Store.open(tmp_path):
        pass
    assert (tmp_path / DATABASE).read_bytes() == before


@pytest.mark.parametrize(("name", "cause"), [("data", "File exists"), (f"data/{DATABASE}", "not a database")])
def test_an_unusable_folder_gives_one_line(tmp_path, name, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("something else" * 100)
    with pytest.raises(StartupError, match=f"{cause}.*--data-dir"), Store.open(tmp_path / "data"):
        pass


def test_files_that_the_store_did_not_write_are_never_removed(tmp_path):
    theirs = [tmp_path / folder / "mine" / "notes.txt" for folder in ("weights", "versions", "scratch")]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    with Store.open(tmp_path):
        assert all(path.exists() for path in theirs)


async def test_a_start_removes_what_a_crash_left_and_keeps_checkpoints(tmp_path):
    with Store.open(tmp_path) as store:
        kept = await imported(store)
        written(store)
        store.folders.new().with_suffix(".partial").mkdir()
        store.folders.versions_of("a closed run").mkdir()
        store.proxy.publish(3, "tcp://127.0.0.1:1")
    with Store.open(tmp_path) as store:
        assert [folder.name for folder in store.weights_dir.iterdir()] == [kept.folder]
        assert not list(store.versions_dir.iterdir())
        assert (store.proxy.epoch, store.proxy.url) == (3, None)


async def test_an_import_survives_a_server_that_starts_meanwhile_and_is_seen_by_it(tmp_path):
    with Store.open(tmp_path, server=False) as guest:
        stored = written(guest)
        with Store.open(tmp_path) as server:
            checkpoint = await imported(guest, stored=stored)
            assert server.checkpoints.get(checkpoint.path) == checkpoint
            assert os.listdir(stored.folder) == ["weights"]


@pytest.mark.parametrize("layout", ["per_expert", "shared_outer"])
async def test_a_run_and_its_checkpoints_keep_their_expert_layout(tmp_path, layout):
    spec = AdapterSpec(4, 0, expert_layout=layout)
    run = Run(id="run", session_id=None, owner="ada", base_model="tiny", spec=spec)
    with Store.open(tmp_path) as store:
        [path] = await store.checkpoints.adopt(run, [SaveCheckpoint("weights", "a")], written(store))
    with Store.open(tmp_path) as store:
        assert store.runs.get("run").spec == store.checkpoints.get(path).spec == spec


async def test_a_folder_lives_as_long_as_any_copy_names_it(tmp_path):
    with Store.open(tmp_path) as store:
        first = await imported(store)
        copy = await imported(store, stored=store.folders.get(first.folder))
        await store.checkpoints.delete(first)
        assert os.listdir(store.weights_dir) == [copy.folder]
        await store.checkpoints.delete(copy)
        assert not list(store.weights_dir.iterdir())


async def test_an_expired_checkpoint_is_gone_at_once_and_its_files_soon_after(tmp_path):
    with Store.open(tmp_path) as store:
        checkpoint = await imported(store, ttl_s=60)
        with pytest.raises(ConflictError):
            store.checkpoints.check_name(checkpoint.run_id, SaveCheckpoint("weights", "a"))
        await store.checkpoints.set_ttl(checkpoint, -1)
        with pytest.raises(NotFoundError, match="expired"):
            store.checkpoints.get(checkpoint.path)
        store.checkpoints.delete_expired()
        await store.folders.collect()
        assert store.folders.used_bytes("ada") == 0 and not list(store.weights_dir.iterdir())


async def test_listings_are_by_owner_newest_first_and_paged(tmp_path):
    with Store.open(tmp_path) as store:
        for number in range(7):
            await imported(store, str(number), owner="ada" if number % 2 == 0 else "bob")
        page = store.checkpoints.page(owner="ada", limit=2, offset=1)
        assert ([checkpoint.name for checkpoint in page.items], page.total) == (["4", "2"], 4)
        assert store.folders.used_bytes("bob") == 9


@pytest.mark.parametrize("name", ["..", "'; DROP TABLE runs; --", "a\\b", "模型"])
async def test_a_name_is_only_text(tmp_path, name):
    with Store.open(tmp_path) as store:
        checkpoint = await imported(store, name)
        assert checkpoint.name == name
        assert list(store.weights_dir.iterdir()) == [store.weights_dir / checkpoint.folder]


@pytest.mark.parametrize("path", ["/etc/passwd", "a/weights/b", "tinker://a/weights/../../b", "tinker://a"])
def test_anything_but_a_tinker_path_is_refused(tmp_path, path):
    with Store.open(tmp_path) as store, pytest.raises(UserError, match="not a checkpoint path"):
        store.checkpoints.get(path)


async def test_commits_that_wait_together_share_one_flush(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    with Store.open(tmp_path) as store:
        flushed.clear()
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                store.sessions.add("ada", [], None, None, None)
                tasks.start_soon(store.database.durable)
        await store.database.durable()
        assert flushed == [(tmp_path / f"{DATABASE}-wal").stat().st_ino]


def test_dropping_an_entry_that_was_never_stored_spares_the_one_that_took_its_position(tmp_path):
    with Store.open(tmp_path) as store:
        session = store.sessions.add("ada", [], None, None, None)

        def append(name):
            return store.journal.append(JournalEntry(request_id=name, session_id=session.id, run_id=None), StartRun())

        with pytest.raises(ServerError), store.database.transaction():
            refused = append("refused")
            raise sqlite3.OperationalError("database or disk is full")
        assert append("accepted").position == refused.position
        store.journal.drop([refused])
        assert [entry.request_id for entry in store.journal.entries()] == ["accepted"]

"""Transactions that share a commit survive what those with one of their own do, and write much less."""

import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager, suppress

import anyio
import pytest

from engine.cli import main
from engine.records.errors import ServerError, UserError
from engine.store import Store, database
from engine.store.redo_log import REDO_FILES
from engine.store.store import DATABASE

pytestmark = pytest.mark.anyio

LOGS = [f"{DATABASE}-wal", *REDO_FILES]
NUMBERS = "SELECT number FROM numbers ORDER BY rowid"


@pytest.fixture
async def store(tmp_path, monkeypatch):
    """A store that forms groups, with a table of numbers."""
    monkeypatch.setattr(database, "_BUSY_TRANSACTIONS", 0)
    monkeypatch.setattr(database, "_ROOMY_BYTES", 0)
    with Store.open(tmp_path / "live") as opened:
        opened.database.script("CREATE TABLE numbers (number, padding)")
        await opened.database.tidy()
        yield opened


def add(store, number, size_bytes=100):
    store.database.insert("numbers", number=number, padding=bytes(size_bytes))


def committed(root):
    with closing(sqlite3.connect(root / DATABASE)) as connection:
        return [number for (number,) in connection.execute(NUMBERS)]


def files_of(store, names=(DATABASE, *LOGS)):
    """Another process reads them, since closing a file would drop the locks that SQLite holds on it."""
    return {name: subprocess.check_output(["cat", store.root / name]) for name in names}


def numbers_in(files, folder, server=True):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with Store.open(folder, server=server, flush=False) as reopened:
        return reopened.database.column(NUMBERS)


@contextmanager
def full_disk():
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("seed", range(3))
async def test_a_kill_keeps_every_transaction_and_a_power_cut_every_flushed_one(store, tmp_path, monkeypatch, seed):
    """In the simulated power cut, each log is as at its last flush, as it is now, or torn between the two."""
    dice, expected, durable = random.Random(seed), [], 0
    on_disk, names = files_of(store), {(store.root / name).stat().st_ino: name for name in LOGS}

    def flush(descriptor):
        if name := names.get(os.fstat(descriptor).st_ino):
            on_disk.update(files_of(store, [name]))

    monkeypatch.setattr(os, "fsync", flush)
    unflushed_groups = ["small", "flush", *["tidy", "small"] * 4]  # none of them may overwrite the first
    kinds = ["small"] * 4 + ["large", "refused", "full", "tidy", "tidy", "flush", "flush"]
    for number, action in enumerate(unflushed_groups + dice.choices(kinds, k=30)):
        if action in ("small", "large"):
            add(store, number, dice.randrange(6000) if action == "small" else 300_000)
            expected.append(number)
        elif action == "refused":
            with suppress(UserError), store.database.transaction():
                add(store, number)
                raise UserError("refused")
        elif action == "full":
            with full_disk():
                with pytest.raises(ServerError):
                    add(store, number)
                await store.database.tidy()
                assert store.database.column(NUMBERS) == expected
        elif action == "tidy":
            await store.database.tidy()
        else:
            await store.database.durable()
            durable = len(expected)

        assert store.database.column(NUMBERS) == expected
        now = files_of(store)
        assert numbers_in(now, tmp_path / "killed", server=number % 2) == expected
        cuts = {name: dice.choice([0, len(now[name]), dice.randint(0, len(now[name]))]) for name in now}
        torn = {name: now[name][:cut] + on_disk[name][cut:] for name, cut in cuts.items()}
        kept = numbers_in(torn, tmp_path / "cut")
        assert len(kept) >= durable and kept == expected[: len(kept)]


async def test_a_backup_and_a_guest_see_the_open_group(store, tmp_path):
    add(store, 1)
    assert store.database.freeing(lambda: store.database.column("DELETE FROM numbers RETURNING number")) == [1]
    add(store, 2)
    assert committed(store.root) == []
    main(["backup", str(tmp_path / "copy"), "--data-dir", str(store.root)])
    assert committed(tmp_path / "copy") == [2]

    def visit():
        with Store.open(store.root, server=False) as guest:
            seen.extend(guest.database.column(NUMBERS))
            add(guest, 3)

    seen, guest = [], threading.Thread(target=visit)
    guest.start()
    while guest.is_alive():
        await store.database.tidy()
        add(store, 0)
        await anyio.sleep(0.01)
    assert seen[0] == 2 and 3 in store.database.column(NUMBERS)


async def test_a_transaction_on_a_temporary_table_is_committed_at_once(store):
    with store.database.transaction():
        add(store, 1)
        store.database.write("INSERT INTO released VALUES ('a')")
    assert committed(store.root) == [1]


async def test_the_log_is_folded_only_in_a_thread_and_stays_short_under_steady_writes(store, monkeypatch):
    def checkpoint_among_writes(path, checkpoint=database._checkpoint):
        anyio.from_thread.run_sync(add, store, 0)
        checkpoint(path)

    monkeypatch.setattr(database, "_checkpoint", checkpoint_among_writes)
    size_bytes = (store.root / DATABASE).stat().st_size
    for _ in range(40):
        add(store, 1, 1 << 20)
    assert (store.root / DATABASE).stat().st_size == size_bytes
    for _ in range(2):
        await store.database.tidy()
    assert (store.root / DATABASE).stat().st_size > 40 << 20
    assert (store.root / LOGS[0]).stat().st_size <= 32 << 20
    assert committed(store.root) == [1] * 40 + [0]

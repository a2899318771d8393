"""Run by test_full_disk.py on a small file system of its own, which it fills to the last block before each step."""

import math
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from engine.records.errors import ServerError
from engine.records.requests import SaveCheckpoint
from engine.scheduling import housekeeping
from engine.store.reserve import RESERVE_BYTES, Reserve
from engine.store.sessions import STOPPED
from tests.scheduling.rig import Rig, batch


def fill_disk(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    assert shutil.disk_usage(disk).free == 0


def fill_log(rig):
    """SQLite's log may have room of its own, which other writes use up."""
    fill_disk(rig.root.parent)
    with pytest.raises(ServerError, match="disk is full"):
        for number in range(1_000_000):
            rig.store.database.write("UPDATE runtimes SET epoch = ?", number)


async def main(disk):
    async with Rig(disk / "data") as rig:
        run, stopped, hoarder, survivor = [await rig.new_run() for _ in range(4)]
        await rig.do(survivor, batch(survivor, 1))
        paths = [(await rig.do(run, SaveCheckpoint("weights", str(number)))).path for number in range(30)]
        rig.worker.slots[hoarder] = [0] * 2_500_000
        for _ in range(3):
            await rig.do(hoarder, batch(hoarder, 0, forward_only=True))
        await rig.store.database.tidy()
        assert Reserve(rig.root).size_bytes == RESERVE_BYTES

        for left in range(29, 1, -1):
            fill_log(rig)
            await rig.store.checkpoints.delete(rig.store.checkpoints.get(paths.pop()))
            assert len(list(rig.store.weights_dir.iterdir())) == left
        (disk / "filler").unlink()
        await rig.store.checkpoints.set_ttl(rig.store.checkpoints.get(paths.pop()), -1)
        fill_log(rig)
        rig.store.checkpoints.delete_expired()
        await rig.store.folders.collect()
        assert len(list(rig.store.weights_dir.iterdir())) == 1

        fill_log(rig)
        await rig.scheduler.stop_run(rig.store.runs.get(stopped), "stopped")
        assert rig.store.runs.get(stopped).closed

        fill_log(rig)
        await rig.scheduler.finish_session(rig.tenants.find(hoarder).client.session_id, STOPPED, "stopped")
        with anyio.fail_after(30):  # The results' room comes back a little at a time.
            while shutil.disk_usage(disk).free < 28_000_000 or Reserve(rig.root).size_bytes < RESERVE_BYTES:
                await rig.store.database.tidy()

    fill_disk(disk)  # also what the log held, which closing removed
    async with Rig(disk / "data") as restarted:
        fill_log(restarted)
        await restarted.store.checkpoints.delete(restarted.store.checkpoints.get(paths.pop()))
        assert not list(restarted.store.weights_dir.iterdir())
        (disk / "filler").unlink()
        restarted.numbers = rig.numbers
        assert await restarted.history(survivor) == [1]


if __name__ == "__main__":
    # `main` does the chores itself. A round in the background lends the reserve to a vacuum for a moment, and a filler
    # that is written just then keeps that room for good, so the sums above would no longer hold.
    housekeeping.ROUND_S = math.inf
    anyio.run(main, Path(sys.argv[1]))

import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from engine.records.errors import StartupError, WorkerLostError
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.records.wire import Inspect
from engine.runtime.processes import child
from tests.runtime.rig import (
    family,
    listening_beyond_loopback,
    living,
    never_asked,
    placement_for,
    started,
    workers_among,
)
from tests.server import wait_until
from tests.tiny import save_tiny_model
from tests.worker.harness import train

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

HUGE = 12_000  # tokens


def workers():
    """This process's own workers, without those of the servers that other tests share."""
    return workers_among(psutil.Process().children())


async def test_a_model_that_cannot_load_gives_the_workers_reason_and_leaves_nothing(tiny_model, tmp_path):
    async with placement_for(tiny_model, tmp_path, memory_fraction=1e-9) as placement:
        with pytest.raises(StartupError, match="is too large"):
            await placement.start(0, never_asked)
    assert not workers() and not os.listdir(tmp_path / "scratch")


async def test_a_start_that_hangs_fails_and_leaves_nothing(tiny_model, tmp_path):
    async def freeze():
        (worker,) = await anyio.to_thread.run_sync(wait_until, workers)
        worker.suspend()

    async with placement_for(tiny_model, tmp_path, worker_timeout=1) as placement, anyio.create_task_group() as tasks:
        tasks.start_soon(freeze)
        with pytest.raises(StartupError, match=r"worker 0 made no progress for 1 s while starting \(--worker-timeout"):
            await placement.start(0, never_asked)
    assert not workers()


async def test_a_collective_that_hangs_is_a_loss_but_a_long_start_and_a_huge_sequence_are_not(tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=HUGE)
    settings = {"tensor_parallel_size": 2, "worker_timeout": 1}
    async with placement_for(model, tmp_path, **settings) as placement, started(placement) as runtime:
        (trainer,), (_, follower) = await runtime.start_trainer(), runtime.worker_pids
        await trainer.send(Attach("a", AdapterSpec(1, 0))).result()
        await trainer.send(train("a", [HUGE])).result()

        os.kill(follower, signal.SIGSTOP)
        with pytest.raises(WorkerLostError, match="no progress"):
            await trainer.send(train("a", [8])).result()
        assert "worker 0, worker 1 made no progress for 1 s" in await runtime.replica_lost(0)
    assert not workers()


@pytest.mark.parametrize("ending", ["cancelled", "killed"])
async def test_a_start_that_is_cut_short_leaves_nothing(tiny_model, tmp_path, ending):
    async def start(placement):
        with pytest.raises(StartupError, match=r"worker \d .* signal 9 .* while starting"):
            await placement.start(0, never_asked)

    async with placement_for(tiny_model, tmp_path, trainer_replicas=2) as placement, anyio.create_task_group() as tasks:
        tasks.start_soon(start, placement)
        await anyio.to_thread.run_sync(wait_until, lambda: len(workers()) == 2)
        tasks.cancel_scope.cancel() if ending == "cancelled" else workers()[1].kill()
    assert not workers() and not os.listdir(tmp_path / "scratch")


async def test_the_loss_of_any_rank_fails_the_calls_and_release_kills_one_that_hangs(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(child, "STOP_DEADLINE_S", 1)
    async with placement_for(tiny_model, tmp_path, tensor_parallel_size=2) as placement, started(placement) as runtime:
        leader, follower = pids = runtime.worker_pids
        processes = family(*pids)
        assert not listening_beyond_loopback(processes)
        assert os.getsid(0) not in map(os.getsid, pids), "a terminal's Ctrl-C would reach them"

        os.kill(leader, signal.SIGSTOP)
        pending = runtime.sampler.send(Inspect())
        os.kill(follower, signal.SIGKILL)
        assert f"worker 1 (pid {follower}) was ended by signal 9" in await runtime.replica_lost(0)
        with pytest.raises(WorkerLostError, match="worker 1"):
            await pending.result()
        await runtime.release()
        assert runtime.worker_pids == ()
    wait_until(lambda: not living(processes))


def test_a_local_server_imports_neither_ray_nor_torch():
    code = "import sys, engine.runtime.factory; sys.exit('ray' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

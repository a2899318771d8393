"""Joining a real Ray cluster. Its head has no CPUs, so workers run on the nodes that the tests add."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil
import pytest

from engine.records.errors import StartupError
from engine.runtime.cluster.ray.connection import QUIET_RAY
from tests.runtime.replicas.script import play, replicas
from tests.runtime.rig import family, living, never_asked, placement_for, workers_under
from tests.runtime.scripts import Learner
from tests.server import Server, is_running, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[4]


class Cluster:
    def __init__(self, folder):
        self.folder, self.address = folder, None

    @contextmanager
    def node(self, cpus, gpus=0, cwd=ROOT):
        command = [sys.executable, "-m", "tests.runtime.cluster.ray.node", str(cpus), str(gpus), self.folder]
        absent_gpus = ",".join(str(100 + index) for index in range(gpus))  # Ray counts these, and CUDA finds none
        with subprocess.Popen(
            [*command, self.address] if self.address else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": absent_gpus},
            start_new_session=True,
        ) as process:
            try:
                self.address = process.stdout.readline().strip()
                assert self.address
                yield process
            finally:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name, value in (QUIET_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex()}).items():
            patch.setenv(name, value)
        import ray

        cluster = Cluster(folder)
        cluster.ray = ray
        with cluster.node(cpus=0):
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
            ray.shutdown()


@pytest.fixture(scope="class")
def node(cluster):
    with cluster.node(cpus=2, gpus=2) as process:
        yield process
    wait_until(lambda: "CPU" not in cluster.ray.cluster_resources())


def live_groups(cluster):
    groups = cluster.ray.util.placement_group_table()
    return {name: group for name, group in groups.items() if group["state"] != "REMOVED"}


def assert_nothing_is_reserved(cluster):
    wait_until(lambda: not live_groups(cluster))
    wait_until(lambda: cluster.ray.available_resources().get("CPU") == cluster.ray.cluster_resources()["CPU"], 60)


def joined(cluster, model, folder, **settings):
    return placement_for(model, folder, placement="ray", ray_address=cluster.address, **settings)


def serving(cluster, model, folder, *flags):
    return Server(folder, model, "--device", "cpu", "--placement", "ray", "--ray-address", cluster.address, *flags)


@pytest.mark.anyio
@pytest.mark.usefixtures("node")
class TestReservations:
    async def test_a_group_that_cannot_fit_says_what_was_asked_and_what_there_is(self, cluster, tiny_model, tmp_path):
        async with joined(cluster, tiny_model, tmp_path, device="auto", trainer_replicas=3, ray_timeout=1) as placement:
            with pytest.raises(StartupError, match=r"3 x \(1 CPU and 1 GPU on one node\).* has 2 CPU .* and 2 GPU"):
                await placement.start(0, never_asked)
        assert_nothing_is_reserved(cluster)

    async def test_a_failed_start_gives_the_workers_reason_and_frees_the_group(self, cluster, tiny_model, tmp_path):
        async with joined(cluster, tiny_model, tmp_path, memory_fraction=1e-9) as placement:
            with pytest.raises(StartupError, match="is too large"):
                await placement.start(0, never_asked)
        assert_nothing_is_reserved(cluster)

    @pytest.mark.parametrize("moment", ["at once", "once the workers run"])
    async def test_a_cancelled_start_frees_the_group(self, cluster, node, tiny_model, tmp_path, moment):
        groups_before = len(cluster.ray.util.placement_group_table())
        async with joined(cluster, tiny_model, tmp_path) as placement, anyio.create_task_group() as tasks:
            tasks.start_soon(placement.start, 0, never_asked)
            if moment == "at once":
                await anyio.lowlevel.checkpoint()
            else:
                await anyio.to_thread.run_sync(wait_until, lambda: workers_under(node.pid))
            tasks.cancel_scope.cancel()
        assert len(cluster.ray.util.placement_group_table()) == groups_before + 1
        assert not workers_under(node.pid)
        assert_nothing_is_reserved(cluster)

    async def test_groups_that_are_released_while_ray_places_them_keep_nothing(self, cluster):
        from engine.runtime.cluster.ray.group import RayGroup

        for _ in range(300):
            await RayGroup({"CPU": 0.001}, 2).release()
        assert_nothing_is_reserved(cluster)

    @pytest.mark.parametrize(("sampler_gpus", "expected"), [("shared", 1), ("separate", 2)])
    async def test_one_group_holds_trainer_and_sampler(self, cluster, tiny_model, tmp_path, sampler_gpus, expected):
        """Only the reservation is looked at, so the start is cut short before any vLLM is needed."""
        settings = {"device": "cuda", "sampler": "vllm", "vllm_executable": "true", "sampler_gpus": sampler_gpus}
        async with joined(cluster, tiny_model, tmp_path, **settings) as placement, anyio.create_task_group() as tasks:
            tasks.start_soon(placement.start, 0, never_asked)
            (group,) = (await anyio.to_thread.run_sync(wait_until, lambda: live_groups(cluster))).values()
            tasks.cancel_scope.cancel()
        assert list(group["bundles"].values()) == [{"CPU": 1, "GPU": 1}] * expected
        assert_nothing_is_reserved(cluster)

    async def test_auto_asks_for_a_gpu_that_only_the_autoscaler_has(self, cluster, tiny_model, tmp_path, monkeypatch):
        state = cluster.ray._private.state.state
        assert state.get_max_resources_from_cluster_config() is None
        monkeypatch.setattr(cluster.ray, "cluster_resources", lambda: {"CPU": 2})
        monkeypatch.setattr(state, "get_max_resources_from_cluster_config", lambda: {"CPU": 64, "GPU": 8})
        async with joined(cluster, tiny_model, tmp_path, device="auto") as placement:
            assert placement.cluster._bundle_resources() == {"CPU": 1, "GPU": 1}

    @pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
    async def test_a_node_without_the_data_folder_is_named_at_start_up(
        self, cluster, tiny_model, tmp_path, monkeypatch
    ):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(StartupError, match=r"the Ray node .* does not see .* put --data-dir on a disk that every"):
            async with joined(cluster, tiny_model, Path("/proc/self/cwd")):  # another folder for each process
                pass


@pytest.mark.anyio
async def test_a_program_that_is_connected_to_ray_gets_no_private_one(cluster, tiny_model, tmp_path):
    with pytest.raises(StartupError, match="already connected"):
        async with placement_for(tiny_model, tmp_path, placement="ray"):
            pass


def test_a_run_carries_on_through_every_loss_and_a_killed_server_frees_its_group(cluster, tiny_model, tmp_path):
    from ray.util.placement_group import PlacementGroup

    def remove_the_group(runtime):
        group = cluster.ray.PlacementGroupID.from_hex(runtime["placement_group"])
        cluster.ray.util.remove_placement_group(PlacementGroup(group))

    def kill_the_actor(runtime):
        psutil.Process(runtime["worker_pids"][0]).parent().kill()

    def take_the_node_away(_):
        home = next(node for node in nodes if workers_under(node.pid))
        for process in living(family(home.pid)):
            process.kill()

    def kill_the_server(_):
        server.kill()
        assert_nothing_is_reserved(cluster)
        server.start()

    with (
        cluster.node(cpus=1) as first,
        cluster.node(cpus=1) as second,
        serving(cluster, tiny_model, tmp_path) as server,
    ):
        nodes = [first, second]
        with server.client() as service:
            learner = Learner(service, server.model)
            faults = [remove_the_group, kill_the_actor, take_the_node_away, kill_the_server]
            for fault in faults:
                learner.step()
                runtime = server.runtime()
                assert list(live_groups(cluster)) == [runtime["placement_group"]]
                fault(runtime)
                wait_until(lambda pid=runtime["worker_pids"][0]: not is_running(pid))
            learner.step()

            twin = Learner(service, server.model)
            for _ in range(len(faults) + 1):
                twin.step()
            assert learner.losses == pytest.approx(twin.losses, rel=1e-5)
            assert learner.greedy() == twin.greedy()
        server.stop()
        assert server.process.returncode == 0
        assert_nothing_is_reserved(cluster)


def test_a_replica_whose_node_is_lost_stops_nobody_and_returns_on_a_new_node(cluster, server, tiny_model, tmp_path):
    def take_a_node_away():
        assert len(workers_under(first.pid)) == len(workers_under(second.pid)) == 1
        for process in living(family(first.pid)):
            process.kill()

    with (
        cluster.node(cpus=1) as first,
        cluster.node(cpus=1) as second,
        serving(cluster, tiny_model, tmp_path, "--trainer-replicas", 2) as two,
    ):
        group = two.prewarm()["placement_group"]
        play(two, [take_a_node_away, None]).assert_equals(play(server, [None, None]), exact=False)
        assert sorted(each["phase"] == "up" for each in replicas(two)) == [False, True]
        with cluster.node(cpus=1) as third:
            wait_until(lambda: all(each["phase"] == "up" for each in replicas(two)))
            assert workers_under(third.pid)
            assert list(live_groups(cluster)) == [group] == [two.runtime()["placement_group"]]
            two.stop()

"""Many tenants and many lives, on one server with eight slots."""

import os

import numpy as np
import psutil
import pytest

from engine.store import Store
from tests.scheduling.clients import adam, answer, create, data, logprobs, same, train
from tests.server import Server

pytestmark = pytest.mark.slow

CYCLES = int(os.environ.get("TEST_CYCLES", "200"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    # The host cache holds about a tenth of the thousand, so most of them go on to the disk.
    flags = ["--max-resident-adapters", 8, "--host-cache-gb", 0.005]
    with Server(tmp_path_factory.mktemp("eight-slots"), tiny_model, *flags) as server:
        yield server


def test_memory_files_and_the_data_folder_level_off(server, tiny_model):
    def cycle(seed):
        with server.client() as service:
            trainer = create(service, tiny_model, rank=32)
            train(trainer, seed % 2)
            return answer(trainer.save_weights_and_get_sampling_client().result())

    def footprint():
        server.wait_for(state="WARM_IDLE")
        processes = [psutil.Process(pid) for pid in (server.process.pid, *server.descendants())]
        # The database's logs are reused, so its size is that of its pages, wherever they lie.
        files = [path for path in server.data_dir.rglob("*") if path.is_file() and not path.match("warmloop.*")]
        with Store.open(server.data_dir, server=False) as store:
            database_bytes = store.database.value("PRAGMA page_count") * store.database.value("PRAGMA page_size")
        return np.array(
            [
                sum(process.memory_info().rss for process in processes),
                sum(len(process.open_files()) for process in processes),
                sum(path.stat().st_size for path in files) + database_bytes,
            ]
        )

    first = [cycle(0), cycle(1)]
    footprints = []
    for _ in range(4):
        for seed in range(CYCLES // 4):
            same(cycle(seed), first[seed % 2])
        footprints.append(footprint())
    print("memory, open files and data folder by quarter:", *footprints)
    memory_bytes, open_files, disk_bytes = footprints[3] - footprints[1]
    # Allocators wander by a few MB. A leak of one 300 kB adapter a cycle would be 30 MB in even the shortest run.
    assert memory_bytes < 12e6 and open_files <= 0
    # What stays on disk is the listing of each session and run, with the run's history.
    assert disk_bytes / (CYCLES / 2) < 3000


def test_a_thousand_tenants_share_eight_slots(server, service, tiny_model):
    def start(count):
        futures = [service.create_lora_training_client(str(tiny_model), rank=2, seed=0) for _ in range(count)]
        return [future.result() for future in futures]

    def play(trainers):
        """Between its gradients and its step, each is pushed out by all the others."""
        for future in [one.forward_backward(data(seed % 7, 1), "cross_entropy") for seed, one in enumerate(trainers)]:
            future.result()
        for trainer in trainers:
            trainer.optim_step(adam())
        return list(map(logprobs, [trainer.forward(data(0, 1), "cross_entropy") for trainer in trainers]))

    never_paged = play(start(7))
    assert not np.allclose(never_paged[0], never_paged[1], atol=1e-2)
    for seed, found in enumerate(play(start(1000))):
        same(found, never_paged[seed % 7])
    assert len(server.status()["usage"]["resident"]) <= 8

"""Checkpoints through the SDK, on a server that has one slot and parks silent clients quickly."""

import resource
import sys

import httpx
import numpy as np
import psutil
import pytest
from safetensors.numpy import load

from tests.scheduling.clients import adam, answer, create, data, folder_of, probe, rest, same, train
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    flags = ["--max-resident-adapters", 1, "--host-cache-gb", 0, "--session-timeout", 1]
    with Server(tmp_path_factory.mktemp("one-slot"), tiny_model, *flags) as server:
        yield server


@pytest.fixture
def trainer(service, tiny_model):
    trainer = create(service, tiny_model)
    for seed in (1, 2):
        train(trainer, seed)
    return trainer


def test_a_new_client_with_the_optimizer_goes_on_as_the_old_one_does(service, trainer):
    resumed = service.create_training_client_from_state_with_optimizer(trainer.save_state("a").result().path).result()
    for seed in (3, 4):
        train(trainer, seed), train(resumed, seed)
        same(probe(resumed), probe(trainer))


def test_a_new_client_without_it_has_the_weights_and_a_fresh_optimizer(server, service, trainer):
    resumed = service.create_training_client_from_state(trainer.save_state("a").result().path).result()
    same(probe(resumed), probe(trainer))
    resumed.optim_step(adam())  # with no gradient, only old moments could move it
    same(probe(resumed), probe(trainer))
    assert (
        load((folder_of(server, resumed.save_state("b").result().path) / "optimizer.safetensors").read_bytes())["step"]
        == 1
    )
    trainer.optim_step(adam())
    assert not np.allclose(probe(resumed), probe(trainer), atol=1e-2)


def test_a_download_holds_the_saved_adapter(server, service, trainer):
    saved = folder_of(server, trainer.save_state("a").result().path) / "adapter_model.safetensors"
    path = trainer.save_weights_external("a").result().path
    train(trainer, 3).result()
    urls = rest(server).get_external_weights_urls(path).result().urls
    assert httpx.get(urls["adapter_config.json"], trust_env=False).json()["r"] == 4
    np.testing.assert_equal(load(httpx.get(urls[saved.name], trust_env=False).content), load(saved.read_bytes()))


def test_a_damaged_checkpoint_fails_its_own_requests_by_name(server, service, trainer):
    whole, damaged = (trainer.save_state(name).result().path for name in ("whole", "damaged"))
    sampled = trainer.save_weights_for_sampler("damaged").result().path
    for path in (damaged, sampled):
        with (folder_of(server, path) / "adapter_model.safetensors").open("r+b") as file:
            file.seek(-4, 2)
            file.write(b"\1\2\3\4")
    with pytest.raises(Exception, match=f"{damaged}.* is damaged"):
        service.create_training_client_from_state(damaged).result()
    with pytest.raises(Exception, match=f"{sampled}.* is damaged"):
        answer(service.create_sampling_client(model_path=sampled).result())
    same(probe(service.create_training_client_from_state(whole).result()), probe(trainer))


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
def test_a_write_that_runs_out_of_room_fails_alone_and_leaves_nothing(server, service, trainer):
    earlier, before = trainer.save_state("earlier").result().path, probe(trainer)
    worker = psutil.Process(server.runtime()["worker_pids"][0])
    limits = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(Exception, match=r"weights/later: .*could not be written.*too large"):
            trainer.save_state("later").result()
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(server.data_dir.rglob("*.partial"))
    listed = rest(server).list_checkpoints(trainer.model_id).result().checkpoints
    assert [checkpoint.tinker_path for checkpoint in listed] == [earlier]
    same(probe(service.create_training_client_from_state(trainer.save_state("later").result().path).result()), before)


def test_a_silent_client_loses_its_slot_and_comes_back_unchanged(server, service, tiny_model):
    def play(pause):
        trainer = create(service, tiny_model)
        train(trainer, 1)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        trainer.forward_backward(data(2), "cross_entropy").result()
        pause()
        train(trainer, 3)
        return np.concatenate([answer(sampler), probe(trainer)])

    # The SDK's heartbeats are ten seconds apart, so to this server it falls silent between them.
    same(play(lambda: wait_until(lambda: server.runtime()["state"] == "WARM_IDLE")), play(lambda: None))

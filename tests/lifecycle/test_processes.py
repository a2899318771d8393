"""The lifecycle with real servers, workers and SDK clients."""

import shutil

import pytest

from engine.store import Store
from tests.server import Server, is_running, wait_until

pytestmark = pytest.mark.slow

PREWARM = "--prewarm-inference"
NO_KEEP_WARM = "--no-keep-runtime-warm-on-last-unload"
IDENTITY = ("epoch", "placement_group", "proxy_url", "worker_pids")


@pytest.fixture(scope="module")
def tinker():
    import tinker

    return tinker


@pytest.fixture(scope="module")
def learn(tinker):
    """Returns the losses of a few steps, and leaves a gradient behind that is never stepped."""
    inputs = {"target_tokens": [2, 3, 4], "weights": [1.0] * 3}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints([1, 2, 3]), loss_fn_inputs=inputs)]

    def learn(trainer):
        losses = []
        for _ in range(3):
            losses.append(trainer.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
        trainer.forward_backward(data, "cross_entropy").result()
        assert losses[-1] < losses[0]
        return losses

    return learn


@pytest.fixture(scope="module")
def speak(tinker):
    def speak(sampler):
        greedy = tinker.SamplingParams(max_tokens=3, temperature=0, stop=[])
        return list(sampler.sample(tinker.ModelInput.from_ints([1]), 1, greedy).result().sequences[0].logprobs)

    return speak


def create(server, client, rank=4):
    return client.create_lora_training_client(base_model=server.model, rank=rank, seed=0).result()


def identity(runtime):
    return {key: runtime[key] for key in IDENTITY}


def stored_url(server):
    with Store.open(server.data_dir, server=False) as store:
        return store.proxy.url


def rows_fired(server):
    return [record["row"] for record in server.log_records() if "row" in record]


def test_with_neither_flag_the_last_unload_frees_everything(start_server, learn):
    server = start_server(NO_KEEP_WARM)
    assert (server.runtime()["state"], server.descendants()) == ("COLD", [])
    with server.client() as client:
        learn(create(server, client))
        serving = server.wait_for(state="SERVING_N_TENANTS", tenants=1)
        assert stored_url(server) == serving["proxy_url"]
    server.wait_for(state="COLD", tenants=0, placement_group=None, proxy_url=None, worker_pids=[])
    assert not any(map(is_running, serving["worker_pids"]))
    assert (server.descendants(), stored_url(server)) == ([], None)


def test_keep_warm_lasts_until_the_idle_timeout(start_server, speak):
    server = start_server("--idle-timeout", 0.5)
    with server.client() as client:
        speak(client.create_sampling_client(base_model=server.model).result())  # a sampler wakes a cold runtime too
        assert server.runtime()["trainer"] == "off"
    server.wait_for(state="COLD")
    assert rows_fired(server)[-4:] == ["S17", "C7", "S10", "C2"]
    assert server.descendants() == []


class TestPrewarmedWithoutKeepWarm:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, tiny_model):
        with Server(tmp_path_factory.mktemp("server"), tiny_model, PREWARM, NO_KEEP_WARM) as server:
            yield server

    def test_an_unload_stops_training_only(self, server, learn):
        warm = identity(server.wait_for(state="WARM_IDLE", trainer="off"))
        for _ in range(2):
            with server.client() as client:
                learn(create(server, client))
                assert identity(server.wait_for(trainer="up")) == warm
            assert identity(server.wait_for(state="WARM_IDLE", trainer="off")) == warm
        assert stored_url(server) == warm["proxy_url"]

    def test_full_fine_tuning_is_alone_and_takes_its_runtime_with_it(self, server, tinker, learn, speak):
        conflict = pytest.raises(tinker.RequestFailedError, match="full fine-tuning needs the model to itself")
        with server.client() as lora_client, server.client() as full_client:
            original = learn(create(server, lora_client))
            with conflict:
                create(server, full_client, rank=0)
        before = server.wait_for(state="WARM_IDLE")

        with server.client() as lora_client, server.client() as full_client:
            whole = create(server, full_client, rank=0)
            assert learn(whole)[0] == pytest.approx(original[0])
            speak(whole.save_weights_and_get_sampling_client().result())
            for rank in (4, 0):
                with conflict:
                    create(server, lora_client, rank)
            with conflict:
                speak(lora_client.create_sampling_client(base_model=server.model).result())

        after = server.wait_for(state="WARM_IDLE", epoch=before["epoch"] + 1)
        assert not any(map(is_running, before["worker_pids"]))
        assert stored_url(server) == after["proxy_url"]
        with server.client() as client:
            assert learn(create(server, client)) == pytest.approx(original)


class TestPrewarmedWithKeepWarm:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, tiny_model):
        with Server(tmp_path_factory.mktemp("server"), tiny_model, PREWARM, "--max-resident-adapters", 1) as server:
            yield server

    def test_each_tenant_of_one_warm_slot_learns_as_the_first_did(self, server, learn, speak):
        warm = identity(server.wait_for(state="WARM_IDLE"))
        lives = []
        for _ in range(8):
            with server.client() as client:
                trainer = create(server, client)
                lives.append([*learn(trainer), *speak(trainer.save_weights_and_get_sampling_client().result())])
            assert identity(server.wait_for(state="WARM_IDLE", trainer="up")) == warm
        assert lives[1:] == [pytest.approx(lives[0])] * 7

    def test_an_adapter_that_was_paged_out_comes_back_as_it_was(self, server, learn, speak):
        with server.client() as client:
            alone = create(server, client)
            expected = [learn(alone), learn(alone), speak(alone.save_weights_and_get_sampling_client().result())]
            first, second = create(server, client), create(server, client)
            seen = [learn(first)]
            learn(second)
            assert server.status()["usage"]["resident"] == [second.model_id]
            seen += [learn(first), speak(first.save_weights_and_get_sampling_client().result())]
        assert seen == [pytest.approx(values) for values in expected]

    def test_a_deleted_tenants_adapters_leave_the_sampler_while_others_stay(self, server, speak):
        with server.client() as staying:
            sampler = create(server, staying).save_weights_and_get_sampling_client().result()
            said, kept = speak(sampler), server.status()["usage"]["versions"]
            with server.client() as leaving:
                speak(create(server, leaving).save_weights_and_get_sampling_client().result())
                assert len(server.status()["usage"]["versions"]) == len(kept) + 1 == 2
            assert server.status()["usage"]["versions"] == kept
            assert speak(sampler) == pytest.approx(said)

    def test_a_tenant_is_deleted_safely_when_no_sampler_is_up(self, server, speak):
        with server.client() as client:
            speak(create(server, client).save_weights_and_get_sampling_client().result())
            cold = server.unload()
            assert (cold["state"], cold["pinned"], server.descendants()) == ("COLD", False, [])
            assert any((server.data_dir / "versions").iterdir())
        assert (server.status()["tenant_list"], server.runtime()["epoch"]) == ([], cold["epoch"])
        wait_until(lambda: not any((server.data_dir / "versions").iterdir()))


def test_a_silent_client_gives_up_its_slot_and_blocks_nobody_even_after_a_restart(start_server, tinker, learn):
    # The SDK's heartbeats are 10 s apart, so an idle client is silent here.
    server = start_server("--session-timeout", 1.5, "--max-resident-adapters", 1)
    with server.client() as sleeper, server.client() as other:
        trainer = create(server, sleeper)
        losses = learn(trainer)
        server.wait_for(state="WARM_IDLE", tenants=0)
        assert server.status()["usage"]["resident"] == []
        assert learn(trainer)[0] < losses[-1]

        server.wait_for(state="WARM_IDLE", tenants=0)
        whole = create(server, other, rank=0)
        losses = learn(whole)
        server.restart()
        assert server.runtime()["state"] == "COLD"
        assert learn(whole)[0] < losses[0]


def test_a_tenant_is_deleted_once_it_has_been_parked_for_the_retention(start_server):
    server = start_server("--session-timeout", 0.2, "--run-retention", 0.2)
    session = server.http.post("/api/v1/create_session", json={"tags": [], "sdk_version": "0.43"}).json()["session_id"]
    sampler = {"session_id": session, "sampling_session_seq_id": 0, "base_model": server.model}
    server.http.post("/api/v1/create_sampling_session", json=sampler).raise_for_status()
    wait_until(lambda: "S3" in rows_fired(server))
    assert "it has been parked for --run-retention" in [record.get("cause") for record in server.log_records()]
    assert server.status()["tenant_list"] == []

    # That start is still under way, or only just over: stopping now must leave no worker either.
    workers = wait_until(server.descendants)
    server.stop()
    assert server.process.returncode == 0
    assert not any(map(is_running, workers))


def test_a_model_that_cannot_load_fails_the_request_and_the_next_attempt_works(
    start_server, tiny_model, tmp_path, tinker, learn
):
    model = shutil.copytree(tiny_model, tmp_path / "tiny")
    (model / "model.safetensors").write_bytes(b"cut short")
    server = start_server("--start-attempts", 1, model=model)
    with server.client() as client:
        with pytest.raises(tinker.RequestFailedError, match=r"model\.safetensors is missing or damaged \(.*header"):
            create(server, client)
        server.wait_for(state="COLD", starting=False, tenants=0)
        assert (server.descendants(), server.status()["tenant_list"]) == ([], [])
        shutil.copy(tiny_model / "model.safetensors", model)
        learn(create(server, client))

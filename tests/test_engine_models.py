"""`Engine`, and what sessions and quotas share, with several models over scripted workers."""

import shutil
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from engine import Config, Engine
from engine.records.errors import ConflictError, OverloadedError, UserError
from engine.service import open_service
from statemachine import Create, Delete, Kind, Prewarm, Shutdown, State, Unload
from tests.lifecycle.test_devices import HALF, Placement, run, world
from tests.tiny import save_tiny_model

COLD, IDLE, SERVING = State.COLD, State.WARM_IDLE, State.SERVING_N_TENANTS


@pytest.fixture
def config_for(monkeypatch, tiny_model):
    @asynccontextmanager
    async def scripted(models, **_):
        yield [Placement({f"GPU {index}": 10}, Counter()) for index in range(len(models))]

    monkeypatch.setattr("engine.service.open_placements", scripted)
    return lambda folder, **settings: Config(
        **{"base_model": str(tiny_model), "served_model_name": "a", "data_dir": folder, "fsync": False} | settings
    )


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return {
        "base_model": str(save_tiny_model(tmp_path_factory.mktemp("other"), hidden_size=32)),
        "served_model_name": "b",
    }


def datum(token):
    return [{"tokens": [token], "target_tokens": [1], "logprobs": [0.0], "advantages": [1.0]}]


def test_a_tenant_stays_with_its_model_even_when_the_models_change_places(config_for, other, tiny_model):
    async def scenario(folder):
        async with Engine(config_for(folder, extra_model=[other])) as engine:
            assert engine.models == ("a", "b")
            await engine.create("mine", rank=2, model="b")
            assert (engine.state, engine.state_of("b"), engine.epoch, engine.epoch_of("b")) == (COLD, SERVING, 0, 1)
            await engine.forward_backward("mine", datum(2), "importance_sampling")
            with pytest.raises(ConflictError, match="exists on 'b'"):
                await engine.create("mine", rank=2, model="a")
            with pytest.raises(UserError, match="'c' is not served"):
                await engine.submit(Prewarm(), model="c")
            await engine.submit(Create("full", Kind.FULL))  # it keeps out only its own model's tenants
            await engine.submit(Unload(), model="b")
            assert (engine.state, engine.state_of("b")) == (SERVING, COLD)

        first = {"base_model": str(tiny_model), "served_model_name": "a"}
        async with Engine(config_for(folder, **other, extra_model=[first])) as engine:
            samples = await engine.sample(await engine.publish("mine"), [0], max_tokens=1)
            assert samples.completions[0].tokens.tolist() == [2]
            assert (engine.state_of("a"), engine.state_of("b")) == (COLD, SERVING)
            await engine.submit(Prewarm(), model="a")
            await engine.submit(Delete("full"))
            await engine.submit(Create("lora", Kind.LORA), model="a")
            await engine.submit(Shutdown())
            assert (engine.state_of("a"), engine.state_of("b")) == (COLD, COLD)

    run(scenario)


def test_a_name_never_leads_to_weights_that_it_has_stopped_standing_for(config_for, other, tiny_model, tmp_path):
    async def aliases(folder, extra):
        async with open_service(config_for(folder, extra_model=[extra])) as service:
            assert service.models.of("b").info.name == service.models.named("b").info.name == "b"
            return [model.info.aliases for model in service.models]

    async def scenario(folder):
        twin = other | {"base_model": str(shutil.copytree(tiny_model, tmp_path / "twin"))}
        assert await aliases(folder, twin) == [{"b"}, {"a"}]
        assert await aliases(folder, other) == [set(), set()]

    run(scenario)


def test_a_users_quota_spans_the_models():
    async def scenario(folder):
        async with world(folder, {"a": HALF, "b": HALF}, max_queued_requests=2) as w:
            requests = [await w.send_sample(name, 5) for name in "ab"]
            with pytest.raises(OverloadedError, match="2 requests"):
                await w.send_sample("a")
            await w.outcome(requests[1])
            await w.sample("a")

    run(scenario)

"""`Engine`, with real workers and no HTTP."""

import asyncio
import json
import subprocess
import sys

import anyio
import numpy as np
import psutil
import pytest
from structlog.testing import capture_logs

from engine import Config, Engine
from engine.records.errors import ConflictError, NotFoundError, OverloadedError, StartupError, UserError
from engine.records.weights import AdapterSpec
from engine.store import Run, Store
from statemachine import Create, Delete, Expire, Kind, Prewarm, Resume, Shutdown, State

pytestmark = pytest.mark.anyio

DATA = [{"tokens": [1, 2, 3], "target_tokens": [2, 3, 4], "weights": [1.0, 1.0, 1.0]}]


@pytest.fixture
def config(tiny_model, tmp_path):
    return Config(base_model=str(tiny_model), data_dir=tmp_path)


async def teach(engine, tenant, answer):
    """Returns what the tenant then says."""
    await engine.create(tenant, rank=4, seed=answer)
    datum = {"tokens": np.array([1, 2]), "target_tokens": [2, answer], "weights": [0, 1]}
    for _ in range(10):
        await asyncio.gather(engine.forward_backward(tenant, [datum]), engine.optim_step(tenant, learning_rate=0.01))
    samples = await engine.sample(await engine.publish(tenant), [1, 2], max_tokens=1, temperature=0)
    return samples.completions[0].tokens.item()


@pytest.mark.slow
async def test_tasks_train_and_sample_at_once_and_the_next_engine_carries_on(config):
    others = set(psutil.Process().children(recursive=True))
    with anyio.CancelScope() as scope:
        async with Engine(config) as engine:
            answers = [10, 20, 30]
            assert await asyncio.gather(*(teach(engine, f"t{answer}", answer) for answer in answers)) == answers
            assert (engine.state, engine.epoch) == (State.SERVING_N_TENANTS, 1)
            before = await engine.forward_backward("t10", DATA)
            assert await engine.save_state("t20", "kept") == "tinker://t20/weights/kept"
            scope.cancel()
            await anyio.sleep_forever()
    assert engine.state is State.COLD
    assert set(psutil.Process().children(recursive=True)) <= others

    async with Engine(config) as engine:
        assert engine.state is State.COLD
        assert (await engine.forward_backward("t10", DATA)).loss == pytest.approx(before.loss)
        assert (await engine.optim_step("t10")).step == 11
        assert engine.epoch == 2

        with pytest.raises(ConflictError, match="full fine-tuning needs the model to itself"):
            await engine.submit(Create("whole", Kind.FULL))
        with pytest.raises(ConflictError, match="exists with another rank"):
            await engine.create("t10", rank=8)
        with pytest.raises(ConflictError, match="exists as a lora tenant"):
            await engine.submit(Create("t10", Kind.SAMPLER))
        with pytest.raises(UserError, match=r"data\[0\].model_input\[1\] is 999"):
            await engine.forward_backward("t10", [DATA[0] | {"tokens": [1, 999, 3]}])
        with pytest.raises(UserError, match="learnig_rate"):
            await engine.optim_step("t10", learnig_rate=0.1)

        await asyncio.gather(*(engine.submit(Delete(f"t{answer}")) for answer in answers))
        assert engine.state is State.WARM_IDLE
        with pytest.raises(ConflictError, match="checkpoints are still named after 't20'"):
            await engine.submit(Create("t20", Kind.LORA))

        # A name that comes back is a new tenant, and one event may be submitted many times.
        create = Create("t10", Kind.LORA)
        await asyncio.gather(engine.submit(create), engine.submit(create), engine.submit(Create("base", Kind.SAMPLER)))
        base = await engine.sample(await engine.publish("base"), [1, 2], max_tokens=4, temperature=0)
        fresh = await engine.sample(await engine.publish("t10"), [1, 2], max_tokens=4, temperature=0)
        np.testing.assert_allclose(fresh.completions[0].logprobs, base.completions[0].logprobs, atol=1e-5)

        await engine.submit(Expire("t10"))
        await engine.submit(Resume("t10"))
        await engine.submit(Shutdown())
        with pytest.raises(OverloadedError, match="shut down"):
            await engine.optim_step("t10")


async def test_requests_that_need_no_runtime_start_none(config):
    async with Engine(config) as engine:
        await engine.submit(Delete("nobody"))
        with pytest.raises(NotFoundError):
            await engine.submit(Resume("nobody"))
        with pytest.raises(NotFoundError):
            await engine.optim_step("nobody")
        with pytest.raises(UserError, match="cannot name a tenant"):
            await engine.submit(Create("a/b", Kind.LORA))
        with pytest.raises(UserError, match="at most 128"):
            await engine.create("wide", rank=129)
    assert engine.epoch == 0
    with pytest.raises(OverloadedError):
        await engine.submit(Prewarm())


def test_logs_follow_the_config_and_stay_off_standard_output(config):
    program = """
import asyncio, sys
from engine import Config, Engine

async def main():
    for level in "info", "warning":
        async with Engine(Config(base_model=sys.argv[1], data_dir=sys.argv[2], log_level=level, log_format="json")):
            print(level)

asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", program, config.base_model, config.data_dir], capture_output=True, text=True, check=True
    )
    assert done.stdout == "info\nwarning\n"
    assert [json.loads(line)["event"] for line in done.stderr.splitlines()].count("base model") == 1


async def test_a_programs_own_structlog_settings_get_the_logs(config):
    with capture_logs() as lines:
        async with Engine(config):
            pass
    assert "base model" in [line["event"] for line in lines]


async def test_errors_leave_the_block_as_themselves(config):
    with pytest.raises(StartupError, match="another server is using"):
        async with Engine(config), Engine(config):
            pass


@pytest.mark.parametrize("kind", [Kind.LORA, Kind.SAMPLER])
async def test_a_tenant_of_a_model_that_is_not_served_keeps_its_name_and_its_state(config, kind):
    with Store.open(config.data_dir) as store:
        session = store.sessions.add("local", [], None, None, None)
        run = Run(id="run", session_id=session.id, owner="local", base_model="other", spec=AdapterSpec(32, 0))
        store.runs.add(run)
    async with Engine(config) as engine:
        with pytest.raises(ConflictError, match="'run' exists on 'other', which is not served"):
            await engine.submit(Create("run", kind))
    with Store.open(config.data_dir) as store:
        assert store.runs.get("run") == run

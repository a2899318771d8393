"""Whole servers on a private Ray, through the SDK."""

import os
import signal

import pytest
import tinker

from tests.runtime.rig import (
    SMALL_VLLM,
    family,
    listening_beyond_loopback,
    living,
    needs_vllm,
    registered_adapters,
    vllm_servers,
)
from tests.runtime.scripts import PROMPT, Learner, greedy
from tests.server import wait_until
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.slow

ON_RAY = ["--placement", "ray", "--device", "cpu", "--prewarm-inference"]


def identity(runtime):
    return runtime["epoch"], runtime["placement_group"], runtime["proxy_url"]


def test_one_group_serves_tenant_after_tenant_and_all_of_ray_stops_with_the_server(start_server, server):
    on_ray = start_server(*ON_RAY, "--trainer-replicas", 2, "--no-keep-runtime-warm-on-last-unload")
    prewarmed, losses = on_ray.wait_for(state="WARM_IDLE"), []
    for each in (on_ray, on_ray, server):
        with each.client() as service:
            learner = Learner(service, each.model)
            learner.step()
            learner.step()
            losses.append(learner.losses)
        assert identity(on_ray.wait_for(state="WARM_IDLE")) == identity(prewarmed)
    assert losses[0] == losses[1] == pytest.approx(losses[2], rel=1e-5)

    processes = family(on_ray.process.pid)
    assert not listening_beyond_loopback(processes)
    group = os.getpgid(on_ray.process.pid)
    assert [each.pid for each in living(processes) if os.getpgid(each.pid) == group] == [on_ray.process.pid]
    on_ray.process.send_signal(signal.SIGINT)
    assert on_ray.process.wait(120) == 0
    wait_until(lambda: not living(processes))


@needs_vllm
def test_vllm_replicas_serve_the_sdk_behind_one_url_and_end_with_a_killed_server(start_server, tmp_path):
    """vLLM takes no `lm_head` adapter for Qwen2, so a worker samples those."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_VLLM.items()]
    model = save_tiny_model(tmp_path / "qwen2", "qwen2", num_attention_heads=2)  # vLLM ignores Qwen2's `head_dim`
    on_ray = start_server(*ON_RAY, *flags, "--sampler-replicas", 2, "--trainer-replicas", 2, model=model)
    prewarmed = wait_until(lambda: (runtime := on_ray.runtime())["proxy_url"] and runtime, timeout_s=500)
    replicas = vllm_servers(prewarmed["worker_pids"])
    assert len(replicas) == 2

    def registered():
        return [len(registered_adapters(replica)) for replica in replicas]

    with on_ray.client() as stays:
        with on_ray.client() as leaves:
            learners = [
                Learner(stays, on_ray.model, train_unembed=False),
                Learner(leaves, on_ray.model, train_unembed=False, seed=1),
                Learner(stays, on_ray.model),
            ]
            samplers = []
            for learner in learners:
                learner.step()
                samplers.append(learner.publish())
                sequence = greedy(samplers[-1])
                assert sequence.logprobs == pytest.approx(learner.logprobs(sequence.tokens), abs=2e-4)
            assert sum(registered()) == 2

            # vLLM and the other replica stay, while the lost one's runs are rebuilt.
            os.kill(on_ray.runtime()["replicas"][0]["worker_pids"][0], signal.SIGKILL)
            for learner, sampler in zip(learners, samplers, strict=True):
                sequence = greedy(sampler)
                assert sequence.logprobs == pytest.approx(learner.logprobs(sequence.tokens), abs=2e-4)
        wait_until(lambda: sum(registered()) == 1)

        params = tinker.SamplingParams(max_tokens=64, stop=[])
        for future in [samplers[0].sample(PROMPT, 16, params) for _ in range(4)]:
            assert len(future.result().sequences) == 16
        assert registered() == [1, 1]
    wait_until(lambda: registered() == [0, 0])
    assert identity(on_ray.runtime()) == identity(prewarmed)

    processes = family(on_ray.process.pid)
    on_ray.kill()
    wait_until(lambda: not living(processes))

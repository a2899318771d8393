"""A saved checkpoint trains and samples on a GPU, under Ray and with vLLM.

On a machine without a GPU, `make test-gpu` runs these on the CPU, so that their own faults can be found there.
"""

import os
import signal
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch

from tests.runtime.replicas.script import assert_both_compute_one_runs_batch, play, replicas, strike
from tests.runtime.rig import SMALL_VLLM, family, living, needs_vllm, registered_adapters, vllm_servers
from tests.runtime.scripts import Learner, greedy
from tests.server import wait_until
from tests.tiny import save_tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("TEST_GPU"), reason="needs `make test-gpu`"),
]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
# Other tests have the same GPU at the same time.
SMALL_SHARE = ["--memory-fraction", 0.1, "--vllm-memory-fraction", 0.1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", **SHAPE)


def start(start_server, model, *flags):
    return start_server("--device", DEVICE, *(SMALL_SHARE if DEVICE == "cuda" else []), *flags, model=model)


def trained(service, model, **options):
    learner = Learner(service, str(model), train_unembed=False, **options)
    for _ in range(4):
        learner.step()
    assert learner.losses[-1] < learner.losses[0] - 1
    return learner


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_a_run_on_ray_outlives_its_worker_and_samples_what_it_trains(start_server, model):
    server = start(start_server, model, "--placement", "ray")
    with server.client() as service:
        learner = trained(service, model)
        before = greedy(learner.publish())
        assert server.status()["usage"]["device"] == (torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu")
        (worker,) = map(psutil.Process, server.runtime()["worker_pids"])
        assert any(parent.name() == "raylet" for parent in worker.parents())

        server.kill_worker()
        # Only a GPU's kernels give the same bits in the sampler and the trainer.
        tolerance = 0 if DEVICE == "cuda" else 1e-4
        np.testing.assert_allclose(learner.logprobs(before.tokens), before.logprobs, rtol=0, atol=tolerance)
        assert server.runtime()["worker_pids"] != [worker.pid]

    processes = family(server.process.pid)
    server.stop()
    wait_until(lambda: not living(processes))


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_two_replicas_that_ray_puts_on_one_gpu_give_one_replicas_bits_through_a_kill_of_either(start_server, tmp_path):
    # A GPU splits a batch only if the adapter is very small beside the model.
    width = 1024 if DEVICE == "cuda" else 128
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": 64, "initializer_range": 0.03}
    model = save_tiny_model(tmp_path / "model", "qwen3", **shape)
    small = ["--micro-batch-tokens", 1024, "--max-lora-rank", 16]
    one = start(start_server, model, *small, "--prewarm-inference")
    two = start(start_server, model, *small, "--placement", "ray", "--trainer-replicas", 2, "--ray-gpu-share", 0.5)
    before = two.prewarm()
    assert two.status()["usage"]["exact"] == (DEVICE == "cuda")
    for worker in map(psutil.Process, before["worker_pids"]):
        assert any(parent.name() == "raylet" for parent in worker.parents())

    assert_both_compute_one_runs_batch(two)
    transcript = play(two, [strike(two, index, signal.SIGKILL) for index in (0, 1)])
    transcript.assert_equals(play(one, [None, None]), exact=DEVICE == "cuda")
    wait_until(lambda: all(each["restarts"] and each["routed_sequences"] for each in replicas(two)))
    assert all(two.runtime()[key] == before[key] for key in ("epoch", "placement_group", "proxy_url"))


@needs_vllm
def test_vllm_samples_each_tenants_newest_weights(start_server, model):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_VLLM.items()]
    server = start(start_server, model, *flags)
    tolerance = 0.15 if DEVICE == "cuda" else 1e-3
    with server.client() as service:
        learners = [trained(service, model, seed=seed) for seed in (0, 1)]
        untrained = Learner(service, str(model))
        samplers = []
        for learner in (*learners, learners[0]):
            learner.step()
            samplers.append(learner.publish())
            sequence = greedy(samplers[-1])
            assert sequence.logprobs == pytest.approx(learner.logprobs(sequence.tokens), abs=tolerance)
            # This shows that the tolerance would not hide an adapter that vLLM ignored.
            assert sequence.logprobs != pytest.approx(untrained.logprobs(sequence.tokens), abs=2 * tolerance)
        (replica,) = vllm_servers(server.runtime()["worker_pids"])
        assert len(registered_adapters(replica)) == len(samplers)

    processes = family(server.process.pid)
    server.kill()
    wait_until(lambda: not living(processes))

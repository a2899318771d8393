"""Real servers are killed under real SDK clients."""

import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.scheduling.clients import adam, answer, create, data, folder_of, logprobs, train
from tests.server import Server, is_running, wait_until

pytestmark = pytest.mark.slow


def sigterm(server):
    server.stop()
    assert server.process.returncode == 0
    server.start()


def script(server, model, faults):
    """Each fault meets moments, unstepped gradients, two kinds of sampler, and requests that are still pending."""
    seen = []
    with server.client() as service:
        trainer = create(service, model)
        samplers = []
        for number, fault in enumerate(faults):
            train(trainer, number)
            samplers.append(trainer.save_weights_and_get_sampling_client().result())
            train(trainer, number + 10)
            path = trainer.save_weights_for_sampler(str(number)).result().path
            samplers.append(service.create_sampling_client(model_path=path).result())
            trainer.forward_backward(data(number + 20), "cross_entropy").result()
            pending = [trainer.forward_backward(data(seed, 4, 200), "cross_entropy") for seed in range(4)]
            seen.append(logprobs(pending[0]))
            if fault:
                workers = server.runtime()["worker_pids"]
                fault(server)
                wait_until(lambda workers=workers: not any(map(is_running, workers)))
            seen += [*map(answer, samplers), *map(logprobs, pending)]
            seen.append(list(trainer.optim_step(adam()).result().metrics.values()))
        folder = folder_of(server, trainer.save_state("end").result().path)
    state = {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}
    assert state["step"] == 3 * len(faults)
    return seen + [state[name] for name in sorted(state)]


@pytest.mark.parametrize(
    ("placement", "faults"),
    [
        ("local", [Server.kill_worker, Server.unload, Server.restart, sigterm]),
        ("ray", [Server.kill_worker, Server.unload, Server.restart]),
    ],
)
def test_the_same_clients_carry_on_exactly(start_server, tiny_model, placement, faults):
    server = start_server("--placement", placement)
    undisturbed = script(server, tiny_model, [None] * len(faults))
    assert not np.allclose(undisturbed[1], undisturbed[2], atol=1e-2), "the samplers must be told apart"
    for found, expected in zip(script(server, tiny_model, faults), undisturbed, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_tenants_under_random_faults_equal_their_twins():
    command = [sys.executable, "-m", "engine.cli", "chaos", "--kills=2", "--hangs=1", "--tenants=3", "--seed=9"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Worker kills: 1. Server kills: 1." in done.stdout
    assert re.search(r"Hangs: 1. Full disks: 1, which refused [1-9]", done.stdout)


def test_a_second_server_on_the_folder_is_refused(server, tiny_model):
    flags = ["--base-model", tiny_model, "--data-dir", server.data_dir, "--port", "0"]
    done = subprocess.run([sys.executable, "-m", "engine.cli", "serve", *flags], capture_output=True, text=True)
    assert done.returncode != 0
    assert done.stderr.splitlines()[-1].endswith(
        f"another server is using {server.data_dir}: stop it, or pass another --data-dir"
    )

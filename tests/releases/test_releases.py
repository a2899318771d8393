"""Today's code against the releases themselves, taken from the git history."""

import contextlib
import os
import sqlite3
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from engine.store.migrations import FORMAT_VERSION
from tests.scheduling.clients import adam, answer, create, data, logprobs, probe, same, train
from tests.server import is_running, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1": "38feb57", "0.2": "a1f911c"}


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES)
def released(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param, "engine", "statemachine"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no commit {request.param}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@contextlib.contextmanager
def running_from(tree):
    with contextlib.chdir(tree), mock.patch.dict(os.environ, PYTHONPATH=str(tree)):
        yield


@cache
def surface_of(tree):
    with running_from(tree):
        script = Path(__file__).with_name("surface.py")
        return set(subprocess.check_output([sys.executable, script], text=True).splitlines())


def test_its_routes_flags_settings_arguments_events_and_errors_are_all_still_there(released):
    then, now = surface_of(released), surface_of(ROOT)
    assert then - now == set()
    assert now - then, "the release's own code must have been imported"


def stored_format(server):
    with contextlib.closing(
        sqlite3.connect(f"{(server.data_dir / 'warmloop.sqlite3').as_uri()}?mode=ro", uri=True)
    ) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def carry_on(service, model, interrupt):
    """The interruption meets moments, an unstepped gradient, two kinds of sampler, a checkpoint and queued work."""
    trainer = create(service, model)
    train(trainer, 1)
    unnamed = trainer.save_weights_and_get_sampling_client().result()
    train(trainer, 2)
    named = service.create_sampling_client(model_path=trainer.save_weights_for_sampler("v").result().path).result()
    state = trainer.save_state("state").result().path
    trainer.forward_backward(data(3), "cross_entropy").result()
    pending = [trainer.forward_backward(data(seed, 4, 200), "cross_entropy") for seed in range(4)]
    pending[0].result()
    interrupt()
    resumed = service.create_training_client_from_state_with_optimizer(state).result()
    stepped = [step.result().metrics for step in (trainer.optim_step(adam()), train(resumed, 4))]
    norms = [[value for name, value in metrics.items() if name.startswith("grad")] for metrics in stepped]
    return [answer(unnamed), answer(named), *map(logprobs, pending), probe(trainer), probe(resumed), np.ravel(norms)]


def test_its_client_carries_on_when_its_server_is_killed_and_todays_takes_over(released, start_server, tiny_model):
    with running_from(released):
        server = start_server()

    def upgrade():
        workers = server.runtime()["worker_pids"]
        assert stored_format(server) < FORMAT_VERSION
        server.kill()
        wait_until(lambda: not any(map(is_running, workers)))
        server.start()

    with server.client() as service:
        expected = carry_on(service, tiny_model, lambda: None)
        found = carry_on(service, tiny_model, upgrade)
    assert server.http.get("/api/v1/readyz").status_code == 200
    assert stored_format(server) == FORMAT_VERSION
    assert not np.allclose(expected[0], expected[1], atol=1e-2), "the samplers must be told apart"
    for pair in zip(found, expected, strict=True):
        same(*pair)

"""Histories through the SDK, the routes and `warmloop runs`, beside what the client was told itself."""

import csv
import io
import json

import numpy as np
import pytest

from engine.api.tinker.parts import PART_DATUMS
from engine.cli import main
from tests.api.routes import KEYS

pytestmark = pytest.mark.slow

NAME = '=HYPERLINK("x");=1'
OWNER, *_, ADMIN = KEYS


def datum(**inputs):
    import tinker

    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints([1, 2, 3]), loss_fn_inputs={"target_tokens": [2, 3, 4], **inputs}
    )


@pytest.fixture(scope="module")
def trained(keyed_server):
    """A finished run of a batch that the SDK cuts and an RL step, and one that resumed from it."""
    import tinker

    with keyed_server.client(KEYS[OWNER], display_name="sweep", user_metadata={"team": "a"}) as client:
        trainer = client.create_lora_training_client("tiny", rank=2, user_metadata={"name": NAME}).result()
        many = [datum(weights=[0.0, 0.5, 0.5])] * (PART_DATUMS + 1)
        supervised = trainer.forward_backward(many, "cross_entropy")
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=1e-3)).result()
        path = trainer.save_state("first").result().path
        sampled = datum(logprobs=[-100.0, -1.0, -20.0], advantages=[0.0, 1.0, 2.0])
        reinforced = trainer.forward_backward([sampled], "importance_sampling")
        trainer.optim_step(tinker.AdamParams(learning_rate=2e-3)).result()
        resumed = client.create_training_client_from_state_with_optimizer(path).result()
        resumed.forward_backward(many[:1], "cross_entropy")
        resumed.optim_step(tinker.AdamParams()).result()
        return trainer.model_id, resumed.model_id, path, supervised.result(), stepped, reinforced.result()


def get(server, route, user=OWNER):
    return server.http.get(f"{server.url}/api/v1/{route}", headers={"X-API-Key": KEYS[user]})


def test_the_history_has_what_the_client_was_told(keyed_server, trained):
    run, resumed, path, supervised, stepped, reinforced = trained
    history = get(keyed_server, f"runs/{run}/history").json()
    first, second = history["steps"]
    assert first["loss"] == pytest.approx(-np.mean(supervised.loss_fn_outputs[0]["logprobs"].data[1:]), rel=1e-4)
    assert (first["step"], first["learning_rate"], first["tokens"]) == (1, 1e-3, 3 * (PART_DATUMS + 1))
    assert (first["grad_norm"], first["sampler_gap"]) == (stepped.metrics["grad_norm:mean"], None)
    gaps = np.array(reinforced.loss_fn_outputs[0]["logprobs"].data[1:]) - [-1, -20]
    assert second["sampler_gap"] == pytest.approx(np.abs(gaps).mean())
    assert second["loss"] == pytest.approx(reinforced.metrics["loss:sum"] / 2)
    assert second["duration_s"] == pytest.approx(second["time"] - first["time"])
    assert (history["name"], history["metadata"], history["state"]) == (NAME, {"name": NAME, "team": "a"}, "finished")
    assert [(one["path"], one["step"]) for one in history["checkpoints"]] == [(path, 1)]
    [later] = [one for one in get(keyed_server, "runs/summaries").json()["runs"] if one["id"] == resumed]
    assert (later["name"], later["started_from"], later["step"]) == ("sweep", path, 2)


def test_other_users_see_nothing_and_an_admin_only_the_figures(keyed_server, trained):
    run, resumed, *_ = trained
    [other, *_] = [user for user in KEYS if user not in (OWNER, ADMIN)]
    assert get(keyed_server, f"runs/{run}/history", other).status_code == 404
    assert run not in get(keyed_server, "runs/summaries", other).text
    assert get(keyed_server, f"runs/summaries?user={OWNER}", other).status_code == 403
    for route in (f"runs/{run}/history", f"runs/{resumed}/history", "runs/summaries", "runs?finished=true"):
        reply = get(keyed_server, route, ADMIN)
        assert '"loss"' in reply.text and not any(word in reply.text for word in ("HYPERLINK", "team", "tinker://"))


def test_the_command_lists_runs_and_writes_a_history_that_is_safe_in_a_spreadsheet(keyed_server, trained, capsys):
    run, _, path, *_ = trained

    def warmloop(*words):
        main(["runs", *words, "--url", keyed_server.url, "--api-key", KEYS[OWNER]])
        return capsys.readouterr().out

    [line] = [line for line in warmloop("--all").splitlines() if NAME in line]
    short_id, *_ = cells = line.split()
    steps = json.loads(warmloop(short_id, "--json"))["steps"]
    assert cells[4:8] == ["finished", "2", f"{steps[-1]['loss']:.4g}", "0.002"]
    rows = list(csv.DictReader(io.StringIO(warmloop(short_id, "--csv"))))
    assert steps[-1]["loss"] < 0
    assert [(float(row["loss"]), row["run"], row["name"]) for row in rows] == [
        (step["loss"], run, f"'{NAME}") for step in steps
    ]
    assert f"'{NAME}" in [row["name"] for row in csv.DictReader(io.StringIO(warmloop("--all", "--csv")))]
    assert path in warmloop(run)

"""The `tinker` command's run and checkpoint verbs."""

import json

import pytest

from tests.sdk.steps import assert_same, chosen, logprobs, train, with_adapter

pytestmark = pytest.mark.slow


@pytest.fixture
def command(server, monkeypatch):
    from click.testing import CliRunner
    from tinker.cli.__main__ import main_cli
    from tinker.lib.internal_client_holder import sessionless_holder_cache

    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setattr(sessionless_holder_cache, "_holders", {})  # or it keeps the URL that this process first used

    def run(*arguments):
        output = CliRunner().invoke(main_cli, ["--format", "json", *arguments], catch_exceptions=False).stdout
        return json.loads(output) if output.strip() else None

    return run


def test_runs_and_checkpoints_are_shown_changed_and_deleted(command, new_run):
    run = new_run()
    path = run.save_state("s").result().path
    assert command("run", "list", "--limit", "1")["runs"][0]["training_run_id"] == run.model_id
    assert command("run", "info", run.model_id)["lora_rank"] == 4
    assert command("checkpoint", "list", "--limit", "1")["checkpoints"][0]["tinker_path"] == path

    command("checkpoint", "publish", path)
    command("checkpoint", "set-ttl", path, "--ttl", "7200")
    info = command("checkpoint", "info", path)
    assert info["public"] and info["expires_at"]
    command("checkpoint", "unpublish", path)
    command("checkpoint", "set-ttl", path, "--remove")
    info = command("checkpoint", "info", path)
    assert not info["public"] and not info["expires_at"]

    assert command("checkpoint", "delete", "--run-id", run.model_id, "--yes")["deleted_count"] == 1
    assert command("checkpoint", "list", "--run-id", run.model_id)["checkpoints"] == []


@pytest.mark.parametrize("save", ["save_state", "save_weights_for_sampler", "save_weights_external"])
def test_a_download_holds_the_saved_adapter(command, new_run, tiny_model, tmp_path, save):
    run = new_run()
    train(run)
    path, saved = getattr(run, save)("s").result().path, logprobs(run)
    train(run)
    folder = command("checkpoint", "download", path, "--output", str(tmp_path))["destination"]
    assert_same(chosen(with_adapter(tiny_model, folder)), saved)

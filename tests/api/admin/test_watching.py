"""The admin routes, and the commands that are built on them."""

import json
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine.cli import main
from tests.server import Server

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title=1>[red]"  # a user's name
KEYS = f"""
[users.root]
key = "tml-root"
admin = true
[users."{MARKUP}"]
key = "tml-ann"
[users.bob]
key = "tml-bob"
"""


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, tiny_model):
    """A server with keys, on which `MARKUP`, whose key is `tml-ann`, has trained a run for three steps."""
    import tinker

    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys.toml").write_text(KEYS)
    inputs = {"target_tokens": [2, 3, 4], "weights": [1.0] * 3}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints([1, 2, 3]), loss_fn_inputs=inputs)]
    with (
        Server(folder, tiny_model, "--api-keys-file", folder / "keys.toml", key="tml-root") as server,
        server.client("tml-ann") as client,
    ):
        trainer = client.create_lora_training_client(base_model=server.model, rank=4).result()
        for _ in range(3):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
        yield server


def ask(server, method, path, key=None):
    return httpx.request(method, server.url + path, headers={"X-API-Key": key} if key else {}, trust_env=False)


@pytest.mark.parametrize(
    ("method", "path", "without_key", "as_user"),
    [
        ("GET", "/api/v1/healthz", 200, 200),
        ("GET", "/", 200, 200),
        ("GET", "/api/v1/runtime", 401, 200),
        ("GET", "/api/v1/status", 401, 200),
        ("GET", "/metrics", 401, 200),
        ("POST", "/api/v1/runtime/prewarm", 401, 403),
        ("POST", "/api/v1/runtime/unload", 401, 403),
    ],
)
def test_routes_respect_keys(keyed, method, path, without_key, as_user):
    assert ask(keyed, method, path).status_code == without_key
    assert ask(keyed, method, path, "tml-bob").status_code == as_user


def test_without_a_keys_file_looking_needs_no_key_but_acting_does(server):
    assert ask(server, "GET", "/metrics").status_code == ask(server, "GET", "/api/v1/status").status_code == 200
    assert ask(server, "POST", "/api/v1/runtime/unload").status_code == 401  # so no other site's page can post it


def test_a_user_sees_nothing_of_another_users_tenants(keyed):
    [tenant] = keyed.status()["tenant_list"]
    assert (tenant["owner"], tenant["step"], len(tenant["losses"])) == (MARKUP, 3, 3)
    assert ask(keyed, "GET", "/api/v1/status", "tml-ann").json()["tenant_list"] == [tenant]
    for path in ("/api/v1/status", "/api/v1/runtime", "/metrics"):
        seen = ask(keyed, "GET", path, "tml-bob").text
        assert tenant["id"][:8] not in seen and "onerror" not in seen


def test_metrics_count_what_happened(keyed):
    families = text_string_to_metric_families(keyed.http.get("/metrics").text)
    value = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert (value["warmloop_state", "SERVING_N_TENANTS"], value["warmloop_state", "COLD"]) == (1, 0)
    assert value["warmloop_transitions_total", "WARM_IDLE", "C1", "COLD"] == 1
    assert value["warmloop_tenants", "lora", "attached"] == 1
    assert value["warmloop_tokens_total", "trained"] == 9
    assert (value["warmloop_queue_depth",], value["warmloop_queue_wait_seconds_count",]) == (0, 6)
    assert 0 < value["warmloop_memory_bytes",] < value["warmloop_memory_limit_bytes",]


def test_status_in_a_terminal(keyed, capsys, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", keyed.url)
    monkeypatch.setenv("COLUMNS", "200")
    main(["status", "--api-key", "tml-ann"])
    shown = capsys.readouterr().out
    assert "SERVING_N_TENANTS, epoch 1, tenants: 1" in shown and MARKUP in shown
    main(["status", "--json", "--api-key", "tml-ann"])
    assert json.loads(capsys.readouterr().out)["tokens"] == {"trained": 9, "sampled": 0}


def test_status_leaves_out_the_memory_of_a_sampler_that_reports_none_as_vllm_does(keyed, capsys, monkeypatch):
    status = ask(keyed, "GET", "/api/v1/status", "tml-ann").json()
    monkeypatch.setattr("engine.cli.remote.ask", lambda *_, **__: status)
    main(["status"])
    assert "Memory:" in capsys.readouterr().out
    status["usage"] |= {"device": "vllm", "memory_bytes": 0, "memory_limit_bytes": 0}
    main(["status"])
    assert "Memory:" not in capsys.readouterr().out


def test_a_command_that_is_refused_or_unanswered_says_so(keyed):
    with pytest.raises(SystemExit, match=r"403: this route is for admins.*pass --api-key"):
        main(["unload", "--url", keyed.url, "--api-key", "tml-bob"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match=r"no warmloop answers at .*: run `warmloop serve`"):
            main(["status", "--url", f"127.0.0.1:{deaf.getsockname()[1]}"])


def test_prewarm_and_unload_from_a_terminal(keyed, capsys):
    """Last, since it ends the runtime that the others look at."""
    address = ["--url", keyed.url, "--api-key", "tml-root"]
    main(["prewarm", "--json", *address])
    assert json.loads(capsys.readouterr().out)["pinned"]
    main(["unload", *address])
    assert capsys.readouterr().out == "COLD, epoch 1, tenants: 0, workers: none\n"

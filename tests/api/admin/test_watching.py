"""The admin routes, and the page and commands that are built on them."""

import json
import os
import shutil
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import staleness_of

from engine.cli import main
from tests.server import Server, wait_until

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


@pytest.fixture
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*quiet.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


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


def test_a_command_that_is_refused_or_unanswered_says_so(keyed):
    with pytest.raises(SystemExit, match=r"403: this route is for admins.*pass --api-key"):
        main(["unload", "--url", keyed.url, "--api-key", "tml-bob"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match=r"no warmloop answers at .*: run `warmloop serve`"):
            main(["status", "--url", f"127.0.0.1:{deaf.getsockname()[1]}"])


def test_the_page_asks_for_a_key_shows_text_as_text_and_updates_itself(keyed, browser):
    def text(selector):
        return browser.execute_script("return document.querySelector(arguments[0])?.textContent ?? ''", selector)

    def sign_in(key):
        field = browser.find_element(By.ID, "key")
        wait_until(field.is_displayed)
        field.clear()
        field.send_keys(key + "\n")
        wait_until(lambda: staleness_of(field)(browser))  # the page loads afresh

    browser.get(keyed.url)
    sign_in("tml-wrong")
    wait_until(lambda: text("#problem") == "This key is not known.")
    assert not text("#tenants")

    sign_in("tml-root")
    wait_until(lambda: text("#diagram .lit") == "SERVING_N_TENANTS")
    assert text("#tenants td:nth-child(2)") == MARKUP
    assert (browser.title, browser.find_elements(By.TAG_NAME, "img")) == ("warmloop", [])
    assert browser.execute_script("return document.querySelector('#tenants polyline').points.length") == 3
    assert "GiB" in text("#memory")

    keyed.http.post("/api/v1/runtime/prewarm").raise_for_status()
    wait_until(lambda: "asked for by root" in text("#transitions"))
    assert all("401" in entry["message"] for entry in browser.get_log("browser"))
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(fetched) == {f"{keyed.url}/api/v1/{route}" for route in ("status", "runs", "usage?days=7")}

    assert text("#runs .run td:nth-child(2)") == text("#usage td:nth-child(2)") == text("#stored td") == MARKUP
    with keyed.client("tml-bob") as client:
        trainer = client.create_lora_training_client(base_model=keyed.model, rank=1).result()
        trainer.save_state("kept").result()
        browser.refresh()
        wait_until(lambda: browser.find_elements(By.ID, f"stop-{trainer.model_id}"))[0].click()
        browser.switch_to.alert.accept()
        wait_until(lambda: text("#runs .run td:nth-child(5)") == "stopped")
    browser.execute_script("byId('older-than').value = 0; byId('checkpoints').value = 'all'")
    browser.find_element(By.CSS_SELECTOR, "#prune button").click()
    wait_until(lambda: text("#plan td:nth-child(2)") == "bob")
    assert list(keyed.data_dir.glob("weights/*"))
    browser.find_element(By.ID, "remove").click()
    wait_until(lambda: text("#prune-note").startswith("Removed"))
    assert not list(keyed.data_dir.glob("weights/*"))

    browser.execute_script("sessionStorage.setItem('key', 'tml-revoked')")
    sign_in("tml-bob")
    wait_until(lambda: text("#diagram .lit"))
    assert "root" not in text("#transitions") and MARKUP not in text("main") and not text("#prune-note")


def test_prewarm_and_unload_from_a_terminal(keyed, capsys):
    """Last, since it ends the runtime that the others look at."""
    address = ["--url", keyed.url, "--api-key", "tml-root"]
    main(["prewarm", "--json", *address])
    assert json.loads(capsys.readouterr().out)["pinned"]
    main(["unload", *address])
    assert capsys.readouterr().out == "COLD, epoch 1, tenants: 0, workers: none\n"

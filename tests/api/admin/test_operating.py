"""An operator's day on one real server. The tests run in order, and each leaves what the next one finds."""

import json
import shutil
import signal
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest

from engine.cli import main
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

KEYS = """
[users.root]
key = "tml-root"
admin = true
[users.ann]
key = "tml-ann"
max_disk_gb = 5
[users.bob]
key = "tml-bob"
"""
PRIVATE = "private-words"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_model):
    """Ann has trained on 6 tokens, saved twice, and sampled 2 x 5 tokens from a prompt of 3."""
    import tinker

    folder = tmp_path_factory.mktemp("lab")
    (keys := folder / "keys.toml").write_text(KEYS)
    prompt, inputs = tinker.ModelInput.from_ints([1, 2, 3]), {"target_tokens": [2, 3, 4], "weights": [1.0] * 3}
    data, metadata = [tinker.Datum(model_input=prompt, loss_fn_inputs=inputs)], {"note": PRIVATE}
    with (
        Server(folder, tiny_model, "--api-keys-file", keys, "--served-model-name", "tiny", key="tml-root") as server,
        server.client("tml-ann", display_name="sweep \x1b[31m7", user_metadata=metadata) as client,
    ):
        trainer = client.create_lora_training_client(base_model="tiny", rank=4, user_metadata=metadata).result()

        def step():
            trained = trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
            return trained.result().metrics["loss:sum"]

        paths = [step() and trainer.save_state(f"{PRIVATE}-{number}").result().path for number in range(2)]
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sampler.sample(prompt, 2, tinker.SamplingParams(max_tokens=5, stop=[])).result()
        yield SimpleNamespace(**locals())


@pytest.fixture
def warmloop(lab, capsys):
    def warmloop(*words, user="root"):
        main([*map(str, words), "--url", lab.server.url, "--api-key", f"tml-{user}"])
        printed = capsys.readouterr().out
        assert PRIVATE not in printed and "\x1b" not in printed
        return json.loads(printed) if "--json" in words else printed

    return warmloop


def test_runs_are_listed_to_their_owner_and_to_admins(lab, warmloop):
    [session] = warmloop("runs", "--json")["sessions"]
    [run] = session["runs"]
    assert (session["owner"], session["name"], session["models"]) == ("ann", "sweep \x1b[31m7", ["tiny"])
    assert (run["model"], run["rank"], run["trained_tokens"], run["sampled_tokens"]) == ("tiny", 4, 6, 10)
    on_disk = sum(file.stat().st_size for file in lab.server.data_dir.glob("weights/*/*"))
    assert session["disk_bytes"] > run["disk_bytes"] > on_disk > 0
    assert f"{session['id'][:8]}:train:0" in warmloop("runs", user="ann")
    assert warmloop("runs", "--all", user="bob") == "Sessions: 0\n"
    with pytest.raises(SystemExit, match="only admins see other users"):
        warmloop("usage", "--user", "ann", user="bob")


def test_usage_is_the_same_by_command_and_through_the_sdk(lab, warmloop):
    usage = warmloop("usage", "--json")
    works = [work for day in usage["days"] for work in day["models"]]  # midnight may have passed
    expected = {"trained_tokens": 6, "prefilled_tokens": 3, "sampled_tokens": 10, "saved_checkpoints": 2}
    assert {name: sum(work[name] for work in works) for name in expected} == expected
    [session] = warmloop("runs", "--json")["sessions"]
    assert sum(work["device_s"] for work in works) == pytest.approx(session["device_s"])
    assert session["device_s"] >= session["runs"][0]["device_s"] > 0
    [stored] = usage["stored"]
    assert (stored["owner"], stored["limit_bytes"]) == ("ann", 5e9)
    assert usage["days"][-1]["disk_bytes"] >= stored["disk_bytes"] > 0
    assert "5.0 GB" in warmloop("usage", user="ann") and "ann" not in warmloop("usage", user="bob")

    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    window = hour - timedelta(hours=1), hour + timedelta(hours=1)
    root, ann, bob = (
        lab.tinker.AdminClient(base_url=lab.server.url, api_key=f"tml-{user}") for user in ("root", "ann", "bob")
    )
    billed = root.get_billing_usage(*window).result()
    amounts = dict.fromkeys(["training", "sampling_prefill", "sampling_sample", "checkpoint", "storage"], 0)
    for info in (event.event_info for event in billed.data):
        amounts[info.type] += sum(getattr(info, name, 0) for name in ("token_count", "count", "gigabyte_hours"))
    assert amounts.pop("storage") >= stored["disk_bytes"] / 1e9
    assert list(amounts.values()) == [6, 3, 10, 2]
    assert {(event.user_name, event.base_model) for event in billed.data} == {("ann", "tiny"), ("ann", None)}
    assert PRIVATE not in str(billed) and PRIVATE in str(ann.get_billing_usage(*window).result())
    [storage] = root.get_current_checkpoint_storage_usage().result().data
    assert (storage.user_name, storage.checkpoint_count) == ("ann", 2)
    assert storage.size_bytes == sum(file.stat().st_size for file in lab.server.data_dir.glob("weights/*/*"))
    assert (
        bob.get_billing_usage(*window).result().data == bob.get_current_checkpoint_storage_usage().result().data == []
    )
    with pytest.raises(lab.tinker.BadRequestError, match="whole hour"):
        root.get_billing_usage(hour + timedelta(minutes=1), window[1]).result()


def test_keys_change_under_a_running_server(lab, warmloop, capsys):
    def status_for(key):
        return lab.server.http.get("/api/v1/sessions", headers={"X-API-Key": key}).status_code

    main(["keys", "add", "eve", "--api-keys-file", str(lab.keys)])
    key = capsys.readouterr().out.strip()
    wait_until(lambda: status_for(key) == 200)
    upload = lab.server.http.post("/api/v1/external_weights_upload_start", json={}, headers={"X-API-Key": key}).json()
    main(["keys", "revoke", "eve", "--api-keys-file", str(lab.keys)])
    wait_until(lambda: status_for(key) == 401)
    assert "revoked" in httpx.put(upload["urls"]["adapter_config.json"], content=b"{}", trust_env=False).text
    main(["keys", "add", "eve", "--api-keys-file", str(lab.keys)])
    new_key = capsys.readouterr().out.split()[-1]
    wait_until(lambda: status_for(new_key) == 200)
    assert "revoked" in httpx.put(upload["urls"]["adapter_config.json"], content=b"{}", trust_env=False).text

    def reloads():
        return [record for record in lab.server.log_records() if record["event"] == "keys reloaded"]

    before = len(reloads())
    lab.server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(reloads()) > before)

    lab.keys.write_text(KEYS + "[users.eve@x.org]")
    wait_until(lambda: 'as in [users."eve@x.org"]' in warmloop("status"))
    assert "Keys:" not in warmloop("status", user="bob")
    lab.keys.write_text(KEYS)


def test_a_backup_of_the_live_folder_carries_on_with_its_usage(lab, warmloop, capsys):
    server, copy = lab.server, lab.folder / "copy"
    main(["backup", str(copy), "--data-dir", str(server.data_dir)])
    assert "2 folders of weights" in capsys.readouterr().out
    used, undisturbed = warmloop("usage", "--json")["days"][0]["models"], [lab.step(), lab.step()]
    server.kill()
    shutil.rmtree(server.data_dir)
    copy.rename(server.data_dir)
    server.start()
    assert warmloop("usage", "--json")["days"][0]["models"] == used
    with pytest.raises(lab.tinker.RequestFailedError, match="restored from an older backup"):
        lab.step()
    assert [lab.step(), lab.step()] == pytest.approx(undisturbed, rel=1e-5)


def test_stopping_tells_the_client_why_and_keeps_checkpoints(lab, warmloop):
    session = warmloop("runs", "--json")["sessions"][0]["id"]
    with pytest.raises(SystemExit, match=r"no session or run .* that you may stop"):
        warmloop("stop", session, user="bob")
    running = lab.sampler.sample(lab.prompt, 512, lab.tinker.SamplingParams(max_tokens=400, stop=[]))
    wait_until(lambda: (lab.server.status()["usage"] or {}).get("sequences"))

    assert f"Stopped run {session}:train:0 of ann" in warmloop("stop", f"{session[:8]}…:train:0")
    for call in (running.result, lab.step):
        with pytest.raises(Exception, match="stopped by root; its checkpoints stay"):
            call()
    wait_until(lambda: lab.server.status()["usage"]["sequences"] == 0)
    assert "already ended" in warmloop("stop", f"{session}:train:0")
    lab.client.create_training_client_from_state(lab.paths[0]).result()

    assert warmloop("stop", session[:8], "--json", user="ann")["kind"] == "session"
    with pytest.raises(Exception, match="stopped by ann"):
        lab.client.create_lora_training_client(base_model="tiny", rank=4).result()
    assert lab.server.runtime()["tenants"] == 0
    assert [one["state"] for one in warmloop("runs", "--all", "--json")["sessions"]] == ["stopped"]


def test_pruning_shows_first_and_removes_only_when_told(lab, warmloop):
    def kept():
        listing = lab.server.http.get("/api/v1/checkpoints", headers={"X-API-Key": "tml-ann"}).json()["checkpoints"]
        return [checkpoint["tinker_path"] for checkpoint in reversed(listing)]

    words = "prune", "--checkpoints", "intermediate", "--older-than", 0
    assert "nothing to prune" in warmloop(*words[:3]) and "nothing to prune" in warmloop(*words, "--user", "bob")
    shown = warmloop(*words)
    assert "checkpoints: 1" in shown and "Nothing was removed" in shown
    criteria = {"checkpoints": "all", "older_than_days": 0}
    assert lab.server.http.post("/api/v1/prune", json=criteria | {"ids": []}).json()["items"] == []
    assert kept() == lab.paths
    assert "Removed" in warmloop(*words, "--yes")
    assert kept() == lab.paths[1:] and len(list(lab.server.data_dir.glob("weights/*"))) == 1

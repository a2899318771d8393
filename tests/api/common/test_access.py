import io
import tarfile

import httpx
import pytest

from engine.api.rollouts.routes import AGENT_PREFIX
from engine.api.tinker import unsupported
from tests.api.routes import API, CHECKPOINT, KEYS, OAI, Call, Things, result, route_table

SIGNED = {("GET", API + "/downloads/{file}"), ("PUT", API + "/uploads/{file}")}
PAGE = {("GET", "/"), ("GET", "/page/{name:path}")}
KEYLESS = PAGE | {("GET", f"{API}/healthz"), ("GET", f"{API}/readyz")} | SIGNED
UPLOADS = {("POST", f"{API}/external_weights_upload_{step}") for step in ("start", "finish")}  # in tests/adapters
FOR_ADMINS = {("POST", f"{API}/runtime/prewarm"), ("POST", f"{API}/runtime/unload")}
FOR_ADMINS |= {("GET", f"{API}/prune"), ("POST", f"{API}/prune")}
OPERATING = {("POST", f"{API}/stop"), ("GET", f"{API}/billing/usage/events")}  # in admin/test_operating.py
HISTORIES = {("GET", f"{API}/runs/summaries"), ("GET", API + "/runs/{run_id}/history")}  # in admin/test_history.py
# These are in openai/responses/test_routes.py.
RESPONSE = OAI + "/responses/{response_id}"
STORED_RESPONSES = {("GET", RESPONSE), ("DELETE", RESPONSE), ("GET", f"{RESPONSE}/input_items")}
# These are in rollouts/. An agent's routes take a rollout's secret instead of a key.
ROLLOUTS = {route for route in route_table() if route[1].startswith(f"{API}/rollouts")}
KEYLESS |= {route for route in route_table() if route[1].startswith(AGENT_PREFIX)}
UNSUPPORTED = {(method, API + route.path) for route in unsupported.router.routes for method in route.methods}


def test_every_route_is_in_one_of_the_lists_that_these_tests_walk():
    things = Things(None, "session")
    listed = {call[:2] for call in things.calls_on_things() + things.calls_of_anyone()}
    elsewhere = UPLOADS | OPERATING | HISTORIES | STORED_RESPONSES | ROLLOUTS
    assert route_table() == listed | KEYLESS | FOR_ADMINS | UNSUPPORTED | elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "tml-secret-ad", "tml-secret-adaa"])
def test_every_route_needs_a_known_key(things, key):
    statuses = {route: things.send(Call(*route), key).status_code for route in route_table() - KEYLESS}
    assert statuses == dict.fromkeys(statuses, 401)
    advice = "ask its operator" if key else "send a key that starts with tml-"
    assert advice in things.send(Call("GET", f"{API}/sessions"), key).json()["detail"]


@pytest.mark.slow
def test_a_key_may_come_as_a_bearer_token_and_only_an_admins_opens_admin_routes(things):
    bearer = {"Authorization": f"bearer {KEYS['bob']}"}
    assert things.send(Call("GET", f"{API}/sessions"), None, headers=bearer).status_code == 200
    assert {things.send(Call(*route), "bob").status_code for route in FOR_ADMINS} == {403}
    assert things.send(Call("POST", f"{API}/runtime/prewarm"), "root").status_code == 200


@pytest.mark.slow
def test_only_the_owner_reaches_sessions_runs_samplers_futures_and_checkpoints(things):
    before, calls = things.stored(), things.calls_on_things()
    for user in ("bob", "root"):
        assert [call for call in calls if things.send(call, user).status_code != 404] == []
    assert things.stored() == before
    for call in calls:
        reply = things.send(call)
        assert reply.is_success, (call, reply.text)
        if "request_id" in reply.text:  # one at a time, as this server queues little
            things.send(Call("POST", f"{API}/retrieve_future", {"request_id": reply.json()["request_id"]}))
    assert "secret" not in things.server.log.read_text()


@pytest.mark.slow
def test_listings_show_nobody_elses_things(things):
    for call in things.calls_of_anyone():
        reply = things.send(call, "bob")
        assert reply.is_success and things.session not in reply.text, call


@pytest.mark.slow
def test_another_user_cannot_cancel_a_sample(things):
    body = things.sample(params={"max_tokens": 300, "stop": []})
    request_id = things.send(Call("POST", f"{API}/asample", body)).json()["request_id"]
    things.send(Call("POST", f"{API}/cancel_future", {"request_id": request_id}), "bob")
    assert result(things.server, "/asample", body)[1].headers["content-type"] == "application/x-protobuf"


@pytest.mark.slow
def test_a_published_checkpoint_can_be_read_by_others_but_not_changed(things):
    opened = things.send(Call("POST", f"{API}/create_session", {"sdk_version": "test"}), "bob")
    bobs = Things(things.server, opened.json()["session_id"])
    reads = things.calls_on_checkpoint() + bobs.calls_loading(things.path)
    assert {things.send(call, "bob").status_code for call in reads} == {404}

    things.send(Call("POST", f"{CHECKPOINT}/publish"))
    assert {things.send(call, "bob").status_code for call in reads} == {200}
    changes = [Call("DELETE", CHECKPOINT), Call("DELETE", f"{CHECKPOINT}/publish")]
    changes.append(Call("PUT", f"{CHECKPOINT}/ttl", {"ttl_seconds": 1}))
    assert {things.send(call, "bob").status_code for call in changes} == {404}

    link = things.send(Call("GET", f"{CHECKPOINT}/archive"), "bob").json()["url"]
    assert httpx.get(link, trust_env=False).status_code == 200
    opened = things.send(
        Call("POST", f"{API}/create_sampling_session", bobs.new_sampler(model_path=things.path)), "bob"
    )
    bobs.sampler = opened.json()["sampling_session_id"]
    things.send(Call("DELETE", f"{CHECKPOINT}/publish"))
    assert httpx.get(link, trust_env=False).status_code == 404
    assert {things.send(call, "bob").status_code for call in things.calls_on_checkpoint()} == {404}
    asked = {"request_id": things.send(Call("POST", f"{API}/asample", bobs.sample()), "bob").json()["request_id"]}
    assert "unpublished" in things.send(Call("POST", f"{API}/retrieve_future", asked), "bob").json()["error"]


@pytest.mark.slow
def test_a_run_cannot_load_another_users_checkpoint(things):
    things.send(Call("POST", f"{CHECKPOINT}/publish"))
    copy = things.send(Call("POST", f"{API}/copy_weights", {"source_path": things.path}), "bob").json()["tinker_path"]
    _, reply = result(things.server, "/load_weights", things.numbered(path=copy, optimizer=False))
    assert "you have no checkpoint" in reply.json()["error"]


@pytest.mark.slow
def test_a_link_opens_one_file_without_a_key(things):
    def fetch(url):
        return things.server.http.get(url, headers={"X-API-Key": ""})

    urls = things.send(Call("GET", f"{CHECKPOINT}/external_weights_urls")).json()["urls"]
    archive = fetch(things.send(Call("GET", f"{CHECKPOINT}/archive")).json()["url"]).content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        packed = {member.name: tar.extractfile(member).read() for member in tar}
    assert packed == {name: fetch(url).content for name, url in urls.items()} | {"checkpoint_complete": b""}

    link = httpx.URL(urls["adapter_config.json"])
    changed = [
        link.copy_set_param(name, value) for name, value in {"user": "bob", "path": "x", "expires": 2**40}.items()
    ]
    changed += [link.copy_set_param("signature", "é"), link.copy_with(path=f"{API}/downloads/optimizer.safetensors")]
    assert {fetch(url).status_code for url in changed} == {403}
    things.send(Call("DELETE", CHECKPOINT))
    assert fetch(link).status_code == 404


@pytest.mark.slow
def test_a_damaged_checkpoint_is_not_offered_for_download(things):
    newest = max(
        things.server.data_dir.glob("weights/*/adapter_model.safetensors"), key=lambda file: file.stat().st_mtime
    )
    newest.write_bytes(newest.read_bytes()[:-1])
    reply = things.send(Call("GET", f"{CHECKPOINT}/archive"))
    assert (reply.status_code, "damaged" in reply.text) == (424, True)

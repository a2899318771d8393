"""A base model is known by its weights, whatever it is called and wherever it lies."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save_file

from engine import Config
from engine.base_model.files import fingerprint
from engine.base_model.identity import identify_model
from engine.records.errors import StartupError
from engine.records.weights import AdapterSpec
from engine.scheduling.intake.compatibility import is_served
from engine.store import Run, Store

pytestmark = pytest.mark.anyio

REFUSAL = "were trained on other weights"


def tensors(seed=0):
    random = np.random.default_rng(seed)
    return {name: random.random(size, np.float32) for name, size in {"a": 100_000, "b": 3, "c": 5000}.items()}


def save(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "any", "vocab_size": 9, "max_position_embeddings": 9}')
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "data", flush=False) as opened:
        yield opened


async def start(store, source, name=None, **settings):
    return await identify_model(Config(base_model=str(source), served_model_name=name, **settings), store)


def train(store, name):
    store.runs.add(Run(id=str(name), session_id=None, owner="ada", base_model=str(name), spec=AdapterSpec(1, 0)))


def test_a_fingerprint_ignores_shards_and_metadata(tmp_path):
    weights, shards = tensors(), {"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, tmp_path / shard, {"by": "me"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert fingerprint(tmp_path) == fingerprint(save(tmp_path / "whole", weights)) is not None


@pytest.mark.parametrize(
    ("sampled_bytes", "name", "where"),
    [
        (1 << 28, "a", 54_321),
        (1 << 28, "c", 4500),
        (1 << 17, "b", 1),
        (1 << 17, "a", -1),
        (1 << 17, "a", slice(40_000, 60_000)),
    ],
)
def test_a_fingerprint_sees_any_change_to_a_small_model_and_a_broad_one_to_a_large(
    tmp_path, monkeypatch, sampled_bytes, name, where
):
    monkeypatch.setattr("engine.base_model.files._SAMPLED_BYTES", sampled_bytes)
    weights = tensors()
    before = fingerprint(save(tmp_path, weights))
    weights[name][where] += 1e-3
    assert fingerprint(save(tmp_path, weights)) != before


def test_a_fingerprint_is_the_same_in_every_release(tmp_path):
    assert fingerprint(save(tmp_path, {"a": np.arange(10_000, dtype=np.float32)})) == "8ea55cb9feae6723290cfe2fe99b5c31"


async def test_other_weights_under_a_used_name_are_refused_until_they_are_accepted(store, tmp_path):
    folder = save(tmp_path / "model", tensors(0))
    await start(store, folder)
    await start(store, save(folder, tensors(1)))  # nothing depends on them yet
    train(store, folder)
    with pytest.raises(StartupError, match=f"{folder}.* {REFUSAL}.*--accept-changed-weights"):
        await start(store, save(folder, tensors(2)))
    with pytest.raises(StartupError, match=REFUSAL):
        await start(store, folder, random_weights=True)
    assert not is_served(str(folder), await start(store, folder, "renamed"))
    await start(store, folder, accept_changed_weights=True)
    assert is_served(str(folder), await start(store, folder))


async def test_an_edit_that_the_fingerprint_misses_is_refused_too(store, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.base_model.files._SAMPLED_BYTES", 1 << 17)
    folder, edited = save(tmp_path / "model", tensors()), tensors()
    edited["a"][10_000] += 1e-3
    before = (await start(store, folder)).fingerprint
    train(store, folder)
    await start(store, save(folder, tensors()))  # written again, with the same weights
    assert fingerprint(save(folder, edited)) == before
    with pytest.raises(StartupError, match=REFUSAL):
        await start(store, folder)
    assert not is_served(str(folder), await start(store, folder, "renamed"))


async def test_the_same_weights_answer_to_their_old_names(store, tmp_path):
    await start(store, save(tmp_path / "here", tensors(0)), "old")
    await start(store, save(tmp_path / "other", tensors(1)), "other")
    model = await start(store, save(tmp_path / "there", tensors(0)), "new")
    assert [is_served(name, model) for name in ("new", "old", "other")] == [True, True, False]


@pytest.mark.parametrize("name", [None, "renamed"])
async def test_a_name_from_format_1_adopts_the_first_model_opened_under_it(store, tmp_path, name):
    folder = save(tmp_path / "model", tensors(0))
    train(store, folder)
    train(store, "elsewhere")
    model = await start(store, folder, name)
    assert is_served(str(folder), model) and not is_served("elsewhere", model)
    with pytest.raises(StartupError, match=REFUSAL):
        await start(store, save(folder, tensors(1)))


@pytest.mark.parametrize("kept_bytes", [0, 20, 1000])
async def test_damaged_weights_are_left_to_the_worker_which_expects_the_old_ones(store, tmp_path, kept_bytes):
    file = save(tmp_path / "model", tensors()) / "model.safetensors"
    before = await start(store, file.parent)
    train(store, file.parent)
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert (await start(store, file.parent)).fingerprint == before.fingerprint


async def test_a_stated_fingerprint_must_match(store, tmp_path):
    folder = save(tmp_path / "model", tensors())
    await start(store, folder, fingerprint=fingerprint(folder))
    with pytest.raises(StartupError, match=f"have the fingerprint {fingerprint(folder)}"):
        await start(store, folder, fingerprint="0" * 32)


class Hub(BaseHTTPRequestHandler):
    """One repository. The server's `commits` are its folders by commit, and the last is `main`."""

    def do_HEAD(self):
        commits, parts = self.server.commits, self.path.partition("?")[0].split("/")
        revision = parts[6] if parts[1] == "api" else parts[4]
        commit = list(commits)[-1] if revision == "main" else revision
        if commit not in commits:
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            return self.end_headers()
        files = list(commits[commit].iterdir())
        if parts[1] != "api" and commits[commit] / parts[5] not in files:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", commit)
            return self.end_headers()
        if parts[1] != "api":
            body = (commits[commit] / parts[5]).read_bytes()
        elif parts[5] == "tree":
            listed = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"} for file in files]
            body = json.dumps(listed).encode()
        else:
            listed = [{"rfilename": file.name} for file in files]
            body = json.dumps({"id": "lab/model", "sha": commit, "siblings": listed}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(seed)` adds a commit to `lab/model` on a Hub of the test's own, and returns it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, url = {}, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

        def commit(seed):
            name = str(len(hub.commits)) * 40
            hub.commits[name] = save(tmp_path / name, tensors(seed))
            return name

        yield commit
        hub.shutdown()


async def test_a_hub_model_stays_at_its_first_commit(store, publish, tmp_path):
    first = publish(0)
    assert (await start(store, "lab/model")).revision == first
    train(store, "lab/model")
    same_weights = publish(0)
    shutil.rmtree(tmp_path / "cache")
    assert (await start(store, "lab/model")).revision == first
    renamed = await start(store, "lab/model", "renamed")
    assert renamed.revision == first and is_served("lab/model", renamed)

    assert (await start(store, "lab/model", revision="main")).revision == same_weights
    other_weights = publish(1)
    with pytest.raises(StartupError, match=f"{REFUSAL}.*--revision {same_weights}"):
        await start(store, "lab/model", revision="main")
    with pytest.raises(StartupError, match="has no revision v9"):
        await start(store, "lab/model", revision="v9")
    assert (await start(store, "lab/model")).revision == same_weights
    await start(store, "lab/model", revision="main", accept_changed_weights=True)
    assert (await start(store, "lab/model")).revision == other_weights


async def test_a_copy_of_a_hub_model_opens_its_runs(store, publish, tmp_path):
    commit = publish(0)
    await start(store, "lab/model")
    hf_hub_download("lab/model", "model.safetensors", revision=commit)  # as the worker does
    assert is_served("lab/model", await start(store, save(tmp_path / "copy", tensors(0))))

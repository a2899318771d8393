import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine import Config
from engine.base_model.info import read_model_info
from engine.records.errors import StartupError

SHAPE = {"vocab_size": 100, "max_position_embeddings": 64}


def info_of(folder, described, **settings):
    (folder / "config.json").write_text(described if isinstance(described, str) else json.dumps(described))
    return read_model_info(Config(base_model=str(folder), **settings))


@pytest.mark.parametrize("keys", [SHAPE, {"text_config": SHAPE, "vocab_size": 1}])
def test_the_text_model_is_read_from_the_config(tmp_path, keys):
    info = info_of(tmp_path, {"model_type": "any", **keys})
    assert (info.name, info.architecture, info.vocab_size, info.context_length) == (str(tmp_path), "any", 100, 64)


def test_settings_rename_the_model_and_shorten_its_context(tmp_path):
    info = info_of(tmp_path, {"model_type": "any", **SHAPE}, served_model_name="ours", max_sequence_length=10)
    assert (info.name, info.source, info.context_length) == ("ours", str(tmp_path), 10)


@pytest.mark.parametrize(
    ("keys", "length"),
    [
        ({"max_position_embeddings": 262144}, 262144),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 256),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}}, 192),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}}, 64),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"rope_type": "yarn", "factor": 2}}, 128),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, 128),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 64),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8}}, 64),
        ({"max_position_embeddings": None}, 32768),
    ],
)
def test_the_context_is_the_model_s_own_with_its_position_scaling(tmp_path, keys, length):
    described = {"model_type": "any", "text_config": SHAPE | keys}
    assert info_of(tmp_path, described).context_length == length
    assert info_of(tmp_path, described, max_sequence_length=32768).context_length == min(length, 32768)


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering", "RewardModel"])
def test_a_model_with_another_head_is_refused_before_a_worker_starts(tmp_path, task):
    with pytest.raises(StartupError, match=f"config.json describes a Qwen2For{task}, whose head would be ignored"):
        info_of(tmp_path, {"model_type": "qwen2", **SHAPE, "architectures": [f"Qwen2For{task}"]})


def test_a_folder_with_an_adapter_in_it_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"adapter_config.json describes an adapter: .*warmloop import"):
        info_of(tmp_path, {"model_type": "qwen2", **SHAPE})


def test_the_architecture_decides_the_expert_layout(tmp_path):
    kinds = ("qwen3_5_moe", "qwen3_5_moe_text", "mixtral")
    layouts = [info_of(tmp_path, {"model_type": kind, **SHAPE}).expert_layout for kind in kinds]
    assert layouts == ["shared_outer", "shared_outer", "per_expert"]


@pytest.mark.slow
def test_keys_that_are_left_out_or_renamed_come_from_transformers(tmp_path):
    info = info_of(tmp_path, {"model_type": "gpt2", "n_positions": 77})
    assert (info.vocab_size, info.context_length) == (50257, 77)


@pytest.mark.parametrize(("described", "complaint"), [("{", "not valid JSON"), ("[]", "names no model_type")])
def test_a_wrong_config_is_named(tmp_path, described, complaint):
    with pytest.raises(StartupError, match=complaint):
        info_of(tmp_path, described)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_file_with_a_byte_order_mark_is_named_and_windows_line_ends_are_taken(tmp_path, name, encoding):
    text = json.dumps({"model_type": "any", **SHAPE}, indent=2)
    (tmp_path / "config.json").write_text(text)
    (tmp_path / name).write_text(text, encoding="utf-8", newline="\r\n")
    assert read_model_info(Config(base_model=str(tmp_path))).vocab_size == 100
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    with pytest.raises(StartupError, match=f"{name} starts with a byte-order mark"):
        read_model_info(Config(base_model=str(tmp_path)))


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "complaint"),
    [("lab/gated", "is gated: ask for access"), ("lab/misspelt", "check the spelling of --base-model")],
)
def test_the_hubs_refusal_is_one_line(hub, tmp_path, name, complaint):
    hub_settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    served = subprocess.run(
        [sys.executable, "-m", "engine.cli", "serve", "--base-model", name, "--port", "0", "--data-dir", tmp_path],
        env={key: value for key, value in os.environ.items() if not key.startswith("HF_")} | hub_settings,
        capture_output=True,
        text=True,
    )
    [line] = served.stderr.splitlines()
    assert served.returncode == 1
    assert name in line and complaint in line


@pytest.mark.slow
def test_a_cached_model_serves_while_the_hub_drops_every_connection(tiny_model, start_server, tmp_path, monkeypatch):
    repository, commit, asked = tmp_path / "cache/models--lab--model", "1" * 40, []
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    class DroppingHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path.rpartition("/")[2])

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), DroppingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub_settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": repository.parent}
        for key, value in (hub_settings | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(key, str(value))
        body = {"model": "lab/model", "prompt": "Hello", "max_tokens": 2}
        reply = start_server(model="lab/model").http.post("/oai/api/v1/completions", json=body)
        hub.shutdown()
    assert reply.status_code == 200, reply.text
    # The worker and the process that reads the tokenizer each try once.
    assert asked == ["config.json"] * 2

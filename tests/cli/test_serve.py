import ctypes.util
import signal
import socket
import threading

import httpx
import pytest

from engine.cli import main
from tests.server import Server, is_running, wait_until


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The line that `warmloop serve` exits with. Python prints it, and gives the status 1."""
    monkeypatch.setattr("engine.cli.commands.serve.configure_logs", lambda config: None)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 9, "max_position_embeddings": 9}')

    def refusal(*flags):
        with pytest.raises(SystemExit) as ended:
            main(["serve", *map(str, ["--port", 0, "--base-model", tmp_path, "--data-dir", tmp_path, *flags])])
        [line] = ended.value.code.splitlines()
        return line

    return refusal


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use: stop what uses it, or pass another --port" in refusal("--port", port)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_no_keys_beyond_loopback(refusal, host):
    assert "would let anyone in as an admin: add --api-keys-file" in refusal("--host", host)


def test_a_data_folder_that_cannot_be_written(refusal, tmp_path):
    line = refusal("--data-dir", tmp_path / "config.json" / "data")
    assert "cannot use the data folder" in line and "pass another --data-dir" in line


def test_a_misspelt_model_folder(refusal, tmp_path):
    assert "neither a folder nor a Hub name: check the spelling" in refusal("--base-model", tmp_path / "tiyn")


def test_a_folder_without_a_model(refusal, tmp_path):
    assert "config.json cannot be read (No such file" in refusal("--base-model", tmp_path.parent)


def test_a_value_out_of_range(refusal):
    assert "--max-lora-rank is '0': Input should be greater than or equal to 1" in refusal("--max-lora-rank", 0)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a GPU driver")
def test_no_gpu(refusal):
    assert "no GPU driver here: install NVIDIA's, or pass --device cpu" in refusal("--device", "cuda")


@pytest.mark.slow
def test_a_model_too_large_to_prewarm_ends_the_server(start_server):
    server = start_server("--prewarm-inference", "--memory-fraction", 1e-6, "--start-attempts", 1)
    assert server.process.wait() == 1
    log = server.log.read_text()
    assert "Traceback" not in log
    assert "is too large" in log.splitlines()[-1] and "raise --memory-fraction" in log.splitlines()[-1]


@pytest.mark.slow
def test_the_welcome_follows_the_progress_and_has_what_a_client_needs(server):
    log = wait_until(lambda: "TINKER_API_KEY" in (text := server.log.read_text()) and text)
    assert log.index('"event": "loading;') < log.index('"row": "C1"') < log.index("warmloop is serving")
    assert f"export TINKER_BASE_URL={server.url}\n" in log
    assert f"base_model={server.model!r}" in log


@pytest.mark.slow
def test_an_interrupt_hangs_up_on_a_long_poll_and_leaves_no_worker(tmp_path, tiny_model):
    with Server(tmp_path, tiny_model) as server:
        opened = server.http.post("/api/v1/create_session", json={"tags": [], "sdk_version": "0.43"}).json()
        run = {"model_seq_id": 0, "base_model": server.model, "lora_config": {"rank": 1}}
        future = server.http.post("/api/v1/create_model", json=run | {"session_id": opened["session_id"]}).json()
        workers = wait_until(server.descendants)
        threading.Timer(0.2, server.process.send_signal, [signal.SIGINT]).start()
        with pytest.raises(httpx.TransportError):  # which the SDK retries until a server is back
            server.http.post("/api/v1/retrieve_future", json={"request_id": future["request_id"]})
        assert server.process.wait() == 0
    assert not any(map(is_running, workers))
    assert "Traceback" not in server.log.read_text()

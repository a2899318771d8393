import argparse
from pathlib import Path

import pytest

from engine import Config
from engine.cli.flags import add_settings, config_from
from engine.cli.parser import Parser
from engine.config import GROUPS
from engine.records.errors import StartupError


def configured(*words):
    parser = Parser()
    add_settings(parser)
    return config_from(parser.parse_args(map(str, words)))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "warmloop.toml"


def test_a_flag_beats_a_variable_which_beats_the_file(file, monkeypatch):
    file.write_text("port = 1\nmax_lora_rank = 1\nsession_timeout = 1\n")
    monkeypatch.setenv("WARMLOOP_PORT", "2")
    monkeypatch.setenv("WARMLOOP_MAX_LORA_RANK", "2")
    monkeypatch.setenv("WARMLOOP_SESSION_TIMEOUT", "")
    config = configured("--config", file, "--port", 3)
    assert (config.port, config.max_lora_rank, config.session_timeout, config.run_retention) == (3, 2, 1, 604800)


def test_a_flag_can_switch_off_and_unset_what_the_file_set(file, monkeypatch):
    file.write_text("prewarm_inference = true\nidle_timeout = 5\n")
    monkeypatch.setenv("WARMLOOP_CONFIG", str(file))
    assert (configured().prewarm_inference, configured().idle_timeout) == (True, 5)
    config = configured("--no-prewarm-inference", "--idle-timeout", "none")
    assert (config.prewarm_inference, config.idle_timeout) == (False, None)


def test_underscores_work_in_a_flag_and_stay_in_its_value():
    assert configured("--base_model=my_model").base_model == "my_model"


def test_paths_are_made_absolute():
    config = configured("--data-dir", "~/runs", "--api-keys-file", "keys.toml")
    assert (config.data_dir, config.api_keys_file) == (Path.home() / "runs", Path.cwd() / "keys.toml")


@pytest.mark.parametrize(
    "saved",
    [
        b'base_model = "m"\nmax_lora_rank = 8\n',
        b'\xef\xbb\xbfbase_model = "m"\nmax_lora_rank = 8',
        b'\r\n# mine\r\nbase-model = "m"  \r\n\r\n\tmax-lora_rank = "8"\r\n\r\n',
    ],
)
def test_a_file_works_as_people_save_it(file, saved):
    file.write_bytes(saved)
    config = Config(config=file)
    assert (config.base_model, config.max_lora_rank) == ("m", 8)


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (b'base_modle = "m"', "unknown key 'base_modle': did you mean base_model?"),
        (b"base_model = m", r"not valid TOML: .*line 1.*name = \"value\""),
        ("port = 1".encode("utf-16"), "not UTF-8 text: save it as UTF-8"),
        (b"[server]\nport = 1", r"has a table \[server\]: put settings at the top level"),
        (b"data-dir = 'a'\ndata_dir = 'b'", "sets data_dir twice"),
        (b"port = 'http'", "port in the config file is 'http': .* valid integer"),
        (b"session_timeout = nan", "session_timeout in the config file is nan"),
        (None, "cannot be read .No such file"),
    ],
)
def test_a_wrong_file_gets_the_cause(file, saved, complaint):
    if saved:
        file.write_bytes(saved)
    with pytest.raises(StartupError, match=complaint):
        configured("--config", file)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("WARMLOOP_DEVICE", "WARMLOOP_DEVICE is 'gpu': .*'cuda'"), ("WARMLOOP_DEVIC", "did you mean WARMLOOP_DEVICE?")],
)
def test_a_wrong_variable_is_named(monkeypatch, name, complaint):
    monkeypatch.setenv(name, "gpu")
    with pytest.raises(StartupError, match=complaint):
        config_from(argparse.Namespace())


def test_no_two_folders_declare_one_setting():
    assert sum(len(group.model_fields) for group in GROUPS) == len(Config.model_fields)

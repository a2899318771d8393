"""Values that no shell has seen: from a config file, a unit file or `docker --env-file`."""

import json
from pathlib import Path

import pytest

from engine.records.errors import StartupError
from tests.config.test_config import configured


@pytest.mark.parametrize("typed", ["$HOME/x", "${HOME}/x", '"$HOME/x"', "'~/x'", ' "~/x"\r', "“~/x”"])
@pytest.mark.parametrize("origin", ["file", "variable", "flag"])
def test_a_path_means_what_it_would_in_a_shell(tmp_path, monkeypatch, typed, origin):
    file = tmp_path / "warmloop.toml"
    file.write_text(f"data_dir = {json.dumps(typed)}" if origin == "file" else "")
    monkeypatch.setenv("WARMLOOP_CONFIG", f'"{file}"')
    monkeypatch.setenv("WARMLOOP_DATA_DIR", typed if origin == "variable" else "")
    assert configured(*["--data-dir", typed] * (origin == "flag")).data_dir == Path.home() / "x"


def test_any_variable_may_keep_its_quotes(monkeypatch):
    given = {"PORT": '"1"', "BASE_MODEL": "'$HOME/m'", "COMPILE": '"no"', "DEVICE": '"cpu"', "VLLM_ARGS": '"-a" "$b"'}
    for name, value in given.items():
        monkeypatch.setenv(f"WARMLOOP_{name}", value)
    config = configured()
    assert [getattr(config, name.lower()) for name in given] == [1, f"{Path.home()}/m", False, "cpu", '"-a" "$b"']


@pytest.mark.parametrize(
    ("typed", "cause"), [("$NO_SUCH/x", r"\$NO_SUCH is not set"), ('"/x', "stray quote"), ('""', "is empty")]
)
def test_a_path_that_is_unclear_is_refused(typed, cause):
    with pytest.raises(StartupError, match=f"--data-dir is .*{cause}"):
        configured("--data-dir", typed)


def test_a_folder_that_really_has_a_dollar_in_its_name_is_kept(tmp_path):
    (tmp_path / "$HOME").mkdir()
    assert configured("--data-dir", tmp_path / "$HOME").data_dir == tmp_path / "$HOME"

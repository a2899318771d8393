import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from engine.cli import COMMANDS, main


def modules_after(code):
    listed = subprocess.run(
        [sys.executable, "-c", f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(listed.stdout.split())


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_dependency(flag):
    assert not modules_after(f"from engine.cli import main; main([{flag!r}])") & {"numpy", "pydantic", "anyio"}


@pytest.mark.slow
def test_the_server_imports_nothing_slow():
    assert not modules_after("import engine.cli.commands.serve") & {
        "torch",
        "transformers",
        "tinker",
        "ray",
        "huggingface_hub",
    }


def test_the_version_is_the_distributions(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"warmloop {version('warmloop')}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([command, "--help"])
    assert ended.value.code == 0
    assert f"usage: warmloop {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["serve", "--base-modle", "m"], "unknown argument --base-modle: did you mean --base-model?"),
        (["serve", "--port"], "--port: expected one argument"),
        (["srve"], "invalid choice: 'srve'"),
    ],
)
def test_a_misspelling_is_one_line(words, complaint, capsys):
    with pytest.raises(SystemExit) as ended:
        main(words)
    [line] = capsys.readouterr().err.splitlines()
    assert ended.value.code == 2
    assert complaint in line


def test_a_mount_point_is_refused_as_a_destination_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    with pytest.raises(SystemExit, match="is a mount point: name a new folder inside it"):
        main(["backup", str(tmp_path), "--data-dir", str(tmp_path.parent / "absent")])


@pytest.mark.slow
def test_sigterm_leaves_no_half_written_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        words = ["export", "tinker://run/weights/name", tmp_path / "out", "--url", url]
        with subprocess.Popen([sys.executable, "-m", "engine.cli", *words]) as export, silent.accept()[0]:
            assert any(tmp_path.iterdir())
            export.terminate()
            export.wait()
    assert not any(tmp_path.iterdir())

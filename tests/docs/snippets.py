"""Finds the fenced blocks of a page, and runs them as a reader would.

Run as a program, it stands in for the `warmloop` commands that would take over the machine, and checks their flags.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from textwrap import dedent

from engine.api.common.keys import Keys
from engine.cli.flags import config_from
from engine.cli.parser import Parser
from engine.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_DEFAULT_ADDRESS = "127.0.0.1:8000"
_NOT_RUN = {"text", "json", "mermaid", "dockerfile"}

_DRY_RUNS = """
warmloop() {
    case $1 in
        serve | bench | chaos | demo | doctor) PYTHONPATH=$ROOT python -m tests.docs.snippets "$@" ;;
        export) command warmloop "$@" --no-compare ;;
        *) command warmloop "$@" ;;
    esac
}
# The benchmark's own scripts take minutes, so they only read their flags.
python() {
    case "$*" in
        llama.cpp/*) ;;
        "-m engine.bench."*) command python "$@" --help > /dev/null ;;
        *) command python "$@" ;;
    esac
}
# These tools need not be installed. tests/adapters/test_shipping.py runs llama.cpp where it is.
llama-server() { :; }
ollama() { :; }
vllm() { :; }
make() { command make --dry-run --directory "$ROOT" "$@" > /dev/null; }
pip() { (cd "$ROOT" && python -m pip "$@" --dry-run --no-deps --quiet); }
ray() { command ray "$@" --help > /dev/null; }
pytest() { (cd "$ROOT" && command pytest "$@" --collect-only -q > /dev/null); }
"""


def blocks(page):
    """Each block's language and text."""
    return [(language, dedent(text)) for _, language, text in _FENCE.findall(page.read_text(encoding="utf-8"))]


def run_page(page, server):
    """In the working directory. Python blocks share a namespace, and what a shell block exports stays exported."""
    namespace = {"__name__": "__main__"}
    for language, text in blocks(page):
        if language in _NOT_RUN:
            continue
        text = text.replace(_DEFAULT_ADDRESS, server.url.removeprefix("http://"))
        assert all(url == server.url for url in re.findall(r"https?://[\w.:-]+", text)), f"another host in:\n{text}"
        match language:
            case "python":
                exec(compile(text, str(page), "exec"), namespace)
            case "sh":
                _run_shell(text)
            case "toml":
                _load_toml(text)
            case "ini":
                _verify_unit(text)
            case _:
                raise AssertionError(f"{page.name} has a block of the unknown language {language!r}:\n{text}")


def _run_shell(text):
    exported = Path(".exported").absolute()
    subprocess.run(
        ["bash", "-euo", "pipefail", "-c", f'{_DRY_RUNS}\n{text}\nenv -0 > "$0"', exported],
        env=os.environ | {"ROOT": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        check=True,
    )
    os.environ.update(line.split("=", 1) for line in exported.read_text().split("\0") if line)


def _load_toml(text):
    file = Path("block.toml")
    file.write_text(text, encoding="utf-8")
    Keys(file) if "[users." in text else Config(config=file)


def _verify_unit(text):
    unit = Path("block.service").absolute()
    unit.write_text(text.replace("/opt/warmloop/bin", str(Path(sys.executable).parent)), encoding="utf-8")
    if shutil.which("systemd-analyze"):
        done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        assert not done.returncode and unit.name not in done.stderr, done.stderr  # an unknown key is only a warning


def _check_flags(name, words):
    parser = Parser(prog=f"warmloop {name}")
    import_module(f"engine.cli.commands.{name}").add_arguments(parser)
    arguments = parser.parse_args(words)
    if name == "serve":
        vars(arguments).pop("config", None)  # the page shows that file in a block of its own
        config_from(arguments)


if __name__ == "__main__":
    _check_flags(sys.argv[1], sys.argv[2:])

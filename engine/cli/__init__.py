"""The `warmloop` command.

Each subcommand is a module in `commands/` with `add_arguments` and `run`. It is imported only when it is named, so that
the others start quickly.
"""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword

from engine import __version__
from engine.cli.gc_pause import gc_paused
from engine.cli.parser import Parser

COMMANDS = {
    "serve": "Serve the Tinker API.",
    "status": "Show a running server's state and tenants.",
    "prewarm": "Make a running server load its model, and keep it loaded.",
    "unload": "Make a running server save its tenants and free its workers.",
    "runs": "List a running server's sessions and runs, or show one run's history.",
    "stop": "End a session or a run. Its checkpoints stay.",
    "usage": "Show tokens, device time and disk, by day and user.",
    "prune": "Show what ended runs have left on the disk, and remove it.",
    "backup": "Copy a data folder, also while a server is using it.",
    "keys": "Add a user to the keys file, or revoke one.",
    "doctor": "Check this machine, and say what a model would get on it.",
    "demo": "Teach a real model several things at once, with no set-up.",
    "bench": "Measure speed beside a baseline.",
    "chaos": "Kill workers and the server at random, and check that nothing is lost.",
    "import": "Turn a PEFT adapter folder into a tinker:// checkpoint.",
    "export": "Write a checkpoint out for PEFT, vLLM, llama.cpp or Ollama.",
}

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, or else this process's own, which may then also handle the process's signals."""
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = Parser(prog="warmloop", description="A self-hosted server for the Tinker API.")
    parser.add_argument("--version", action="version", version=f"warmloop {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command
    if argv is None and name != "serve":
        # SIGTERM unwinds the stack as Ctrl-C does, so that no child server or half-written folder is left behind.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(name, words[1:])
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _run(name: str, words: list[str]) -> None:
    with gc_paused():
        # This imports numpy, which `--help` should not wait for.
        from engine.records.errors import WarmloopError

        command = import_module(f"engine.cli.commands.{name}_" if iskeyword(name) else f"engine.cli.commands.{name}")
    parser = Parser(prog=f"warmloop {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    try:
        command.run(parser.parse_args(words))
    except WarmloopError as error:
        sys.exit(f"{parser.prog}: {' '.join(str(error).split())}")

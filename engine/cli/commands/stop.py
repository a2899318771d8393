"""`warmloop stop` ends a session or a run, and returns once it has left the runtime."""

import argparse
import json

from engine.cli import remote, tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="A session or a run, whole or as `warmloop runs` shortens it.")
    remote.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    reply = remote.ask(arguments, "POST", "stop", json={"id": arguments.id})
    what = f"{reply['kind']} {reply['id']} of {tables.printable(reply['owner'])}"
    text = f"Stopped {what}. Its checkpoints stay." if reply["was_open"] else f"The {what} had already ended."
    print(json.dumps(reply) if arguments.json else text)

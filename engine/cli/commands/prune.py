"""`warmloop prune` shows what ended runs have left on the disk, and removes it once that is confirmed."""

import argparse
import json
import sys
from contextlib import suppress
from typing import Any

from engine.cli import remote, tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--older-than", metavar="DAYS", type=float, help="Only what has been unused that long. [1]")
    parser.add_argument("--user", metavar="NAME", help="Only this user's.")
    parser.add_argument(
        "--checkpoints",
        choices=["none", "intermediate", "all"],
        help="Ended runs' checkpoints too; `intermediate` spares each run's newest of each kind, and its newest "
        "without a TTL. Those that are published, imported, copied or in use always stay. With `all`, a run that is "
        "left without checkpoints goes too, with its history. [none]",
    )
    parser.add_argument("--yes", action="store_true", help="Remove it without asking.")
    remote.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    criteria = remote.given(
        older_than_days=arguments.older_than, user=arguments.user, checkpoints=arguments.checkpoints
    )
    plan = remote.ask(arguments, "GET", "prune", params=criteria)
    removal = criteria | {"preview": plan["preview"], "ids": [item["id"] for item in plan["items"]]}
    if arguments.json:
        reply = remote.ask(arguments, "POST", "prune", json=removal) if arguments.yes else plan
        print(json.dumps(reply | {"removed": arguments.yes}))
    elif not plan["items"]:
        print("There is nothing to prune. --older-than and --checkpoints widen the search.")
    else:
        print(f"This would remove {tables.size(plan['size_bytes'])}:")
        tables.show(["ID", "Owner", "Model", "Last used", "What", "Size"], map(_row, plan["items"]))
        if arguments.yes or _is_confirmed():
            print(f"\nRemoved {tables.size(remote.ask(arguments, 'POST', 'prune', json=removal)['size_bytes'])}.")
        else:
            print("\nNothing was removed. --yes removes it without asking.")


def _row(item: dict[str, Any]) -> list[object]:
    counts = {"checkpoints": item["checkpoints"], "steps of history": item["steps"]}
    what = ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
    what = what or "a silent session's state and results"
    labels = tables.short_id(item["id"]), item["owner"], ", ".join(item["models"]) or None
    return [*labels, tables.ago(item["last_used_at"]), what, tables.size(item["size_bytes"])]


def _is_confirmed() -> bool:
    with suppress(EOFError):
        return sys.stdin.isatty() and input("\nRemove it for good? [y/N] ").strip().lower() in ("y", "yes")
    return False

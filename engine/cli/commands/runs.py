"""`warmloop runs` lists a server's sessions, each followed by its runs."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from engine.cli import remote, tables

_HEADER = ["ID", "Owner", "Name", "Model", "State", "Last used", "Trained", "Sampled", "Device", "Disk"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--user", metavar="NAME", help="Only this user's. Without an admin's key, you see your own.")
    parser.add_argument("--all", action="store_true", help="Finished sessions too.")
    parser.add_argument("--limit", metavar="N", type=int, help="How many of the sessions that were last used. [100]")
    remote.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    query = remote.given(user=arguments.user, finished=arguments.all, limit=arguments.limit)
    listing = remote.ask(arguments, "GET", "runs", params=query)
    if arguments.json:
        print(json.dumps(listing))
        return
    sessions, total = listing["sessions"], listing["total"]
    rest = f"; --limit {total} lists them all" if total > len(sessions) else ""
    print(f"{'Sessions' if arguments.all else 'Unfinished sessions'}: {total}{rest}")
    tables.show(_HEADER, (row for session in sessions for row in _rows(session)))


def _rows(session: dict[str, Any]) -> Iterator[list[object]]:
    yield _row(session, session["owner"], session["name"], ", ".join(session["models"]) or None)
    for one in session["runs"]:
        yield _row(one, session["owner"], f"rank {one['rank']}" if one["rank"] else "full", one["model"])


def _row(item: dict[str, Any], *labels: str | None) -> list[object]:
    return [
        tables.short_id(item["id"]),
        *labels,
        item["state"],
        tables.ago(item["last_used_at"]),
        *(f"{item[kind]:,}" for kind in ("trained_tokens", "sampled_tokens")),
        tables.device_time(item["device_s"]),
        tables.size(item["disk_bytes"]),
    ]

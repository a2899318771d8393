"""`warmloop runs` lists a server's sessions, each followed by its runs, or writes out one run's history."""

import argparse
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from engine.cli import remote, tables
from engine.records.errors import UserError
from engine.records.history import Step

_LABELS = ["ID", "Owner", "Name", "Model", "State"]
_HEADER = [*_LABELS, "Step", "Loss", "LR", "Last used", "Trained", "Sampled", "Device", "Disk"]
_RUN_COLUMNS = ["id", "name", "model", "rank", "state", "step", "loss", "learning_rate", "diverged"]
_STEPS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="Show this run's history. The id may be a shortened one.")
    parser.add_argument("--user", metavar="NAME", help="Only this user's. Without an admin's key, you see your own.")
    parser.add_argument("--all", action="store_true", help="Finished sessions too.")
    parser.add_argument("--limit", metavar="N", type=int, help="How many of the sessions that were last used. [100]")
    parser.add_argument("--csv", action="store_true", help="Print CSV: a row for each run, or for each step of RUN.")
    remote.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.csv and arguments.json:
        raise UserError("give either --csv or --json")
    if arguments.run is None:
        _list(arguments)
    else:
        _show_history(arguments)


def _list(arguments: argparse.Namespace) -> None:
    query = remote.given(user=arguments.user, finished=arguments.all, limit=arguments.limit)
    listing = remote.ask(arguments, "GET", "runs", params=query)
    sessions, total = listing["sessions"], listing["total"]
    if arguments.json:
        print(json.dumps(listing))
    elif arguments.csv:
        rows = ([*map(one.get, _RUN_COLUMNS), session["owner"]] for session in sessions for one in session["runs"])
        tables.write_csv([*_RUN_COLUMNS, "owner"], rows)
    else:
        rest = f"; --limit {total} lists them all" if total > len(sessions) else ""
        print(f"{'Sessions' if arguments.all else 'Unfinished sessions'}: {total}{rest}")
        if not (total or arguments.all):
            print("--all lists finished sessions too.")
        tables.show(_HEADER, (row for session in sessions for row in _rows(session)))


def _show_history(arguments: argparse.Namespace) -> None:
    query = {} if arguments.csv or arguments.json else {"points": _STEPS_SHOWN}
    history = remote.ask(arguments, "GET", f"runs/{quote(arguments.run.strip(), safe='')}/history", params=query)
    if arguments.json:
        print(json.dumps(history))
    elif arguments.csv:
        columns = list(Step.__struct_fields__)
        rows = ([*map(step.get, columns), history["id"], history["name"]] for step in history["steps"])
        tables.write_csv([*columns, "run", "name"], rows)
    else:
        print(tables.printable(f"{history['name'] or history['id']}: {history['model']}, {_state(history)}"))
        for key, value in (history["metadata"] or {}).items():
            print(tables.printable(f"{key}: {value}"))
        if history["started_from"]:
            print(tables.printable(f"Started from {history['started_from']}"))
        total, shown = history["total_steps"], len(history["steps"])
        print(
            f"Steps: {total:,}" + (f"; --csv or --json gives them all, and here are {shown}" if shown < total else "")
        )
        tables.show(["Step", "Loss", "LR", "Gradient norm", "Tokens", "Sampler gap", ""], map(_step, history["steps"]))
        checkpoints = ([one["path"], one["step"], tables.size(one["size_bytes"])] for one in history["checkpoints"])
        tables.show(["Checkpoint", "Step", "Size"], checkpoints)


def _rows(session: dict[str, Any]) -> Iterator[list[object]]:
    models = ", ".join(session["models"]) or None
    yield _row(session, session["owner"], session["name"], models, session["state"], None, None, None)
    for one in session["runs"]:
        # The session's name, which a run without its own takes, stands in the row above.
        own_name = one["name"] if one["name"] != session["name"] else None
        name = own_name or (f"rank {one['rank']}" if one["rank"] else "full")
        progress = [one["step"], tables.number(one["loss"]), tables.number(one["learning_rate"])]
        yield _row(one, session["owner"], name, one["model"], _state(one), *progress)


def _row(item: dict[str, Any], *cells: object) -> list[object]:
    return [
        tables.short_id(item["id"]),
        *cells,
        tables.ago(item["last_used_at"]),
        *(f"{item[kind]:,}" for kind in ("trained_tokens", "sampled_tokens")),
        tables.device_time(item["device_s"]),
        tables.size(item["disk_bytes"]),
    ]


def _state(one: dict[str, Any]) -> str:
    return f"{one['state']}, diverged" if one["diverged"] else str(one["state"])


def _step(step: dict[str, Any]) -> list[object]:
    return [
        step["step"],
        *(tables.number(step[key]) for key in ("loss", "learning_rate", "grad_norm")),
        f"{step['tokens']:,}",
        tables.number(step["sampler_gap"]),
        "skipped" if step["skipped"] else "diverged" if step["diverged"] else "",
    ]

"""`warmloop usage` prints tokens, device time and disk use, by day and user."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from engine.cli import remote, tables

_HEADER = ["Day (UTC)", "User", "Most on disk", "Model", "Trained", "Prompt", "Sampled", "Device"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--user", metavar="NAME", help="Only this user's. Without an admin's key, you see your own.")
    parser.add_argument("--days", metavar="N", type=int, help="How many, ending with today. [30]")
    remote.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    usage = remote.ask(arguments, "GET", "usage", params=remote.given(user=arguments.user, days=arguments.days))
    if arguments.json:
        print(json.dumps(usage))
        return
    if not usage["days"]:
        print("Nothing was used in that time.")
    tables.show(_HEADER, (row for day in usage["days"] for row in _rows(day)))
    tables.show(
        ["User", "On disk now", "Quota"],
        ([one["owner"], tables.size(one["disk_bytes"]), tables.size(one["limit_bytes"])] for one in usage["stored"]),
    )


def _rows(day: dict[str, Any]) -> Iterator[list[object]]:
    """Yields one day's row for each model. Disk use belongs to no model, so it is shown in the first row."""
    disk = tables.size(day["disk_bytes"])
    if not day["models"]:
        yield [day["day"], day["owner"], disk, *[None] * 5]
    for number, work in enumerate(day["models"]):
        tokens = work["trained_tokens"], work["prefilled_tokens"] + work["cached_tokens"], work["sampled_tokens"]
        amounts = [*(f"{count:,}" for count in tokens), tables.device_time(work["device_s"])]
        yield [day["day"], day["owner"], "" if number else disk, work["model"], *amounts]

"""`warmloop status` prints what the status page shows."""

import argparse
import json
import time
from typing import Any

from engine.cli import remote, tables

_TRANSITIONS_SHOWN = 8
_GIB = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_model_arguments(parser, "all")


def run(arguments: argparse.Namespace) -> None:
    status = remote.ask(arguments, "GET", "status", params=remote.given(model=arguments.model))
    if arguments.json:
        print(json.dumps(status))
        return
    _show(status)
    for other in status.get("models", [])[1:] if arguments.model is None else ():
        print()
        _show(remote.ask(arguments, "GET", "status", params={"model": other["model"]}))


def _show(status: dict[str, Any]) -> None:
    print(f"{status['model']}: {remote.describe(status)}")
    print(f"Tokens: {status['tokens']['trained']:,} trained, {status['tokens']['sampled']:,} sampled")
    if problem := status.get("keys_problem"):
        print(f"Keys: {problem}")
    # vLLM reports no memory, so its limit is 0.
    if (usage := status["usage"]) and usage["memory_limit_bytes"]:
        used, limit = usage["memory_bytes"] / _GIB, usage["memory_limit_bytes"] / _GIB
        print(f"Memory: {used:.1f} of {limit:.1f} GiB on {usage['device']}")
    if len(status["replicas"]) > 1:
        tables.show(["Replica", "Phase", "Runs", "Sequences sent", "Restarts"], map(_replica, status["replicas"]))
    tables.show(
        ["Tenant", "Owner", "Kind", "Phase", "Requests", "Place", "Step", "Loss"], map(_tenant, status["tenant_list"])
    )
    tables.show(["Time", "Event", "State", "Cause"], map(_transition, status["transitions"][-_TRANSITIONS_SHOWN:]))


def _replica(replica: dict[str, Any]) -> list[object]:
    phase = "not answering" if replica["stalled"] else replica["phase"].replace("_", " ")
    return [replica["index"], phase, replica["runs"], replica["routed_sequences"], replica["restarts"]]


def _tenant(tenant: dict[str, Any]) -> list[object]:
    loss = tenant["losses"][-1] if tenant["losses"] else None
    return [
        tables.short_id(tenant["id"]),
        *(tenant[key] for key in ("owner", "kind")),
        "away" if tenant["away"] else tenant["phase"],
        *(tenant[key] for key in ("pending", "place", "step")),
        tables.number(loss),
    ]


def _transition(step: dict[str, Any]) -> list[object]:
    return [time.strftime("%H:%M:%S", time.localtime(step["time"])), step["event"], step["dest"], step["cause"]]

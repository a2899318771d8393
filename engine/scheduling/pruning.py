"""Finds what ended runs have left on the disk, for `warmloop prune`.

A script that just ends never finishes its session, so that keeps its runs' state and its results for `--run-retention`.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, TypeAlias

from engine.scheduling.presence import Presence
from engine.store import Checkpoint, Run, Store

WhichCheckpoints: TypeAlias = Literal["none", "intermediate", "all"]


@dataclass(frozen=True)
class Leftover:
    """A silent session, or some checkpoints of one ended run."""

    id: str
    owner: str
    models: list[str]
    last_used_at: float
    size_bytes: int
    checkpoints: tuple[Checkpoint, ...] = ()


def find_leftovers(
    store: Store, presence: Presence, *, age_s: float, session_timeout_s: float, checkpoints: WhichCheckpoints
) -> list[Leftover]:
    """Those unused for `age_s`. A session has to be silent for the timeout too, so a live one is never among them."""
    abandoned = set(presence.abandoned(session_timeout_s, max(age_s - session_timeout_s, 0)))
    found = []
    for session in store.sessions.unfinished():
        if session.id in abandoned:
            runs = store.runs.page(session_id=session.id).items
            size_bytes = store.holdings.of_session(session.owner, session.id)
            size_bytes += sum(map(store.state_bytes, runs))
            heard_at = presence.clients[session.id].heard_at
            found.append(Leftover(session.id, session.owner, store.sessions.models(session.id), heard_at, size_bytes))
    if checkpoints == "none":
        return found

    by_run: defaultdict[str, list[Checkpoint]] = defaultdict(list)  # newest first
    for checkpoint in store.checkpoints.page().items:
        by_run[checkpoint.run_id].append(checkpoint)
    for run_id, saved in by_run.items():
        run = store.runs.get(run_id)
        if _has_ended(run, abandoned) and run.last_request_at <= time.time() - age_s:
            newest = {one.kind: one for one in reversed(saved)}.values() if checkpoints == "intermediate" else ()
            in_use = {one.folder for one in saved if store.folders.sessions_using(one.folder) - abandoned}
            if old := tuple(one for one in saved if not (one.public or one.folder in in_use or one in newest)):
                size_bytes = sum(one.size_bytes for one in old)
                found.append(Leftover(run.id, run.owner, [run.base_model], run.last_request_at, size_bytes, old))
    return found


def _has_ended(run: Run, abandoned: set[str]) -> bool:
    """An import or a copy has no session, and never ran."""
    return run.session_id is not None and (run.closed or run.session_id in abandoned)

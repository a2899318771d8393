"""Pruning finds what ended runs have left on the disk, and removes it, for `warmloop prune`.

A script that simply exits never finishes its session, which then keeps its runs' state and its results for
`--run-retention`.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import anyio

from engine.scheduling.accounts.presence import Presence
from engine.store import Checkpoint, Run, Store
from engine.store.checkpoints import DELETED_AT_ONCE
from engine.store.history import STEP_BYTES

WhichCheckpoints: TypeAlias = Literal["none", "intermediate", "all"]


@dataclass(frozen=True)
class Leftover:
    """A silent session, or what one ended run has left: some checkpoints, and its history if those are all."""

    id: str
    owner: str
    models: list[str]
    last_used_at: float
    size_bytes: int
    checkpoints: tuple[Checkpoint, ...] = ()
    # This counts the steps of the history that goes.
    steps: int = 0

    @property
    def is_session(self) -> bool:
        return not (self.checkpoints or self.steps)

    def with_only(self, checkpoints: Sequence[Checkpoint], steps: int = 0) -> "Leftover":
        size_bytes = sum(one.size_bytes for one in checkpoints) + steps * STEP_BYTES
        return replace(self, size_bytes=size_bytes, checkpoints=tuple(checkpoints), steps=steps)


@dataclass(frozen=True)
class Preview:
    """The leftovers that an admin was shown. Nothing else is removed when they confirm."""

    id: str
    admin: str
    checkpoints: WhichCheckpoints
    leftovers: list[Leftover]


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """A search for what has been unused for `age_s`.

    Whatever was used within the session timeout counts as live, however small that age is.
    """

    store: Store
    presence: Presence
    age_s: float
    session_timeout_s: float
    checkpoints: WhichCheckpoints

    async def find(self) -> list[Leftover]:
        abandoned = self._abandoned()
        found = []
        for session in await self.store.database.in_thread(self.store.sessions.unfinished):
            if session.id in abandoned:
                runs = self.store.runs.page(session_id=session.id).items
                size_bytes = self.store.holdings.of_session(session.owner, session.id)
                size_bytes += sum(map(self.store.state_bytes, runs))
                models = self.store.sessions.models(session.id)
                found.append(Leftover(session.id, session.owner, models, abandoned[session.id], size_bytes))
                await anyio.lowlevel.checkpoint()
        if self.checkpoints != "none":
            found += await self.store.database.in_thread(lambda: list(self._ended_runs(abandoned)))
        return found

    async def delete_checkpoints(self, leftovers: list[Leftover]) -> list[Leftover]:
        """Deletes the leftovers' checkpoints, and returns those that went.

        Other requests run between the batches, so each checkpoint is checked once more.
        """
        doomed = [checkpoint for leftover in leftovers for checkpoint in leftover.checkpoints]
        deleted: defaultdict[str, list[Checkpoint]] = defaultdict(list)
        for start in range(0, len(doomed), DELETED_AT_ONCE):
            abandoned = self._abandoned()
            batch = [
                checkpoint
                for checkpoint in doomed[start : start + DELETED_AT_ONCE]
                if self.store.checkpoints.find(checkpoint.path) == checkpoint
                and self._has_ended(self.store.runs.get(checkpoint.run_id), abandoned)
                and self._is_unused(checkpoint, abandoned)
            ]
            await self.store.checkpoints.delete(*batch)
            for checkpoint in batch:
                deleted[checkpoint.run_id].append(checkpoint)
            await anyio.lowlevel.checkpoint()
        return [leftover.with_only(deleted[leftover.id]) for leftover in leftovers if leftover.id in deleted]

    async def delete_histories(self, leftovers: list[Leftover], removed: list[Leftover]) -> list[Leftover]:
        """Forgets the leftovers' runs that have nothing left but a history, and returns `removed` with those added."""
        by_id = {leftover.id: leftover for leftover in removed}
        forgotten = await self.store.sessions.forget_runs([leftover.id for leftover in leftovers if leftover.steps])
        for leftover in leftovers:
            if leftover.id in forgotten:
                checkpoints = by_id[leftover.id].checkpoints if leftover.id in by_id else ()
                by_id[leftover.id] = leftover.with_only(checkpoints, leftover.steps)
        await self.store.history.purge()
        return list(by_id.values())

    def _abandoned(self) -> dict[str, float]:
        """Returns the silent sessions, each with the time at which it was last heard from."""
        silent = self.presence.abandoned(self.session_timeout_s, max(self.age_s - self.session_timeout_s, 0))
        return {session_id: self.presence.clients[session_id].heard_at for session_id in silent}

    def _ended_runs(self, abandoned: dict[str, float]) -> Iterator[Leftover]:
        # Each run's checkpoints are listed newest first.
        by_run: defaultdict[str, list[Checkpoint]] = defaultdict(list)
        for checkpoint in self.store.checkpoints.page().items:
            by_run[checkpoint.run_id].append(checkpoint)
        live_sessions = {session.id for session in self.store.sessions.unfinished()} - abandoned.keys()
        for run in self.store.runs.page().items:
            if self._has_ended(run, abandoned):
                saved = by_run[run.id]
                spared = _final_paths(saved) if self.checkpoints == "intermediate" else set()
                old = [one for one in saved if one.path not in spared and self._is_unused(one, abandoned)]
                goes_whole = self.checkpoints == "all" and old == saved and run.session_id not in live_sessions
                steps = self.store.history.count(run.id) if goes_whole else 0
                if old or steps:
                    used_at = max([run.last_request_at, *(one.used_at or 0 for one in old)])
                    yield Leftover(run.id, run.owner, [run.base_model], used_at, 0).with_only(old, steps)

    def _has_ended(self, run: Run, abandoned: dict[str, float]) -> bool:
        """Returns whether the run ended at least `age_s` ago. An import or a copy never ran, so it never ends."""
        is_over = run.session_id is not None and (run.closed or run.session_id in abandoned)
        return is_over and run.last_request_at <= time.time() - self.age_s

    def _is_unused(self, checkpoint: Checkpoint, abandoned: dict[str, float]) -> bool:
        folders, now = self.store.folders, time.time()
        return (
            not checkpoint.public
            and (checkpoint.used_at or 0) <= now - self.age_s
            and not folders.is_served(checkpoint.folder, since=now - self.session_timeout_s)
            and all(session_id in abandoned for session_id in folders.sessions_using(checkpoint.folder))
        )


def as_shown(found: list[Leftover], shown: list[Leftover]) -> list[Leftover]:
    """Returns what of `found` is among `shown`: the very checkpoints and steps, and sessions silent since then."""
    sessions = {(leftover.id, leftover.last_used_at) for leftover in shown if leftover.is_session}
    histories = {(leftover.id, leftover.steps) for leftover in shown}
    checkpoints = {(one.path, one.folder) for leftover in shown for one in leftover.checkpoints}
    both = [leftover for leftover in found if (leftover.id, leftover.last_used_at) in sessions]
    for leftover in found:
        common = [one for one in leftover.checkpoints if (one.path, one.folder) in checkpoints]
        steps = leftover.steps if (leftover.id, leftover.steps) in histories else 0
        if common or steps:
            both.append(leftover.with_only(common, steps))
    return both


def _final_paths(newest_first: list[Checkpoint]) -> set[str]:
    """Returns a run's newest checkpoint of each kind and, where that will expire, also the newest that will not."""
    newest = {one.kind: one.path for one in reversed(newest_first)}
    lasting = {one.kind: one.path for one in reversed(newest_first) if one.expires_at is None}
    return {*newest.values(), *lasting.values()}

"""This module stores rollouts and their calls. The server keeps nothing of a rollout in memory between its calls.

A call's row holds only the tokens that it added to those of its parent, so a rollout's rows form a tree.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from engine.records.base import decode
from engine.records.images import Images
from engine.records.rollouts import PromptImages
from engine.store.database import Database, as_json
from engine.store.samplers import Samplers, StoredSampler

_EXPIRED_AT_ONCE = 256


class Rollout(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the table `rollouts`, whose columns `schema.sql` explains."""

    id: str
    owner: str
    sampling_params: dict[str, Any]
    record_stability_info: bool
    keep_reasoning: bool
    metadata: dict[str, Any]
    created_at: float
    used_at: float
    calls: int = 0
    tokens: int = 0


class CallLink(msgspec.Struct, frozen=True, kw_only=True):
    """The columns of `rollout_calls` that a later call needs in order to go on from this one."""

    number: int
    has_reasoning: bool
    is_answered: bool


class StoredCall(CallLink, frozen=True, kw_only=True):
    """A row of the table `rollout_calls`."""

    rollout_id: str
    parent: int | None
    messages_key: str
    attempt: int
    reply_key: str
    reasoning_key: str
    images: bytes | None
    tokens: bytes
    record: bytes


class _Segment(msgspec.Struct, frozen=True):
    images: bytes | None
    tokens: bytes


class Rollouts:
    def __init__(self, database: Database, samplers: Samplers) -> None:
        self._database = database
        self._samplers = samplers

    def add(self, rollout: Rollout, sampler: StoredSampler) -> None:
        """Stores a rollout with a sampler of its own, which holds the weights for as long as the rollout lives."""
        with self._database.transaction():
            self._database.insert("rollouts", **msgspec.structs.asdict(rollout))
            self._samplers.add(msgspec.structs.replace(sampler, id=rollout.id, session_id=rollout.id))

    def find(self, rollout_id: str) -> Rollout | None:
        return self._database.row(Rollout, "SELECT * FROM rollouts WHERE id = ?", rollout_id)

    def count(self, owner: str) -> int:
        return int(self._database.value("SELECT count(*) FROM rollouts WHERE owner = ?", owner))

    def of_owner(self, owner: str) -> list[Rollout]:
        return self._database.rows(Rollout, "SELECT * FROM rollouts WHERE owner = ? ORDER BY rowid", owner)

    def pinned_versions(self, run_id: str) -> tuple[str, ...]:
        """Returns the run's unnamed versions that open rollouts sample from."""
        select = "SELECT DISTINCT version FROM samplers WHERE run_id = ? AND id = session_id AND version NOT NULL"
        return tuple(self._database.column(select, run_id))

    def mark_used(self, rollout_id: str) -> None:
        self._database.write("UPDATE rollouts SET used_at = ? WHERE id = ?", time.time(), rollout_id)

    def unused_since(self, moment: float) -> list[str]:
        return self._database.column("SELECT id FROM rollouts WHERE used_at < ? LIMIT ?", moment, _EXPIRED_AT_ONCE)

    def delete(self, rollout_id: str) -> None:
        """Deletes a rollout, even on a full disk. A trigger deletes all that belongs to it."""
        self._database.freeing(lambda: self._database.write("DELETE FROM rollouts WHERE id = ?", rollout_id))

    def call_with_reply(self, rollout_id: str, reply_key: str, reasoning_key: str) -> CallLink | None:
        """Returns the last call that has this key. One that has the same reasoning too comes before any other."""
        select = """SELECT number, has_reasoning, is_answered FROM rollout_calls WHERE rollout_id = ? AND reply_key = ?
            ORDER BY reasoning_key = ? DESC, number DESC LIMIT 1"""
        return self._database.row(CallLink, select, rollout_id, reply_key, reasoning_key)

    def last_attempt(self, rollout_id: str, messages_key: str) -> int:
        select = "SELECT ifnull(max(attempt), 0) FROM rollout_calls WHERE rollout_id = ? AND messages_key = ?"
        return int(self._database.value(select, rollout_id, messages_key))

    def unanswered_attempts(self, rollout_id: str, messages_key: str) -> set[int]:
        select = "SELECT attempt FROM rollout_calls WHERE rollout_id = ? AND messages_key = ? AND NOT is_answered"
        return set(self._database.column(select, rollout_id, messages_key))

    def mark_answered(self, rollout_id: str, numbers: Iterable[int]) -> None:
        update = "UPDATE rollout_calls SET is_answered = true WHERE rollout_id = ? AND number = ?"
        self._database.write_many(update, ((rollout_id, number) for number in numbers))

    def make_room(
        self, rollout: Rollout, messages_key: str, attempt: int, follows: int | None, count: int
    ) -> list[int]:
        """Returns the numbers for an attempt's replies, which the caller adds in the same transaction.

        Any unanswered replies of that attempt are deleted, and their numbers come first. A call's number is always
        higher than that of the call that it follows.
        """
        delete = """DELETE FROM rollout_calls WHERE rowid IN (
                SELECT rowid FROM rollout_calls WHERE rollout_id = ? AND messages_key = ? AND attempt = ?
                AND NOT is_answered AND +number > ifnull(?, -1) ORDER BY +number LIMIT ?
            ) RETURNING number, length(tokens) / 4"""
        lengths = dict(map(tuple, self._database.raw_rows(delete, rollout.id, messages_key, attempt, follows, count)))
        if lengths:
            update = "UPDATE rollouts SET calls = calls - ?, tokens = tokens - ? WHERE id = ?"
            self._database.write(update, len(lengths), sum(lengths.values()), rollout.id)
        return [*sorted(lengths), *range(rollout.calls, rollout.calls + count - len(lengths))]

    def sequence_up_to(self, rollout_id: str, number: int) -> tuple[bytes, Images | None]:
        """Returns the int32 tokens and the images of a call's prompt and reply."""
        select = """
            WITH RECURSIVE path AS (
                SELECT number, parent, images, tokens FROM rollout_calls WHERE rollout_id = ?1 AND number = ?2
                UNION ALL
                SELECT calls.number, calls.parent, calls.images, calls.tokens
                FROM path JOIN rollout_calls AS calls ON calls.rollout_id = ?1 AND calls.number = path.parent
            )
            SELECT images, tokens FROM path"""
        segments = self._database.rows(_Segment, select, rollout_id, number)[::-1]
        spans = [span for each in segments if each.images for span in decode(each.images, PromptImages).spans]
        images = Images(tuple(spans), self.files(rollout_id, {span.image.sha256 for span in spans})) if spans else None
        return b"".join(each.tokens for each in segments), images

    def files(self, rollout_id: str, hashes: Iterable[str]) -> dict[str, bytes]:
        select = """SELECT sha256, content FROM rollout_images
            WHERE rollout_id = ? AND sha256 IN (SELECT value FROM json_each(?))"""
        rows = self._database.raw_rows(select, rollout_id, as_json(list(hashes)))
        return {row["sha256"]: row["content"] for row in rows}

    def calls(self, rollout_id: str) -> list[StoredCall]:
        select = "SELECT * FROM rollout_calls WHERE rollout_id = ? ORDER BY number"
        return self._database.rows(StoredCall, select, rollout_id)

    def add_call(self, owner: str, call: StoredCall, length: int, files: Mapping[str, bytes]) -> None:
        """Stores a call whose sequence has `length` tokens, with the image files that it added."""
        is_branch = "SELECT 1 FROM rollout_calls WHERE rollout_id = ? AND number > ?2 AND parent = ?2 LIMIT 1"
        with self._database.transaction():
            # A second call on one parent begins another sequence, which repeats all of the parent's tokens.
            # A token takes four bytes.
            gained = length if self._database.value(is_branch, call.rollout_id, call.parent) else len(call.tokens) // 4
            self._database.insert("rollout_calls", owner=owner, **msgspec.structs.asdict(call))
            for sha256, content in files.items():
                insert = "INSERT OR IGNORE INTO rollout_images VALUES (?, ?, ?, ?)"
                self._database.write(insert, call.rollout_id, sha256, owner, content)
            update = "UPDATE rollouts SET calls = calls + 1, tokens = tokens + ?, used_at = ? WHERE id = ?"
            self._database.write(update, gained, time.time(), call.rollout_id)

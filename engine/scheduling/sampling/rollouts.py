"""This module opens rollouts within their limits, knows which of their calls are running, and ends them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio

from engine.records.errors import NotFoundError, UserError
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.settings import SchedulingSettings
from engine.store import Store, StoredSampler
from engine.store.rollouts import Rollout

MAX_CALLS = 4096
# This bounds the tokens of all a rollout's sequences together, which are read back in one reply.
MAX_TOKENS = 2**23
# A version that a rollout holds stays on the disk beyond the budget for unnamed versions.
MAX_VERSIONS_PER_RUN = 128


class RunningCall(NamedTuple):
    messages_key: str
    # This counts the calls that have had these messages, from 1.
    attempt: int
    # This is cancelled when the rollout is deleted.
    scope: anyio.CancelScope


def no_such_rollout() -> NotFoundError:
    return NotFoundError("there is no such rollout: it never existed, was deleted or has expired")


class OpenRollouts:
    def __init__(self, settings: SchedulingSettings, store: Store, disk_quota: DiskQuota) -> None:
        self._settings = settings
        self._store = store
        self._disk_quota = disk_quota
        # The key is the rollout's id. A rollout is here only while it has running calls.
        self._running: dict[str, list[RunningCall]] = {}
        self._started_at = time.time()

    async def open(self, rollout: Rollout, sampler: StoredSampler) -> None:
        self._disk_quota.check_keeping(rollout.owner)
        advice = "delete each rollout once you have read it. GET /api/v1/rollouts lists them"
        if self._store.rollouts.count(rollout.owner) >= (most := self._settings.max_open_rollouts):
            raise UserError(f"you have {most} open rollouts, which is the limit (--max-open-rollouts): {advice}")
        if sampler.run_id and sampler.version:
            pinned = self._store.rollouts.pinned_versions(sampler.run_id)
            if sampler.version not in pinned and len(pinned) >= MAX_VERSIONS_PER_RUN:
                raise UserError(f"open rollouts hold {len(pinned)} versions of this run, which is the limit: {advice}")
        self._store.rollouts.add(rollout, sampler)
        await self._store.database.durable()

    def check_room(self, rollout: Rollout, calls: int, prompt_tokens: int) -> None:
        """Raises `UserError` unless the rollout can record that many further calls with such a prompt."""
        self._disk_quota.check_keeping(rollout.owner)
        if rollout.calls + len(self._running.get(rollout.id, ())) + calls > MAX_CALLS:
            raise UserError(f"a rollout may have {MAX_CALLS:,} calls, and this one has reached that: open another")
        if rollout.tokens + calls * prompt_tokens > MAX_TOKENS:
            raise UserError(
                f"a rollout's sequences may have {MAX_TOKENS:,} tokens in all, and this one has {rollout.tokens:,}: "
                "open another"
            )

    @contextmanager
    def running(self, rollout_id: str, messages_key: str) -> Iterator[RunningCall]:
        """Counts a call as running, which it is until it has been answered.

        If an earlier attempt at these messages was stored but never answered, this call is its retry and repeats it.
        """
        if self._store.rollouts.find(rollout_id) is None:
            raise no_such_rollout()
        running = self._running.setdefault(rollout_id, [])
        earlier = [each.attempt for each in running if each.messages_key == messages_key]
        last = max([self._store.rollouts.last_attempt(rollout_id, messages_key), *earlier])
        lost = self._store.rollouts.unanswered_attempts(rollout_id, messages_key).difference(earlier)
        call = RunningCall(messages_key, min(lost, default=last + 1), anyio.CancelScope())
        running.append(call)
        try:
            yield call
        finally:
            running.remove(call)
            if not running:
                del self._running[rollout_id]

    async def delete(self, rollout_id: str) -> None:
        self._store.rollouts.delete(rollout_id)
        for call in self._running.get(rollout_id, ()):
            call.scope.cancel()
        await self._store.database.durable()

    def expires_at(self, rollout: Rollout) -> float:
        # After a restart each rollout has its whole lifetime again, since nobody could use it meanwhile.
        return max(rollout.used_at, self._started_at) + self._settings.rollout_lifetime

    def delete_expired(self) -> None:
        if (moment := time.time() - self._settings.rollout_lifetime) < self._started_at:
            return
        for rollout_id in self._store.rollouts.unused_since(moment):
            if rollout_id in self._running:
                self._store.rollouts.mark_used(rollout_id)
            else:
                self._store.rollouts.delete(rollout_id)

"""The server's periodic clean-up.

Each chore runs even if another has failed, because on a full disk some chores fail while others make room.
"""

import inspect
import itertools
from collections.abc import Callable

import anyio
import structlog

from engine.records.errors import ServerError
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.queue.futures import Futures
from engine.scheduling.sampling.rollouts import OpenRollouts
from engine.store import Store
from engine.store.reserve import RESERVE_BYTES

ROUND_S = 1
_ROUNDS_PER_USAGE_REFRESH = 10

log = structlog.get_logger()


async def keep_house(
    store: Store,
    futures: Futures,
    presence: Presence,
    disk_quota: DiskQuota,
    rollouts: OpenRollouts,
    on_expiry: Callable[[], None],
) -> None:
    """Runs every chore once a round, until it is cancelled. `on_expiry` is called when checkpoints have expired."""

    def expire_checkpoints() -> None:
        if store.checkpoints.delete_expired():
            on_expiry()

    chores: list[Callable[[], object]] = [
        expire_checkpoints,
        store.uploads.delete_expired,
        store.responses.delete_expired,
        rollouts.delete_expired,
        store.journal.purge,
        store.history.purge,
        store.journal.sampling_records.delete_expired,
        disk_quota.shed_records,
        store.folders.collect,
        store.database.tidy,
        futures.tidy,
        presence.store_heartbeats,
        store.usage.write,
    ]
    reported = was_full = False
    for number in itertools.count():
        await anyio.sleep(ROUND_S)
        failure = None
        refreshes_usage = number % _ROUNDS_PER_USAGE_REFRESH == 0
        for chore in [*chores, store.refresh_usage] if refreshes_usage else chores:
            try:
                result = chore()
                if inspect.isawaitable(result):
                    await result
            except ServerError as error:
                failure = error
        # A spell of failures is logged once, and not in every round.
        if failure and not reported:
            log.warning("housekeeping failed", reason=str(failure))
        reported = failure is not None
        is_full = store.database.reserve.free_bytes < RESERVE_BYTES
        if is_full and not was_full:
            log.warning("the disk is full: delete checkpoints, or see `warmloop prune`", data_dir=str(store.root))
        was_full = is_full

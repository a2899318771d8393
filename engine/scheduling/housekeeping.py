"""The periodic clean-up. Each chore stands alone, since on a full disk some fail while others make room."""

import inspect
import itertools
from collections.abc import Callable

import anyio
import structlog

from engine.records.errors import ServerError
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.queue.futures import Futures
from engine.store import Store
from engine.store.reserve import RESERVE_BYTES

ROUND_S = 1
_MEASURED_EVERY = 10  # rounds

log = structlog.get_logger()


async def keep_house(
    store: Store, futures: Futures, presence: Presence, disk_quota: DiskQuota, on_expiry: Callable[[], None]
) -> None:
    def expire_checkpoints() -> None:
        if store.checkpoints.delete_expired():
            on_expiry()

    chores: list[Callable[[], object]] = [
        expire_checkpoints,
        store.uploads.delete_expired,
        store.journal.purge,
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
        for chore in chores if number % _MEASURED_EVERY else [*chores, store.refresh_usage]:
            try:
                if inspect.isawaitable(result := chore()):
                    await result
            except ServerError as error:
                failure = error
        if failure and not reported:  # once for each spell of failures, not every second
            log.warning("housekeeping failed", reason=str(failure))
        reported = failure is not None
        is_full = store.database.reserve.free_bytes < RESERVE_BYTES
        if is_full and not was_full:
            log.warning("the disk is full: delete checkpoints, or see `warmloop prune`", data_dir=str(store.root))
        was_full = is_full

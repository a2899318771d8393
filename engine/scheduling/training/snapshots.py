"""A snapshot saves a run's state and cuts its journal there. One that fails loses nothing, since the journal stays."""

import math

import anyio
import structlog

from engine.records.errors import WarmloopError
from engine.records.training import Save
from engine.records.weights import Stored
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.training.lane import TrainingLane

SHORTEST_INTERVAL_S = 300
# At this rate, a device that does nothing but train writes 4.5 GB of snapshots an hour.
_BYTES_PER_REPLAY_S = 1.25e6
_LONGEST_REPLAY_S = 600

log = structlog.get_logger()


def replay_s_worth(snapshot_bytes: float) -> float:
    """Returns how much device time a run must have to replay before a snapshot of this size is worth writing."""
    return min(snapshot_bytes / _BYTES_PER_REPLAY_S, _LONGEST_REPLAY_S)


class Snapshotter:
    """Takes the snapshots of one run, one at a time."""

    def __init__(self, lane: TrainingLane, context: LaneContext) -> None:
        self._lane = lane
        self._store = context.store
        self._metrics = context.metrics
        self._meter = context.meter
        self._lock = anyio.Lock(fast_acquire=True)
        # This is the size of the last snapshot. Until there has been one, the clock alone decides.
        self._size_bytes = 0

    async def take_if_due(self, interval_s: float | None) -> None:
        """Takes a snapshot if one is due. Without an interval, that depends on what a replay would cost."""
        journal = self._lane.journal
        if interval_s is None:
            interval_s = SHORTEST_INTERVAL_S if journal.replay_s >= replay_s_worth(self._size_bytes) else math.inf
        if self._lane.is_open and journal.is_due(interval_s):
            await self.take()

    async def take(self, leaving: bool = False) -> None:
        """Saves the run as of the last job sent. A run that is `leaving` its slot saves all of its versions too."""
        lane, journal = self._lane, self._lane.journal
        async with self._lock:
            link = lane.link
            covered = lane.sent_jobs()
            recalls = lane.recalls
            journal.dirty_since = None
            if link is None or not (covered or (leaving and journal.has_published)):
                return
            attempts = list(lane.in_flight.values())
            covered_s = journal.replay_s
            folder = self._store.folders.new()
            pinned = self._store.rollouts.pinned_versions(lane.tenant)
            save = Save(lane.tenant, str(folder), "gradients", "all" if leaving else "recent", pinned)
            call = link.send(save, user=lane.owner)
            try:
                stored = await call.result()
                assert isinstance(stored, Stored)
                # The covered jobs' outcomes must be stored before their journal entries go.
                for attempt in attempts:
                    await attempt.ended.wait()
                if lane.link is link and lane.recalls == recalls:
                    self._commit(stored, covered)
                    journal.replay_s -= covered_s
                    await self._store.journal.purge()
            except WarmloopError as error:
                log.warning("snapshot failed", tenant=lane.tenant, user=lane.owner, reason=str(error))
                journal.mark_dirty()
            finally:
                self._store.folders.abandon(folder)
                if call.device_s:
                    self._meter.add_to_run(lane.run, lane.base_model, device_s=call.device_s)

    def _commit(self, stored: Stored, covered: list[Job]) -> None:
        with self._store.database.transaction():
            self._store.runs.set_snapshot(self._lane.run, stored)
            if covered:
                position = max(job.entry.position for job in covered)
                self._store.journal.cut(self._lane.run, position)
                self._lane.history.store_with_snapshot(position)
        for job in covered:
            self._lane.journal.jobs.pop(job, None)
        self._size_bytes = stored.size_bytes
        self._metrics.snapshots.inc()
        self._metrics.snapshot_bytes.inc(stored.size_bytes)

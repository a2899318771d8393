"""Decides which training passes get a CUDA graph, and counts the graphs' memory in the memory budget.

Small sizes are captured at the start. A larger one is captured when micro-batches need it, and recomputes as many
layers as it must to fit in the memory that is spare then. All of them share one pool, which is as large as the largest
needs. The budget can take that pool back, and the graphs are then captured again as they are needed.

The pool may fill nearly all that is spare, and nothing else can use its memory between passes. So it does not rely on
the budget alone, but asks the allocator what is free before each capture.
"""

from collections import Counter

import structlog
import torch

from engine.worker.batch.packed import Mode, PackedBatch
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.correction import BudgetCorrection
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.graphs import bucket_sizes
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Recompute

log = structlog.get_logger()

# The pool takes at most this share of the spare memory, so that a small request for memory does not cost the graphs.
_POOL_SHARE = 0.95
# The gaps between its tensors make the pool up to this share larger than they are.
_GAPS_SHARE = 0.03
# A capture takes as long as a pass without a graph. So after the pool has been taken back, or after a pass that no
# graph can run, it grows only once so many passes in a row could have used it.
_PATIENCE = 2
# A pool that is taken back before it has run so many passes for each capture has not paid. The patience then doubles,
# up to the second number, so that graphs and other needs cannot keep taking the memory from each other.
_PASSES_THAT_PAY = 3
_MOST_PATIENCE = 64
# A size is captured again if it could then recompute this share of the layers less.
_WORTH_RECAPTURING = 1 / 6
# After so many turns of sampling alone, a pool that has grown gives way even to idle prefixes.
_STALE_TURNS = 256


class TrainingGraphs:
    """The consumer of the memory budget that holds the training graphs' activations."""

    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget, correction: BudgetCorrection) -> None:
        self._model = model
        self._plan = plan
        self._budget = budget
        self._correction = correction
        self._activations = Activations.of(model)
        # The graph of each size recomputes this much.
        self._captured: dict[int, Recompute] = {}
        # The passes of each size that has no graph of its own have run so many rows of padding in larger ones.
        self._padding_rows = Counter[int]()
        self._suitable_passes = self._patience = _PATIENCE
        # The present pool must run this many more passes to pay for its captures on demand.
        self._owed_passes = 0
        self._idle_turns = 0
        self._pool_bytes = 0
        # At the last capture, the allocator had this much less than the budget counted as free.
        self._missing_bytes = 0
        # The warm-up turns this off, so that it also compiles the kernels of passes without a graph.
        self.captures_on_demand = True
        if model.graphs:
            model.graphs.reserve_for_training(plan.most_graph_tokens)

    @property
    def device_bytes(self) -> int:
        return self._charged_bytes(self._pool_bytes) if self._pool_bytes else 0

    @property
    def counted_free_bytes(self) -> int:
        """What the budget would count as free, were the pool not charged for the memory that is missing."""
        return self._budget.free_bytes + (self._missing_bytes if self._pool_bytes else 0)

    def capture_small_sizes(self) -> None:
        """Captures the sizes up to the plan's `graph_tokens`, unless there are graphs already or memory is short."""
        if not self._model.graphs or self._captured:
            return
        if self._budget.make_room(self._charged_bytes(self._plan.graph_bytes), Cost.VERSIONS):
            try:
                for rows in reversed(bucket_sizes(Mode.TRAIN, self._plan.graph_tokens)):
                    self._capture(rows, KEEP_ALL)
            except torch.OutOfMemoryError:
                if self._model.shard.group:
                    raise  # The other shards would have graphs that this one lacks.
                self.release_after_failure()

    def room_bytes(self, other_bytes: int) -> int:
        """Returns how large the pool could be, if `other_bytes` are needed beside it."""
        spare_bytes = self._budget.available_bytes(Cost.VERSIONS, self) + self.device_bytes - other_bytes
        fitting_bytes = min(spare_bytes * _POOL_SHARE, (spare_bytes - self._missing_bytes) / (1 + _GAPS_SHARE))
        # However many idle tenants there are, the graphs get the share that the plan gives them.
        beside_tenants = self._budget.available_bytes(Cost.IDLE_SLOTS, self) + self.device_bytes - self._missing_bytes
        planned_bytes = self._plan.graph_bytes if 2 * self._plan.graph_bytes <= beside_tenants else 0
        return max(int(max(fitting_bytes, planned_bytes) * self._correction.trusted_share), self._pool_bytes)

    def prepare(self, batch: PackedBatch, other_bytes: int) -> bool:
        """Returns whether the batch runs as a graph, after capturing one for it if that is worth it."""
        graphs = self._model.graphs
        if graphs and batch.mode is Mode.TRAIN and self.captures_on_demand:
            if rows := graphs.training_rows(batch):
                self._suitable_passes += 1
                self._improve(rows, other_bytes)
            else:
                self._suitable_passes = 0
        is_graphed = self._model.runs_as_graph(batch)
        self._owed_passes -= is_graphed
        return is_graphed

    def note_turn(self, is_training: bool) -> None:
        self._idle_turns = 0 if is_training else self._idle_turns + 1

    def release(self) -> None:
        if self._model.graphs and self._captured:
            self._model.device.wait()
            self._model.graphs.release_training()
            self._captured.clear()
            self._padding_rows.clear()
            self._patience = min(2 * self._patience, _MOST_PATIENCE) if self._owed_passes > 0 else _PATIENCE
            self._pool_bytes = self._suitable_passes = self._owed_passes = 0

    def release_after_failure(self) -> bool:
        """Drops the graphs after one has run out of memory, and returns whether there were any."""
        if not self._captured:
            return False
        log.warning("out of memory in a training graph", pool_bytes=self._pool_bytes)
        self.release()
        return True

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= self._cost else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not self._cost or not self.device_bytes:
            return False
        self.release()
        return True

    @property
    def _cost(self) -> Cost:
        if self._pool_bytes <= self._plan.graph_bytes:
            return Cost.IDLE_SLOTS
        return Cost.NOTHING if self._idle_turns > _STALE_TURNS else Cost.TRAINING_GRAPHS

    def _improve(self, rows: int, other_bytes: int) -> None:
        """Captures a graph of this size if that pays, given the graphs that there are."""
        assert self._model.graphs
        if padding_rows := self._model.graphs.padded_rows(rows) - rows:
            # A larger graph serves until its padding has cost as much time as a capture would.
            self._padding_rows[rows] += padding_rows
            if self._padding_rows[rows] < self._plan.most_graph_tokens:
                return
        # Measuring waits for the device, so it is done only if a capture is in view. It may change the choice.
        if self._choose(rows, other_bytes) is None:
            return
        self._measure_missing()
        if (recompute := self._choose(rows, other_bytes)) is None:
            return
        size_bytes = self._size_bytes(rows, recompute)
        if size_bytes > self._pool_bytes:
            self._budget.make_room(self._charged_bytes(size_bytes) - self.device_bytes, Cost.IDLE_SLOTS, self)
        self._owed_passes += _PASSES_THAT_PAY
        self._capture(rows, recompute)

    def _choose(self, rows: int, other_bytes: int) -> Recompute | None:
        """Returns what a new graph of this size should recompute, or None if none should be captured.

        A size that has a graph gets another only if there is room for a much faster one.
        """
        activations, room = self._activations, self.room_bytes(other_bytes)
        recompute = activations.fastest_within(rows, room)
        present = self._captured.get(rows)
        if present and present.layers - recompute.layers < activations.layers * _WORTH_RECAPTURING:
            return None
        if recompute.nested or self._size_bytes(rows, recompute) > room:
            return None
        # Scans are kept only in memory that nothing has to give up.
        free_bytes = self._budget.free_bytes - (0 if self._pool_bytes else self._missing_bytes)
        unused_bytes = self._pool_bytes + free_bytes * _POOL_SHARE - other_bytes
        spare_bytes = min(room, unused_bytes) - self._size_bytes(rows, recompute)
        recompute = recompute._replace(kept_scans=activations.scans_within(_scanned_rows(rows), spare_bytes))
        is_growing = self._size_bytes(rows, recompute) > self._pool_bytes
        return None if is_growing and self._suitable_passes <= self._patience else recompute

    def _measure_missing(self) -> None:
        """Finds how much of the budget's free memory the pool cannot have, if a pass's logits are to fit beside it.

        The plan only estimates the workspace, and the pool cannot use the gaps between other tensors.
        """
        model = self._model
        if model.device.is_gpu:
            rows = min(model.head.chunk_rows, self._plan.most_graph_tokens)
            logits_bytes = rows * model.head.vocabulary * model.device.dtype.itemsize
            # All ranks must make the same choices.
            unreserved_bytes = min(model.shard.gather(model.device.unreserved_bytes()))
            self._missing_bytes = max(self.counted_free_bytes + logits_bytes - unreserved_bytes, 0)

    def _capture(self, rows: int, recompute: Recompute) -> None:
        assert self._model.graphs
        # The allocator cannot give back its cache to make room in the middle of a capture.
        torch.cuda.empty_cache()
        # This comes first, so that a capture that fails halfway is released like any other.
        self._captured[rows] = recompute
        self._pool_bytes = max(self._pool_bytes, self._size_bytes(rows, recompute))
        with self._model.device.uncharged():
            self._model.graphs.capture_training(rows, recompute)
        sizes = {"pool_bytes": self._pool_bytes, "missing_bytes": self._missing_bytes}
        log.debug("captured a training graph", rows=rows, **recompute._asdict(), **sizes)

    def _charged_bytes(self, pool_bytes: int) -> int:
        """Returns what the budget is charged for a pool, so that no cache takes its gaps or the missing memory."""
        return int(pool_bytes * (1 + _GAPS_SHARE)) + self._missing_bytes

    def _size_bytes(self, rows: int, recompute: Recompute) -> int:
        scans_bytes = _scanned_rows(rows) * recompute.kept_scans * self._activations.scan_bytes
        return rows * self._activations.token_bytes(recompute) + scans_bytes


def _scanned_rows(rows: int) -> int:
    """Returns the rows of a graph's scans, which have room for many sequences that each end in a partial chunk."""
    return rows * 3 // 2 + 256

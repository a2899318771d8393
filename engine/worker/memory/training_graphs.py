"""Decides which training passes get a CUDA graph, and counts the graphs' memory in the memory budget.

Small sizes are captured at the start. A larger one is captured when a micro-batch first needs it, and recomputes as
many layers as it must to fit in the memory that is spare then. All of them share one pool, which is as large as the
largest needs. The budget can take that pool back, and the graphs are then captured again as they are needed.
"""

import torch

from engine.worker.batch.packed import Mode, PackedBatch
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.graphs import bucket_sizes
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Recompute

# The pool takes at most this share of the spare memory, so that a small request for memory does not cost the graphs.
_POOL_SHARE = 0.95
# A capture takes as long as a pass without a graph. So after the pool has been taken back, or after a pass that no
# graph can run, it grows only once so many passes in a row could have used it.
_PATIENCE = 2
# A size is captured again if it could then recompute this share of the layers less.
_WORTH_RECAPTURING = 1 / 6
# After so many turns of sampling alone, a pool that has grown gives way even to idle prefixes.
_STALE_TURNS = 256


class TrainingGraphs:
    """The consumer of the memory budget that holds the training graphs' activations."""

    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget) -> None:
        self._model = model
        self._plan = plan
        self._budget = budget
        self._activations = Activations.of(model)
        # The graph of each size recomputes this much.
        self._captured: dict[int, Recompute] = {}
        self._suitable_passes = _PATIENCE
        self._idle_turns = 0
        self.device_bytes = 0
        # The warm-up turns this off, so that it also compiles the kernels of passes without a graph.
        self.captures_on_demand = True
        if model.graphs:
            model.graphs.reserve_for_training(plan.most_graph_tokens)

    def capture_small_sizes(self) -> None:
        """Captures the sizes up to the plan's `graph_tokens`, unless there are graphs already or memory is short."""
        if self._model.graphs and not self._captured and self._budget.make_room(self._plan.graph_bytes, Cost.VERSIONS):
            for rows in reversed(bucket_sizes(Mode.TRAIN, self._plan.graph_tokens)):
                self._capture(rows, KEEP_ALL)

    def room_bytes(self, other_bytes: int) -> int:
        """Returns how large the pool could be, if `other_bytes` are needed beside it."""
        spare_bytes = self._budget.available_bytes(Cost.VERSIONS, self) + self.device_bytes - other_bytes
        # However many idle tenants there are, the graphs get the share that the plan gives them.
        beside_tenants = self._budget.available_bytes(Cost.IDLE_SLOTS, self) + self.device_bytes
        planned_bytes = self._plan.graph_bytes if 2 * self._plan.graph_bytes <= beside_tenants else 0
        return max(int(spare_bytes * _POOL_SHARE), planned_bytes, self.device_bytes)

    def prepare(self, batch: PackedBatch, other_bytes: int) -> bool:
        """Returns whether the batch runs as a graph, after capturing one for it if that is worth it."""
        graphs = self._model.graphs
        if graphs and batch.mode is Mode.TRAIN and self.captures_on_demand:
            if rows := graphs.training_rows(batch):
                self._suitable_passes += 1
                self._improve(rows, other_bytes)
            else:
                self._suitable_passes = 0
        return self._model.runs_as_graph(batch)

    def note_turn(self, is_training: bool) -> None:
        self._idle_turns = 0 if is_training else self._idle_turns + 1

    def release(self) -> None:
        if self._model.graphs and self._captured:
            self._model.device.wait()
            self._model.graphs.release_training()
            self._captured.clear()
            self.device_bytes = self._suitable_passes = 0

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= self._cost else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not self._cost or not self.device_bytes:
            return False
        self.release()
        return True

    @property
    def _cost(self) -> Cost:
        if self.device_bytes <= self._plan.graph_bytes:
            return Cost.IDLE_SLOTS
        return Cost.NOTHING if self._idle_turns > _STALE_TURNS else Cost.TRAINING_GRAPHS

    def _improve(self, rows: int, other_bytes: int) -> None:
        """Captures a graph of this size if there is none, or if there is room for a much faster one."""
        activations, room = self._activations, self.room_bytes(other_bytes)
        recompute = activations.fastest_within(rows, room)
        present = self._captured.get(rows)
        if present and present.layers - recompute.layers < activations.layers * _WORTH_RECAPTURING:
            return
        if recompute.nested or self._size_bytes(rows, recompute) > room:
            return
        if not recompute.layers:
            spare_bytes = min(room, self.device_bytes + self._budget.free_bytes * _POOL_SHARE - other_bytes)
            scans = activations.scans_within(_scanned_rows(rows), spare_bytes - self._size_bytes(rows, recompute))
            recompute = Recompute(kept_scans=scans)
        if (growth_bytes := self._size_bytes(rows, recompute) - self.device_bytes) > 0:
            if self._suitable_passes <= _PATIENCE:
                return
            self._budget.make_room(growth_bytes, Cost.IDLE_SLOTS, self)
        # The allocator cannot give back its cache to make room in the middle of a capture.
        torch.cuda.empty_cache()
        self._capture(rows, recompute)

    def _capture(self, rows: int, recompute: Recompute) -> None:
        assert self._model.graphs
        # This comes first, so that a capture that fails halfway is released like any other.
        self._captured[rows] = recompute
        self.device_bytes = max(self.device_bytes, self._size_bytes(rows, recompute))
        self._model.graphs.capture_training(rows, recompute)

    def _size_bytes(self, rows: int, recompute: Recompute) -> int:
        scans_bytes = _scanned_rows(rows) * recompute.kept_scans * self._activations.scan_bytes
        return rows * self._activations.token_bytes(recompute) + scans_bytes


def _scanned_rows(rows: int) -> int:
    """Returns the rows of a graph's scans, which have room for many sequences that each end in a partial chunk."""
    return rows * 3 // 2 + 256

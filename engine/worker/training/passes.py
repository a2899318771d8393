"""Finds memory for a micro-batch's pass, and splits the micro-batch if the memory runs out.

However often a unit is attempted, its gradient is added exactly once or not at all.
"""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS, Mode, PackedBatch
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.transposes import KeptTransposes
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Pausing, Recompute
from engine.worker.training.forward_backward import forward_backward, forward_backward_by_parts, pack
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot

log = structlog.get_logger()

# A pass that pauses takes at most this share of the free memory. The rest is for small requests that run in its pauses.
_PAUSING_SHARE = 0.9
# It takes less while several users have work, because the others would have little memory until it ends.
_SHARED_PAUSING_SHARE = 0.5
# What merely saves time is kept only while the pass stays within this share of the memory that nothing else uses.
_SPARE_SHARE = 0.85
# A further pass takes about as long as the backward pass of this share of a micro-batch.
_OWN_PASS = 1 / 16


class PassResult(NamedTuple):
    """The result of one pass, over some or all of a micro-batch's units."""

    unit_indices: list[int]
    # This is what `forward_backward` returned, on the host, or None for a single unit that does not fit even alone.
    logprobs: Tensor | None


class PassRunner:
    """Runs forward and backward passes within the memory budget, and says how large they may be."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        budget: MemoryBudget,
        images: ImageFeatures,
        free_memory: Callable[[], None],
    ) -> None:
        self._model = model
        self._plan = plan
        self._budget = budget
        self._images = images
        self._free_memory = free_memory
        self._activations = Activations.of(model)
        self._transposes = KeptTransposes(model.linear_weights)
        budget.consumers.append(self._transposes)
        self._scored = threading.Event()
        self._scored.set()

    def token_budget(self, other_bytes: int) -> int:
        """Returns how many tokens a micro-batch should have, if `other_bytes` are needed beside its activations.

        That is what fits without recomputing or paging, but never so little that launching kernels would dominate.
        """
        most = self._plan.micro_batch_tokens
        graphed = self._model.training_graph_tokens
        fitting = (self._room(Cost.VERSIONS) - other_bytes) // self._activations.token_bytes(KEEP_ALL)
        if graphed < most // 8:
            tokens = max(fitting, most // 2)
        elif fitting < 2 * graphed:
            # Launching a mixture of experts' kernels one by one takes about as long as running two CUDA graphs.
            tokens = graphed
        else:
            tokens = fitting
        return min(most, self._plan.longest_sequence, tokens)

    def tokens_beside(self, other_bytes: int) -> int:
        """Returns the most tokens that fit in the memory that a paused pass leaves, if running samples give way."""
        activations = self._activations
        room = self._budget.available_bytes(Cost.RUNNING_SEQUENCES) - other_bytes
        fitting = room // activations.token_bytes(activations.choices[-1])
        return 0 if room < 0 else max(fitting, self._model.training_graph_tokens)

    def can_pause(self, tokens: int, slot_rank: int) -> bool:
        """Returns whether a pass of this size can pause between layers, which only the native backend can do.

        A CUDA graph cannot pause. Nor can a full fine-tune, whose weights replace the base model's during its pass.
        """
        graphed = self._model.training_graph_tokens
        return bool(self._model.native) and tokens > graphed and slot_rank > 0

    def wait_until_scored(self) -> None:
        """Waits until the last pass has only its backward half left, or only its output layer if it is not to learn.

        That is late enough for the next micro-batch to include new requests, and early enough to keep the device busy.
        """
        self._scored.wait()

    def run(
        self, units: Sequence[Unit], slots: Mapping[str, Slot], pauses: bool, is_shared: bool
    ) -> Pausing[list[PassResult]]:
        """Runs the units, and returns the result of each pass that it took."""
        share = 1.0
        if pauses:
            share = _SHARED_PAUSING_SHARE if is_shared else _PAUSING_SHARE
        results = []
        for indices in self._passes(units):
            results += yield from self._run_or_split(units, indices, slots, pauses, share)
        return results

    def _passes(self, units: Sequence[Unit]) -> list[list[int]]:
        """Returns the units of each pass. Those without a gradient get their own, unless they have very few tokens.

        A unit with parts is always alone. In a pass with both kinds, the units that learn come first. That keeps each
        tenant's gradient in one range of segments, as the kernels require, and it is the first segment that says
        whether full weights learn.
        """
        indices = range(len(units))
        by_parts = [[index] for index in indices if units[index].parts]
        learning = [index for index in indices if units[index].learns and not units[index].parts]
        scored = [index for index in indices if not units[index].learns]
        is_worth_a_pass = sum(len(units[index].tokens) for index in scored) >= self._plan.micro_batch_tokens * _OWN_PASS
        passes = [scored, *by_parts, learning] if is_worth_a_pass else [*by_parts, learning + scored]
        return [each for each in passes if each]

    def _run_or_split(
        self, units: Sequence[Unit], indices: list[int], slots: Mapping[str, Slot], pauses: bool, share: float
    ) -> Pausing[list[PassResult]]:
        """Runs the units at `indices`, in halves if memory runs out. A lone unit is retried in the least memory."""
        chosen = [units[index] for index in indices]
        logprobs = yield from self._attempt(chosen, slots, pauses, share)
        if logprobs is None:
            users = sorted({unit.job.request.user for unit in chosen})
            tokens = sum(len(unit.tokens) for unit in chosen)
            log.warning("out of memory in a training pass", tokens=tokens, users=users)
            self._free_memory()
            if len(indices) > 1:
                half = len(indices) // 2
                first = yield from self._run_or_split(units, indices[:half], slots, pauses, share)
                second = yield from self._run_or_split(units, indices[half:], slots, pauses, share)
                return first + second
            logprobs = yield from self._attempt(chosen, slots, pauses, share=0)
        return [PassResult(indices, logprobs)]

    def _attempt(
        self, units: Sequence[Unit], slots: Mapping[str, Slot], pauses: bool, share: float
    ) -> Pausing[Tensor | None]:
        """Runs one pass and returns its logprobs. If memory runs out, it restores the gradients and returns None."""
        learners = {slots[unit.tenant] for unit in units if unit.learns}
        model = self._model
        before = {}
        scored = threading.Event()
        lent_bytes = 0
        try:
            parts = units[0].parts
            in_turn: list[Sequence[Unit]] = [[part] for part in parts] if parts else [units]
            batches = [pack(model, each, slots, self._images) for each in in_turn]
            copies_bytes = sum(slot.gradient.nbytes for slot in learners if slot.has_gradient)
            copies_bytes += sum(batch.embeddings.values.nbytes for batch in batches if batch.embeddings)
            recompute, size_bytes = self._choose_memory(batches, units[0].prefix_tokens, copies_bytes, share, pauses)
            if not pauses:
                self._budget.make_room(size_bytes - self._plan.training_floor_bytes, Cost.RUNNING_SEQUENCES)
            # A pass that pauses takes its memory a piece in each turn, because making room may page tenants out.
            while pauses and lent_bytes < size_bytes:
                if lent_bytes:
                    yield
                lent_bytes += self._borrow(min(size_bytes - lent_bytes, self._plan.paging_bytes))
            # A graph, which needs no memory beyond the copies, cannot use kept transposes.
            if learners and not recompute.layers and size_bytes > copies_bytes:
                self._transposes.grow(_SPARE_SHARE * (self._budget.free_bytes + lent_bytes) - size_bytes)
            for slot in learners:
                # A gradient that is still zero, as it is after a step, needs no copy to be restored from.
                before[slot] = slot.gradient.clone() if slot.has_gradient else slot.gradient.new_zeros(())
            if parts:
                logprobs = yield from forward_backward_by_parts(model, batches, units[0], recompute, scored.set)
            else:
                stepwise = model.native.stepwise if pauses and model.native else None
                logprobs = yield from forward_backward(model, batches[0], units, recompute, scored.set, stepwise)
        except (torch.OutOfMemoryError, GeneratorExit) as error:
            is_aborted = isinstance(error, GeneratorExit)
            if self._model.shard.group and not is_aborted:
                raise  # The other shards are waiting in a collective.
            for slot, gradient in before.items():
                slot.gradient.copy_(gradient)
            if is_aborted:
                raise
        else:
            for slot in learners:
                slot.has_gradient = True
            self._scored = scored
            return model.device.download(logprobs)
        finally:
            self._budget.lent_bytes -= lent_bytes
        gc.collect()  # The traceback's frames hold activations.
        return None

    def _choose_memory(
        self, batches: Sequence[PackedBatch], prefix_tokens: int, other_bytes: int, share: float, pauses: bool
    ) -> tuple[Recompute, int]:
        """Returns how much the pass recomputes so as to fit in `share` of the free memory, and the bytes that it needs.

        Recomputing costs more than paging idle tenants out over several turns, and less than preempting samples.
        """
        activations = self._activations
        # A prefix that the batches share keeps its activations, and a gradient for each mixer. In each batch, only the
        # mixers keep anything for its rows.
        other_bytes += prefix_tokens * 3 // 2 * activations.token_bytes(KEEP_ALL)
        tokens = max(len(batch.tokens) for batch in batches) - prefix_tokens // 2
        if share and not prefix_tokens and self._model.runs_as_graph(batches[0]):
            recompute, size_bytes = KEEP_ALL, 0
        elif all(batch.mode is Mode.SCORE for batch in batches):
            recompute, size_bytes = KEEP_ALL, tokens * activations.working_bytes
        else:
            room = self._room(Cost.IDLE_SLOTS)
            if not pauses:
                room = min(room, self._room(Cost.VERSIONS) + self._plan.paging_bytes)
            recompute = activations.fastest_within(tokens, share * room - other_bytes)
            size_bytes = tokens * activations.token_bytes(recompute)
            if not recompute.layers:
                # A scan's results fill whole chunks, and cover the rows of a shared prefix too.
                scanned = max(int((-batch.lengths % CHUNK_TOKENS + batch.lengths).sum()) for batch in batches)
                spare_bytes = min(share, _SPARE_SHARE) * self._room(Cost.NOTHING) - size_bytes - other_bytes
                recompute = Recompute(kept_scans=activations.scans_within(scanned, spare_bytes))
                size_bytes += scanned * recompute.kept_scans * activations.scan_bytes
        return recompute, size_bytes + other_bytes

    def _borrow(self, size_bytes: int) -> int:
        self._budget.make_room(size_bytes, Cost.RUNNING_SEQUENCES)
        self._budget.lent_bytes += size_bytes
        return size_bytes

    def _room(self, up_to: Cost) -> int:
        return self._budget.available_bytes(up_to) + self._plan.training_floor_bytes

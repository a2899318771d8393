"""Finds memory for a micro-batch's pass, and splits the micro-batch if the memory runs out.

However often a unit is attempted, its gradient is added exactly once or not at all.
"""

import gc
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS, Mode, PackedBatch
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.correction import BudgetCorrection
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.training_graphs import TrainingGraphs
from engine.worker.memory.transposes import KeptTransposes
from engine.worker.model.backends import experts_per_token
from engine.worker.model.graphs import bucket_sizes
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Pausing, Recompute
from engine.worker.training.forward_backward import PassHooks, forward_backward, forward_backward_by_parts, pack
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot
from engine.worker.weights.slots import SlotCache
from engine.worker.weights.transfers import HostCopy

log = structlog.get_logger()

# A pass that pauses takes at most this share of the free memory. The rest is for small requests that run in its pauses.
_PAUSING_SHARE = 0.9
# It takes less while several users have work, because the others would have little memory until it ends.
_SHARED_PAUSING_SHARE = 0.5
# What merely saves time is kept only while the pass stays within this share of the memory that nothing else uses.
_SPARE_SHARE = 0.85
# A further pass takes about as long as the backward pass of this share of a micro-batch.
_OWN_PASS = 1 / 16
# Whatever its size, a pass of a dense model takes about as long as this share of a full micro-batch. For a mixture of
# experts it is the second share, times the number of experts for each one that a token chooses.
_PASS_OVERHEAD = 1 / 40
_EXPERTS_PASS_OVERHEAD = 1 / 80
# Whole units leave about this share of a full micro-batch unused.
_UNUSED_SHARE = 1 / 16
# The copies that undo a failed pass go to the host if they would take more than this share of its memory.
_COPIES_SHARE = 1 / 8
# On a GPU, a pass without a graph loses about this share of its room to gaps between its tensors.
_FRAGMENTED_SHARE = 0.05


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
        slots: SlotCache,
        images: ImageFeatures,
        free_memory: Callable[[], None],
    ) -> None:
        self._model = model
        self._plan = plan
        self._budget = budget
        self._slots = slots
        self._images = images
        self._free_memory = free_memory
        self._activations = Activations.of(model)
        self._transposes = KeptTransposes(model.linear_weights)
        self.correction = BudgetCorrection(model.device, plan)
        self.graphs = TrainingGraphs(model, plan, budget, self.correction)
        budget.consumers.append(self._transposes)
        self._fragmented_share = _FRAGMENTED_SHARE if model.device.is_gpu else 0
        experts = max(target.a.experts for target in model.layout.whole.targets)
        sparsity = experts / (experts_per_token(model.config) or experts)
        self._pass_overhead = max(_PASS_OVERHEAD, _EXPERTS_PASS_OVERHEAD * sparsity)
        self._scored = threading.Event()
        self._scored.set()

    def token_budget(self) -> int:
        """Returns the size of micro-batch that trains fastest in the memory that needs no paging.

        A smaller one recomputes less, and a larger one reads the weights less often. Without a graph it is never so
        small that launching kernels would dominate.
        """
        activations, most = self._activations, self._plan.micro_batch_tokens
        reserve_bytes = self._slots.gradient_reserve_bytes
        eager_room = self._room_without_paging() - reserve_bytes
        graph_room = self.graphs.room_bytes(reserve_bytes)
        graph_sizes = range(most // 8, self._plan.most_graph_tokens + 1)
        token_bytes = activations.token_bytes(KEEP_ALL)
        fitting_graph = max(bucket_sizes(Mode.TRAIN, graph_room // token_bytes), default=0)
        sizes = most, eager_room // token_bytes, most // 2, fitting_graph, most // 4

        def time_for_a_token(tokens: int) -> float:
            room = graph_room if tokens in graph_sizes else eager_room
            recompute = activations.fastest_within(tokens, room)
            if tokens * activations.token_bytes(recompute) > room:
                # This ranks behind all that fit, and the smallest comes first.
                return tokens
            overhead = self._pass_overhead * most / (tokens - _UNUSED_SHARE * most)
            return activations.relative_time(recompute) * (1 + overhead)

        allowed = [tokens for tokens in sizes if tokens in graph_sizes or most // 2 <= tokens <= most]
        return min(min(allowed, key=time_for_a_token), max(self._plan.longest_sequence, 1))

    def tokens_beside(self, other_bytes: int) -> int:
        """Returns the most tokens that fit in the memory that a paused pass leaves, if running samples give way."""
        activations = self._activations
        room = self.correction.usable_bytes(self._budget.available_bytes(Cost.RUNNING_SEQUENCES)) - other_bytes
        fitting = room // activations.token_bytes(activations.choices[-1])
        return max(fitting, 0)

    def can_pause(self, tokens: int, slot_rank: int) -> bool:
        """Returns whether a pass of this size can pause between layers, which only the native backend can do.

        A small pass is quicker as a CUDA graph, which cannot pause. Nor can a full fine-tune, whose weights replace the
        base model's during its pass.
        """
        return bool(self._model.native) and tokens > self._plan.graph_tokens and slot_rank > 0

    def wait_until_scored(self) -> None:
        """Waits until the last pass has only its backward half left, or only its output layer if it is not to learn.

        That is late enough for the next micro-batch to include new requests, and early enough to keep the device busy.
        """
        self._scored.wait()

    def run(
        self, units: Sequence[Unit], slots: Mapping[str, Slot], pauses: bool, is_shared: bool
    ) -> Pausing[list[PassResult]]:
        """Runs the units, and returns the result of each pass that it took."""
        self.correction.note_micro_batch(self.graphs.counted_free_bytes)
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
            missing_bytes = self.correction.missing_bytes
            log.warning("out of memory in a training pass", tokens=tokens, users=users, missing_bytes=missing_bytes)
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
        """Runs one pass and returns its logprobs. If memory runs out, it restores the gradients and returns None.

        A pass that fails in a graph is first tried again in the graphs' memory, so that no tenant is paged out for it.
        """
        learners = {slots[unit.tenant] for unit in units if unit.learns}
        model = self._model
        before: dict[Slot, Tensor | HostCopy] = {}
        scored = threading.Event()
        lent_bytes = 0
        is_graphed = False
        try:
            parts = units[0].parts
            in_turn: list[Sequence[Unit]] = [[part] for part in parts] if parts else [units]
            batches = [pack(model, each, slots, self._images) for each in in_turn]
            copies_bytes = sum(slot.gradient.nbytes for slot in learners if slot.has_gradient)
            copies_on_host = self._plan.offloads_optimizer and not self._has_room_for_copies(copies_bytes)
            other_bytes = 0 if copies_on_host else copies_bytes
            other_bytes += sum(batch.embeddings.values.nbytes for batch in batches if batch.embeddings)
            self._slots.note_pass()
            reserve_bytes = other_bytes + self._slots.gradient_reserve_bytes + self._slots.awaited_bytes
            # This is set first, because a capture can run out of memory too.
            is_graphed = bool(share) and not (pauses or parts)
            if is_graphed := is_graphed and self.graphs.prepare(batches[0], reserve_bytes):
                # The graph has its own memory, which making room for anything else could take away.
                recompute, size_bytes = KEEP_ALL, 0
            else:
                recompute, size_bytes = self._choose_memory(batches, units[0].prefix_tokens, other_bytes, share, pauses)
                size_bytes = self.correction.needed_bytes(size_bytes)
            if not (pauses or is_graphed):
                self._make_room(size_bytes)
            # A pass that pauses takes its memory a piece in each turn, because making room may page tenants out.
            while pauses and lent_bytes < size_bytes:
                if lent_bytes:
                    yield
                lent_bytes += self._borrow(min(size_bytes - lent_bytes, self._plan.paging_bytes))
            # A graph cannot use kept transposes.
            if learners and not (recompute.layers or is_graphed):
                self._transposes.grow(_SPARE_SHARE * (self._budget.free_bytes + lent_bytes) - size_bytes)
            before = {slot: _copy_of_gradient(slot, copies_on_host) for slot in learners}
            hooks = PassHooks(partial(_await_copies, before.values()), scored.set)
            if parts:
                logprobs = yield from forward_backward_by_parts(model, batches, units[0], recompute, hooks)
            else:
                stepwise = model.native.stepwise if pauses and model.native else None
                logprobs = yield from forward_backward(model, batches[0], units, recompute, hooks, stepwise)
        except (torch.OutOfMemoryError, GeneratorExit) as error:
            is_aborted = isinstance(error, GeneratorExit)
            if self._model.shard.group and not is_aborted:
                raise  # The other shards are waiting in a collective.
            _restore_gradients(before)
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
        had_graphs = is_graphed and self.graphs.release_after_failure()
        self.correction.note_failure(self.graphs.counted_free_bytes)
        if had_graphs:
            return (yield from self._attempt(units, slots, pauses, share))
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
        if all(batch.mode is Mode.SCORE for batch in batches):
            recompute, size_bytes = KEEP_ALL, tokens * activations.working_bytes
        else:
            room = self._room(Cost.IDLE_SLOTS)
            if not pauses:
                room = min(room, self._room_without_paging() + min(self._plan.paging_bytes, self._slots.idle_bytes))
            recompute = activations.fastest_within(tokens, share * room - other_bytes)
            if recompute.nested:
                # Offloading the tenants' optimizer states costs less than a third forward pass.
                room += self._room(Cost.OPTIMIZER_STATE) - self._room(Cost.IDLE_SLOTS)
                recompute = activations.fastest_within(tokens, share * room - other_bytes)
            size_bytes = tokens * activations.token_bytes(recompute)
            # A scan's results fill whole chunks.
            scanned = max(int((-batch.lengths % CHUNK_TOKENS + batch.lengths).sum()) for batch in batches)
            spare_bytes = min(share, _SPARE_SHARE) * self._room_for_scans(share) - size_bytes - other_bytes
            recompute = recompute._replace(kept_scans=activations.scans_within(scanned, spare_bytes))
            size_bytes += scanned * recompute.kept_scans * activations.scan_bytes
        return recompute, size_bytes + other_bytes

    def _room_for_scans(self, share: float) -> int:
        """Returns the memory within which a pass may keep its scans.

        A long pass that has the device to itself counts idle prefixes in. In a step of reinforcement learning, those
        of the version that it is about to supersede would otherwise leave no room.
        """
        is_sampling = self._room(Cost.RUNNING_SEQUENCES) > self._room(Cost.OPTIMIZER_STATE)
        return self._room(Cost.IDLE_PREFIXES if share == _PAUSING_SHARE and not is_sampling else Cost.NOTHING)

    def _has_room_for_copies(self, size_bytes: int) -> bool:
        """Returns whether copies of gradients would take little from a pass, and makes room for them if so."""
        is_small = size_bytes <= _COPIES_SHARE * self._room(Cost.IDLE_SLOTS)
        return not size_bytes or (is_small and self._budget.make_room(size_bytes, Cost.VERSIONS))

    def _make_room(self, size_bytes: int) -> None:
        """Makes room for a pass that does not pause. It counted on the graphs' memory rather than on the tenants'."""
        with_gaps = size_bytes / (1 - self._fragmented_share)
        if not self._budget.make_room(with_gaps - self._plan.training_floor_bytes, Cost.TRAINING_GRAPHS):
            self.graphs.release()
        self._budget.make_room(size_bytes - self._plan.training_floor_bytes, Cost.RUNNING_SEQUENCES)

    def _room_without_paging(self) -> int:
        """Returns what a pass without a graph can have while all tenants stay on the device."""
        graphs = self.graphs
        room_bytes = (
            self._room(Cost.TRAINING_GRAPHS) - graphs.reclaimable_bytes(Cost.TRAINING_GRAPHS) + graphs.device_bytes
        )
        return int(room_bytes * (1 - self._fragmented_share))

    def _borrow(self, size_bytes: int) -> int:
        self._budget.make_room(size_bytes, Cost.RUNNING_SEQUENCES)
        self._budget.lent_bytes += size_bytes
        return size_bytes

    def _room(self, up_to: Cost) -> int:
        return self.correction.usable_bytes(self._budget.available_bytes(up_to) + self._plan.training_floor_bytes)


def _copy_of_gradient(slot: Slot, is_on_host: bool) -> Tensor | HostCopy:
    """Returns what the slot's gradient can be restored from. A copy to the host runs beside the forward pass."""
    if not slot.has_gradient:
        # It is still zero, as it is after a step.
        return slot.gradient.new_zeros(())
    if is_on_host and slot.gradient.is_cuda:
        return HostCopy(slot.gradient)
    return slot.gradient.clone()


def _restore_gradients(copies: dict[Slot, Tensor | HostCopy]) -> None:
    """Puts the gradients back and drops the copies, which would otherwise be measured as memory that is missing."""
    while copies:
        slot, copy = copies.popitem()
        if isinstance(copy, HostCopy):
            copy.copy_to(slot.gradient)
        else:
            slot.gradient.copy_(copy)


def _await_copies(copies: Iterable[Tensor | HostCopy]) -> None:
    for copy in copies:
        if isinstance(copy, HostCopy):
            copy.await_copy()

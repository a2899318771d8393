"""Shares a pass among replicas, finds it memory, and splits it if that runs out. Each unit's gradient counts once."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from engine.worker.batch.packed import Mode, PackedBatch
from engine.worker.distributed.peers import Peers
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Pausing, Recompute
from engine.worker.training.forward_backward import forward_backward, pack
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot

log = structlog.get_logger()

_PAUSING_SHARE = 0.9  # of the room; the rest is for the small requests that run in its pauses
_SHARED_PAUSING_SHARE = 0.5  # among several users, who would otherwise have little memory until it ends


class Scored(NamedTuple):
    units: list[int]  # indices
    logprobs: Tensor | None  # as `forward_backward` returns them; None if the unit does not fit even alone


class Passes:
    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        peers: Peers,
        budget: MemoryBudget,
        images: ImageFeatures,
        free_memory: Callable[[], None],
    ) -> None:
        self._model, self._plan, self._peers, self._budget, self._free_memory = model, plan, peers, budget, free_memory
        self._images, self._activations = images, Activations.of(model)
        self._scored = threading.Event()
        self._scored.set()

    def token_budget(self, other_bytes: int) -> int:
        """What fits without recomputing or paging, but never so little that launching kernels would take longer."""
        most = self._plan.micro_batch_tokens
        graphed = self._model.training_graph_tokens
        fitting = (self._room(Cost.VERSIONS) - other_bytes) // self._activations.token_bytes(KEEP_ALL)
        if graphed < most // 8:
            tokens = max(fitting, most // 2)
        elif fitting < 2 * graphed:
            tokens = graphed  # launching an expert model's kernels one by one takes about as long as two graphs
        else:
            tokens = fitting
        return min(most, self._plan.longest_sequence, tokens)

    def tokens_beside(self, other_bytes: int) -> int:
        """The most that a pass can have in what a paused one leaves. Samples that have filled it give way."""
        activations = self._activations
        room = self._budget.available_bytes(Cost.RUNNING_SEQUENCES) - other_bytes
        fitting = room // activations.token_bytes(activations.choices[-1])
        return 0 if room < 0 else max(fitting, self._model.training_graph_tokens)

    def can_pause(self, tokens: int, slot_rank: int) -> bool:
        """A graph cannot, a fully fine-tuned model stands in for the base meanwhile, and replicas would disagree."""
        graphed = self._model.training_graph_tokens
        return bool(self._model.native) and tokens > graphed and slot_rank > 0 and self._peers.replicas == 1

    def wait_until_scored(self) -> None:
        """Returns while the last backward pass still runs: late enough to batch well, early enough to keep it busy."""
        self._scored.wait()

    def run(
        self, units: Sequence[Unit], slots: Mapping[str, Slot], pauses: bool, is_shared: bool
    ) -> Pausing[list[Scored]]:
        share = (_SHARED_PAUSING_SHARE if is_shared else _PAUSING_SHARE) if pauses else 1
        own = share_by_tokens([len(unit.tokens) for unit in units], self._peers.replicas)[self._peers.replica]
        scored = (yield from self._run_or_split(units, own, slots, pauses, share)) if own else []
        if self._peers.replicas > 1:
            self._model.device.wait()
            scored = [part for parts in self._peers.gather(scored)[:: self._peers.shard.ranks] for part in parts]
        return scored

    def _run_or_split(
        self, units: Sequence[Unit], run: list[int], slots: Mapping[str, Slot], pauses: bool, share: float
    ) -> Pausing[list[Scored]]:
        chosen = [units[index] for index in run]
        if (logprobs := (yield from self._attempt(chosen, slots, pauses, share))) is None:
            users = sorted({unit.job.request.user for unit in chosen})
            log.warning(
                "out of memory in a training pass", tokens=sum(len(unit.tokens) for unit in chosen), users=users
            )
            self._free_memory()
            if len(run) > 1:
                first = yield from self._run_or_split(units, run[: len(run) // 2], slots, pauses, share)
                return first + (yield from self._run_or_split(units, run[len(run) // 2 :], slots, pauses, share))
            logprobs = yield from self._attempt(chosen, slots, pauses, share=0)
        return [Scored(run, logprobs)]

    def _attempt(
        self, units: Sequence[Unit], slots: Mapping[str, Slot], pauses: bool, share: float
    ) -> Pausing[Tensor | None]:
        """All or nothing. A gradient that is still zero, as it is after a step, needs no copy to go back to."""
        learners = {slots[unit.tenant] for unit in units if not unit.job.command.forward_only}
        before, scored, lent_bytes = {}, threading.Event(), 0
        try:
            batch = pack(self._model, units, slots, self._images)
            copies_bytes = sum(slot.gradient.nbytes for slot in learners if slot.has_gradient)
            copies_bytes += batch.embeddings.values.nbytes if batch.embeddings else 0
            recompute, size_bytes = self._choose_memory(batch, copies_bytes, share, pauses)
            if not pauses:
                self._budget.make_room(size_bytes - self._plan.training_floor_bytes, Cost.RUNNING_SEQUENCES)
            while pauses and lent_bytes < size_bytes:
                if lent_bytes:
                    yield
                lent_bytes += self._borrow(min(size_bytes - lent_bytes, self._plan.paging_bytes))
            for slot in learners:
                before[slot] = slot.gradient.clone() if slot.has_gradient else slot.gradient.new_zeros(())
            logprobs = yield from forward_backward(self._model, batch, units, recompute, scored.set, pauses)
        except (torch.OutOfMemoryError, GeneratorExit) as error:
            is_aborted = isinstance(error, GeneratorExit)
            if self._model.shard.group and not is_aborted:
                raise  # the other shards are waiting in a collective
            for slot, gradient in before.items():
                slot.gradient.copy_(gradient)
            if is_aborted:
                raise
        else:
            for slot in learners:
                slot.has_gradient = True
            self._scored = scored
            return logprobs
        finally:
            self._budget.lent_bytes -= lent_bytes
        gc.collect()  # the traceback's frames hold activations
        return None

    def _choose_memory(self, batch: PackedBatch, other_bytes: int, share: float, pauses: bool) -> tuple[Recompute, int]:
        """Recomputing costs more than paging idle tenants out over several turns, and less than preempting samples."""
        tokens, activations = len(batch.tokens), self._activations
        if share and self._model.runs_as_graph(batch):
            recompute, size_bytes = KEEP_ALL, 0
        elif batch.mode is Mode.SCORE:
            recompute, size_bytes = KEEP_ALL, tokens * activations.working_bytes
        else:
            room = self._room(Cost.IDLE_SLOTS)
            if not pauses:
                room = min(room, self._room(Cost.VERSIONS) + self._plan.paging_bytes)
            recompute = activations.fastest_within(tokens, share * room - other_bytes)
            size_bytes = tokens * activations.token_bytes(recompute)
        return recompute, size_bytes + other_bytes

    def _borrow(self, size_bytes: int) -> int:
        self._budget.make_room(size_bytes, Cost.RUNNING_SEQUENCES)
        self._budget.lent_bytes += size_bytes
        return size_bytes

    def _room(self, up_to: Cost) -> int:
        return self._budget.available_bytes(up_to) + self._plan.training_floor_bytes


def share_by_tokens(lengths: Sequence[int], replicas: int) -> list[list[int]]:
    """Longest first, each to the replica with the fewest tokens. A share keeps the order of `lengths`."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += lengths[index]
    return [sorted(share) for share in shares]

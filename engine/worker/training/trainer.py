"""Queues training commands, and runs them in the turns that the schedule gives to them.

Work is launched on the device without waiting for it. A callback sends each answer once the device has caught up.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from engine.records.errors import CANCELLED, AbortedError, Failure, UserError, WarmloopError
from engine.records.replicas import OpenGuest
from engine.records.training import (
    Attach,
    Detach,
    ForwardBackward,
    Load,
)
from engine.records.wire import Ok
from engine.system.folders import verifying
from engine.worker.distributed.network import Network
from engine.worker.distributed.peers import Peers
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.stepwise import Pausing, without_pausing
from engine.worker.request import Account, Request
from engine.worker.schedule import Schedule, Turn
from engine.worker.training.capacity import longest_sequence
from engine.worker.training.control import ControlRunner
from engine.worker.training.guests import Guests
from engine.worker.training.job import TrainingJob
from engine.worker.training.lanes import CommandQueues, Control, ControlCommand, PreparedJob, QueuedCommand, SplitJob
from engine.worker.training.long_pass import LongPass
from engine.worker.training.passes import PassResult, PassRunner
from engine.worker.training.saves import Saves
from engine.worker.training.splits import Splits
from engine.worker.training.units import Unit
from engine.worker.weights.slot import slot_bytes
from engine.worker.weights.slots import SlotCache
from engine.worker.weights.versions import VersionCache

T = TypeVar("T")

# A turn of control commands ends at whichever of these limits comes first. The count is needed because on a GPU most
# commands are only launched, which takes almost no time.
_CONTROL_TURN_S = 0.05
_CONTROL_TURN_COMMANDS = 64
# A turn verifies this much of one checkpoint. That also brings it into the page cache, so loading it waits for no disk.
_VERIFIED_BYTES = 1 << 25


class Trainer:
    """The training half of a worker: it queues commands by tenant, and runs them as micro-batches or control turns."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        peers: Peers,
        network: Network,
        budget: MemoryBudget,
        schedule: Schedule,
        slots: SlotCache,
        versions: VersionCache,
        images: ImageFeatures,
    ) -> None:
        self._model = model
        self._plan = plan
        self._peers = peers
        self._budget = budget
        self._schedule = schedule
        self._versions = versions
        self._images = images
        self.slots = slots
        self.lanes = CommandQueues(model, plan, schedule.weights, slots.specs, self._must_wait)
        self.passes = PassRunner(model, plan, budget, slots, images, self.free_memory)
        self.saves = Saves(model, peers, budget, slots, versions)
        self.splits = Splits(model, peers, network, budget, schedule, slots, self.lanes, self._with_memory)
        self.guests = Guests(model, peers, network)
        self._control = ControlRunner(model, plan, slots, versions, self.saves, self.guests)
        # All units of these sub-batches have been launched in this turn. Each has its gradient, if it has one.
        self._launched_sub_batches: list[tuple[TrainingJob, Tensor | None]] = []
        self.trained_tokens = 0
        self.long_pass: LongPass | None = None
        slots.queued = self.lanes.training.keys()
        budget.consumers.append(self.saves)

    @property
    def token_budget(self) -> int:
        """The most tokens that the next micro-batch should have."""
        return self.passes.token_budget()

    def submit(self, request: Request, command: ControlCommand | ForwardBackward) -> None:
        """Queues a command in its tenant's lane. A batch that is empty or cannot fit is answered at once."""
        if not isinstance(command, ForwardBackward):
            source = command.source if isinstance(command, Attach | Load) else None
            blocks = verifying(Path(source.folder), source.checksum) if source else iter(())
            self.lanes.add(Control(request, command, blocks))
            return
        # The server may take a batch back by cancelling it, and send it again at the same position.
        self._control.failed_batches[command.tenant].discard(command.position)
        if not len(command.batch.lengths):
            TrainingJob(request, command).finish()
        elif (refusal := self._length_refusal(command)) or (refusal := self._images.refusal(command.images)):
            self._fail(request, refusal)
        else:
            self.lanes.add(TrainingJob(request, command))

    def cancel(self, request_id: int) -> None:
        if self.long_pass and self.long_pass.work.request.id == request_id:
            self._abort_long_pass()
        if withdrawn := self.lanes.withdraw(request_id):
            if withdrawn.left_gradient:
                # Only a replay can take that gradient out, so later commands must fail until the next `Attach`.
                if self.long_pass and self.long_pass.tenant == withdrawn.tenant:
                    self._abort_long_pass()
                self.slots.drop(withdrawn.tenant)
                self._fail(withdrawn.request, AbortedError(CANCELLED))
            else:
                self._fail(withdrawn.request, UserError(CANCELLED))
            self.splits.withdraw(withdrawn.tenant, withdrawn.request)

    def open_guest(self, request: Request, command: OpenGuest) -> None:
        """Starts to receive a guest's weights, and queues its attachment, which waits for them."""
        self.guests.open(command)
        attach = Attach(command.tenant, command.spec)
        self.submit(Request(request.id, request.user, attach, lambda _: None), attach)
        request.answer(Ok())

    def close_guest(self, tenant: str) -> None:
        for request in self.lanes.requests_of(tenant):
            self.cancel(request.id)
        self.slots.drop(tenant)
        self.guests.close(tenant)
        self._control.failed_batches.pop(tenant, None)

    def run_control(self, turn: Turn) -> None:
        """Runs the control commands that are at the heads of the lanes of the turn's users, for a bounded time."""
        deadline = time.perf_counter() + _CONTROL_TURN_S
        for _ in range(_CONTROL_TURN_COMMANDS):
            if (control := self.lanes.take_control(turn.users)) is None:
                return
            request, command, blocks = control
            with self._schedule.charging("steps", turn, {Account(request.user, command.tenant): 1}):
                try:
                    if any(size_bytes >= _VERIFIED_BYTES for size_bytes in accumulate(blocks)):
                        self.lanes.put_back(command.tenant, control)
                        return
                    with self.slots.pinned([command.tenant]):
                        self._with_memory(partial(self._control.run, request, command))
                except WarmloopError as error:
                    if isinstance(command, Attach):
                        self.slots.drop(command.tenant)
                    request.answer(Failure.of(error))
            if self._peers.from_leader(time.perf_counter() > deadline):
                return

    def run_micro_batch(self, turn: Turn) -> None:
        """Launches one micro-batch of the turn's users, or the next few layers of its owner's long pass."""
        tokens = Counter[Account]()
        users = turn.users
        if self.long_pass:
            if turn.owner == self.long_pass.user:
                return self.continue_long_pass(turn)
            users = (turn.owner,)
        with self._schedule.charging("scheduling", turn, tokens):
            taken = self.lanes.take_micro_batch(turn.token_budget, self.slots, users)
            for work, unit in taken:
                tokens[Account(work.request.user, unit.tenant)] += len(unit.tokens)
        if self._is_long(taken, turn):
            ((work, unit),) = taken
            self.long_pass = LongPass(work, unit, self._launch(taken, turn, pauses=True))
            self.lanes.hold(unit.tenant, work)
            return self.continue_long_pass(turn)
        with self._schedule.charging("train", turn, tokens):
            without_pausing(self._launch(taken, turn, pauses=False))
        return self._hand_over_sub_batches()

    def continue_long_pass(self, turn: Turn) -> None:
        long_pass = self.long_pass
        assert long_pass
        with self._schedule.charging("train", turn, {Account(long_pass.user, long_pass.tenant): 1}):
            if long_pass.advance(self._model.device, self._peers, turn.is_shared):
                self.lanes.release(long_pass.tenant, long_pass.work)
                self.long_pass = None
        self._hand_over_sub_batches()

    def free_memory(self) -> None:
        """Frees all idle memory. It is called when an allocation has failed although the memory budget had room."""
        self._budget.make_room(float("inf"), Cost.IDLE_SLOTS)
        self._versions.wait_for_copies()
        torch.cuda.empty_cache()

    def _abort_long_pass(self) -> None:
        assert self.long_pass
        self.long_pass.abort()
        self.long_pass = None

    def _hand_over_sub_batches(self) -> None:
        """Passes on the sub-batches that have ended. It comes after their time is charged, which an answer reports."""
        while self._launched_sub_batches:
            job, gradient = self._launched_sub_batches.pop(0)
            if job.command.sub_batch:
                self.guests.send_back(job, gradient)
            else:
                self.splits.finish_own(job.command.tenant, gradient)

    def _fail(self, request: Request, error: WarmloopError) -> None:
        if isinstance(command := request.command, ForwardBackward):
            self._control.failed_batches[command.tenant].add(command.position)
        request.answer(Failure.of(error))

    def _length_refusal(self, command: ForwardBackward) -> UserError | None:
        """Returns the error for a sequence that cannot fit beside the tenant's slot, if the batch has one."""
        length, spec = int(command.batch.lengths.max()), self.slots.specs.get(command.tenant)
        # A tenant whose `Attach` is still queued has no spec yet.
        most = longest_sequence(self._model, self._plan, spec) if spec else self._plan.longest_beside(0)
        if length <= most:
            return None
        advice = f" to {most} tokens"
        if length <= self._plan.longest_sequence:
            advice += f", or use a rank of at most {self._plan.context_rank}"
        return _too_long(length, advice)

    def _is_long(self, taken: Sequence[tuple[PreparedJob, Unit]], turn: Turn) -> bool:
        """Returns whether the micro-batch is one unit that is too long for a turn, and can be spread over several."""
        if self.long_pass or len(taken) != 1:
            return False
        ((_, unit),) = taken
        tokens = len(unit.tokens)
        rank = self.slots.specs[unit.tenant].rank
        return tokens > turn.token_budget and self.passes.can_pause(tokens, rank)

    def _must_wait(self, tenant: str, head: QueuedCommand) -> bool:
        """Returns whether the command at the head of a tenant's lane cannot run yet.

        A tenant waits while a save reads its slot, and a guest until its weights have come. While a long pass is
        paused, only what fits in memory beside it runs.
        """
        if self.saves.is_reading(tenant) or tenant in self.guests.arriving:
            return True
        if not self.long_pass or tenant == self.long_pass.tenant:
            return False
        spec = self.slots.specs.get(tenant)
        if isinstance(head, Control) and isinstance(head.command, Attach):
            spec = head.command.spec
        # The tenant needs its slot, which counts as free while it is idle, and the copies that a pass or a save makes.
        room = self.passes.tokens_beside(slot_bytes(self._model, spec) * 3 // 2 if spec else 0)
        if isinstance(head, Control):
            return not room and not isinstance(head.command, Detach)
        assert not isinstance(head, SplitJob)
        tokens = len(head.command.batch.tokens) if isinstance(head, TrainingJob) else len(head.untaken[0].tokens)
        return tokens > min(room, self._plan.micro_batch_tokens)

    def _launch(self, taken: Sequence[tuple[PreparedJob, Unit]], turn: Turn, pauses: bool) -> Pausing[None]:
        """Runs a micro-batch, and arranges for each job whose last unit is in it to be answered."""
        units = [unit for _, unit in taken]
        tenants = dict.fromkeys(unit.tenant for unit in units)
        learners = {unit.tenant for unit in units if unit.learns}
        with self.slots.pinned(tenants):
            for tenant in tenants:
                self.splits.set_gradient_aside(tenant)
            slots = self._with_memory(lambda: {each: self.slots.get(each, learns=each in learners) for each in tenants})
            results = yield from self.passes.run(units, slots, pauses, turn.is_shared)
        launched = [taken[index] for indices, logprobs in results if logprobs is not None for index in indices]
        too_large = dict(taken[indices[0]] for indices, logprobs in results if logprobs is None)
        for work, unit in launched:
            work.has_added_gradient |= unit.learns
            work.unlaunched -= 1
            self.trained_tokens += sum(map(len, unit.sources))
        for work, unit in too_large.items():
            length = max(map(len, unit.sources))
            withdrawn = self.lanes.remove(unit.tenant, work.request)
            if (withdrawn and withdrawn.left_gradient) or (work.has_added_gradient and not work.is_sub_batch):
                # Only replaying the journal in a new worker can take out the part of the gradient that was added.
                raise torch.OutOfMemoryError(f"a sequence of {length} tokens no longer fits")
            self._fail(work.request, _too_long(length))
            self.splits.withdraw(unit.tenant, work.request)
        ended = [work for work in dict(taken) if not work.unlaunched]
        self._launched_sub_batches += [
            (work.job, slots[work.job.command.tenant].take_gradient()) for work in ended if work.is_sub_batch
        ]
        finished = [work.job for work in ended if not work.is_sub_batch]
        self._model.device.then(lambda: _deliver(units, results, finished))

    def _with_memory(self, action: Callable[[], T]) -> T:
        """Runs an action, and once more if memory ran out. The action must allocate before it changes anything."""
        try:
            return action()
        except torch.OutOfMemoryError:
            if self._peers.count > 1:
                raise  # Paging out on this rank alone would put it out of step with the others.
        self.free_memory()
        return action()


def _deliver(units: Sequence[Unit], results: Sequence[PassResult], finished: Sequence[TrainingJob]) -> None:
    """Hands each datum its logprobs, which have reached the host by now, and answers the finished jobs."""
    for indices, logprobs in results:
        if logprobs is not None:
            data = [datum for index in indices for datum in units[index].data]
            for datum, own in zip(data, logprobs.split([datum.targets.size for datum in data], 1), strict=True):
                datum.record(own)
    for job in finished:
        job.finish()


def _too_long(length: int, advice: str = "") -> UserError:
    fault = f"a sequence of {length} tokens does not fit in the server's memory for training"
    return UserError(f"{fault}: shorten it{advice}")

"""Carries out training commands. Nothing here waits for the device: answers follow once it has caught up."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import torch

from engine.records.errors import CANCELLED, AbortedError, Failure, UserError, WarmloopError
from engine.records.training import (
    Attach,
    Detach,
    DropGradient,
    ForwardBackward,
    Load,
    OptimStep,
    Publish,
    Save,
    Stepped,
)
from engine.records.weights import Stored
from engine.records.wire import Ok
from engine.system.folders import verifying
from engine.worker.batch.packed import Mode
from engine.worker.distributed.peers import Peers
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.stepwise import Pausing, without_pausing
from engine.worker.request import Account, Answer, Request, answer_when_done
from engine.worker.schedule import Schedule, Turn
from engine.worker.training.capacity import check_fits
from engine.worker.training.job import TrainingJob
from engine.worker.training.lanes import CommandQueues, Control, ControlCommand, PreparedJob, QueuedCommand
from engine.worker.training.long_pass import LongPass
from engine.worker.training.passes import Passes, Scored
from engine.worker.training.saves import Saves
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot, slot_bytes
from engine.worker.weights.slots import Slots, not_attached
from engine.worker.weights.versions import Versions

T = TypeVar("T")

# A turn of control commands ends at either. On a GPU most are only launched, which takes no time.
_CONTROL_TURN_S = 0.05
_CONTROL_TURN_COMMANDS = 64
# Of one checkpoint in a turn. That also brings it into the page cache, so that loading it waits for no disk.
_VERIFIED_BYTES = 1 << 25


class Trainer:
    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        peers: Peers,
        budget: MemoryBudget,
        schedule: Schedule,
        slots: Slots,
        versions: Versions,
        images: ImageFeatures,
    ) -> None:
        self._model, self._plan, self._peers, self._budget, self._versions = model, plan, peers, budget, versions
        self._schedule, self.slots, self.lanes = (
            schedule,
            slots,
            CommandQueues(model, plan, schedule.weights, self._must_wait),
        )
        self._images, self.passes = images, Passes(model, plan, peers, budget, images, self.free_memory)
        self.saves = Saves(model, peers, budget, slots, versions)
        self._failed_batches: defaultdict[str, set[int]] = defaultdict(set)  # their positions, by tenant
        self.trained_tokens = 0
        self.long_pass: LongPass | None = None
        slots.queued = self.lanes.training.keys()
        budget.holders.append(self.saves)

    @property
    def token_budget(self) -> int:
        """Each tenant that joins the pass first takes room for its gradient, or for a copy of it."""
        queued = (slot for tenant, slot in self.slots.resident.items() if tenant in self.lanes.training)
        return self.passes.token_budget(sum(slot.master.nbytes for slot in queued))

    def submit(self, request: Request, command: ControlCommand | ForwardBackward) -> None:
        if not isinstance(command, ForwardBackward):
            source = command.source if isinstance(command, Attach | Load) else None
            blocks = verifying(Path(source.folder), source.checksum) if source else iter(())
            self.lanes.add(Control(request, command, blocks))
            return
        self._failed_batches[command.tenant].discard(command.position)  # A batch that was recalled comes again.
        if not len(command.batch.lengths):
            TrainingJob(request, command).finish()
        elif (longest := int(command.batch.lengths.max())) > self._plan.longest_sequence:
            self._fail(request, _too_long(longest))
        elif refusal := self._images.refusal(command.images):
            self._fail(request, refusal)
        else:
            self.lanes.add(TrainingJob(request, command))

    def cancel(self, request_id: int) -> None:
        if self.long_pass and any(job.request.id == request_id for job in self.long_pass.work.jobs):
            self.long_pass.abort()
            self.long_pass = None
        if withdrawn := self.lanes.withdraw(request_id):
            if withdrawn.left_gradient:  # Only a replay takes it out. Later commands fail until the next `Attach`.
                self.slots.drop(withdrawn.tenant)
            self._fail(withdrawn.request, (AbortedError if withdrawn.left_gradient else UserError)(CANCELLED))

    def run_control(self, turn: Turn) -> None:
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
                        self._with_memory(partial(self._carry_out, request, command))
                except WarmloopError as error:
                    if isinstance(command, Attach):
                        self.slots.drop(command.tenant)
                    request.answer(Failure.of(error))
            if self._peers.from_leader(time.perf_counter() > deadline):
                return

    def run_pass(self, turn: Turn) -> None:
        tokens, users = Counter[Account](), turn.users
        if self.long_pass:
            if turn.owner == self.long_pass.user:
                return self.continue_long_pass(turn)
            users = (turn.owner,)
        with self._schedule.charging("scheduling", turn, tokens):
            taken = self.lanes.take_pass(turn.token_budget, self._peers.replicas, self.slots, users)
            for work, unit in taken:
                tokens[Account(work.request.user, unit.tenant)] += len(unit.tokens)
        if self._is_long(taken, turn):
            ((work, unit),) = taken
            self.long_pass = LongPass(work, unit.tenant, self._launch(taken, turn, pauses=True))
            self.lanes.hold(unit.tenant, work)
            return self.continue_long_pass(turn)
        with self._schedule.charging("train", turn, tokens):
            return without_pausing(self._launch(taken, turn, pauses=False))

    def continue_long_pass(self, turn: Turn) -> None:
        long_pass = self.long_pass
        assert long_pass
        with self._schedule.charging("train", turn, {Account(long_pass.user, long_pass.tenant): 1}):
            if long_pass.advance(self._model.device, self._peers):
                self.lanes.release(long_pass.tenant, long_pass.work)
                self.long_pass = None

    def free_memory(self) -> None:
        """After the memory budget was wrong, and an allocation failed."""
        self._budget.make_room(float("inf"), Cost.IDLE_SLOTS)
        self._versions.wait_for_copies()
        torch.cuda.empty_cache()

    def _fail(self, request: Request, error: WarmloopError) -> None:
        if isinstance(command := request.command, ForwardBackward):
            self._failed_batches[command.tenant].add(command.position)
        request.answer(Failure.of(error))

    def _is_long(self, taken: Sequence[tuple[PreparedJob, Unit]], turn: Turn) -> bool:
        if self.long_pass or len(taken) != 1:
            return False
        tokens, rank = len(taken[0][1].tokens), self.slots.specs[taken[0][1].tenant].rank
        return tokens > turn.token_budget and self.passes.can_pause(tokens, rank)

    def _must_wait(self, tenant: str, head: QueuedCommand) -> bool:
        """A tenant waits while a save reads its slot. In the pauses of a long pass, only what fits beside it runs."""
        if self.saves.is_reading(tenant):
            return True
        if not self.long_pass or tenant == self.long_pass.tenant:
            return False
        spec = (
            head.command.spec
            if isinstance(head, Control) and isinstance(head.command, Attach)
            else self.slots.specs.get(tenant)
        )
        # Its slot, which counts as room while it is idle, and the copies that a pass or a save makes.
        room = self.passes.tokens_beside(slot_bytes(self._model, spec) * 3 // 2 if spec else 0)
        if isinstance(head, Control):
            return not room and not isinstance(head.command, Detach)
        tokens = len(head.command.batch.tokens) if isinstance(head, TrainingJob) else len(head.untaken[0].tokens)
        return tokens > min(room, self._plan.micro_batch_tokens)

    def _launch(self, taken: Sequence[tuple[PreparedJob, Unit]], turn: Turn, pauses: bool) -> Pausing[None]:
        units = [unit for _, unit in taken]
        tenants, learners = (
            dict.fromkeys(unit.tenant for unit in units),
            {unit.tenant for unit in units if not unit.job.command.forward_only},
        )
        with self.slots.pinned(tenants):
            slots = self._with_memory(lambda: {each: self.slots.get(each, learns=each in learners) for each in tenants})
            scored = yield from self.passes.run(units, slots, pauses, turn.is_shared)
        for work, unit in (taken[index] for run, logprobs in scored if logprobs is not None for index in run):
            work.has_started, work.unlaunched = True, work.unlaunched - 1
            self.trained_tokens += sum(map(len, unit.sources))
            # On every rank, also one that had no share of it, so that all agree on when to exchange gradients.
            slots[unit.tenant].has_gradient |= not unit.job.command.forward_only
        for work, unit in dict(taken[run[0]] for run, logprobs in scored if logprobs is None).items():
            length = max(map(len, unit.sources))
            if work.has_started and not unit.job.command.forward_only:
                # Part of its gradient is in. Only replaying the journal in a new worker takes that out.
                raise torch.OutOfMemoryError(f"a sequence of {length} tokens no longer fits")
            self.lanes.abandon(work)
            for job in work.jobs:
                self._fail(job.request, _too_long(length))
        finished = [job for work in dict(taken) if not work.unlaunched for job in work.jobs]
        self._model.device.then(lambda: _deliver(units, scored, finished))

    def _with_memory(self, action: Callable[[], T]) -> T:
        """For actions that allocate before they change anything."""
        try:
            return action()
        except torch.OutOfMemoryError:
            if self._peers.count > 1:
                raise  # paging here alone would put this rank out of step
        self.free_memory()
        return action()

    def _carry_out(self, request: Request, command: ControlCommand) -> None:
        tenant, answer = command.tenant, request.answer
        if not isinstance(command, Attach | Detach) and tenant not in self.slots.specs:
            raise not_attached(tenant)
        match command:
            case Attach():
                self._attach(command)
                self.slots.users[tenant] = request.user
            case Detach():
                self.slots.drop(tenant)
                self._versions.release(tenant)
                self._failed_batches.pop(tenant, None)
            case Load():
                self._load(tenant, command.source, command.optimizer)
            case OptimStep() if self._failed_batches[tenant].isdisjoint(command.needs):
                return self._step(command, answer)
            case OptimStep() | DropGradient():
                self.slots.get(tenant).drop_gradient()
            case Save():
                return self.saves.start(command, self.slots.get(tenant), request)
            case Publish():
                values = self.slots.get(tenant).frozen.values
                if self._peers.replica == 0:
                    self._versions.publish(tenant, command.version, values)
                if command.write and self._peers.leads:
                    return answer_when_done(answer, self._versions.write(command.version.id))
        return answer(Ok())

    def _attach(self, command: Attach) -> None:
        tenant, spec = command.tenant, command.spec
        check_fits(self._model, self._plan, spec)
        if spec.rank == 0 and self._model.graphs:
            self._model.graphs.release(Mode.TRAIN)  # it cannot use them, and needs their memory
            self._budget.capacity_bytes = self._plan.shared_bytes + self._plan.graph_bytes
        self.slots.drop(tenant)
        self.slots.specs[tenant] = spec
        if command.source:
            self._load(tenant, command.source, None)

    def _load(self, tenant: str, source: Stored, optimizer: bool | None) -> None:
        self.slots.make_room(tenant)
        slot = Slot.load(self._model, self.slots.specs[tenant], Path(source.folder), optimizer)
        if slot.has_gradient and not self._peers.leads:
            slot.gradient.zero_()
        self.slots.put(tenant, slot)

    def _step(self, command: OptimStep, answer: Answer) -> None:
        slot, device = self.slots.get(command.tenant, learns=True), self._model.device
        self._peers.sum_to_all(slot.gradient)
        norm, overflows, step = device.download(torch.stack([*slot.apply(command.params), slot.step]))
        device.then(lambda: answer(Stepped(int(step), float(norm), bool(overflows))))


def _deliver(units: Sequence[Unit], scored: Sequence[Scored], finished: Sequence[TrainingJob]) -> None:
    for run, logprobs in scored:
        if logprobs is not None:
            data = [datum for index in run for datum in units[index].data]
            for datum, own in zip(data, logprobs.split([datum.targets.size for datum in data], 1), strict=True):
                datum.take(own)
    for job in finished:
        job.finish()


def _too_long(length: int) -> UserError:
    return UserError(f"a sequence of {length} tokens does not fit in the server's memory for training: shorten it")

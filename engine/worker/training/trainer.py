"""Carries out training commands. Nothing here waits for the device: answers follow once it has caught up."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from engine.records.errors import Failure, UserError, WarmloopError
from engine.records.training import Attach, Detach, ForwardBackward, Load, OptimStep, Publish, Save, Stepped
from engine.records.weights import AdapterSpec, Stored
from engine.records.wire import Ok
from engine.worker import checkpoints
from engine.worker.memory import GIB, Plan
from engine.worker.model.model import Model
from engine.worker.model.pack import Mode
from engine.worker.peers import Peers
from engine.worker.sampling.versions import Versions
from engine.worker.tasks import Answer, answer_when_done
from engine.worker.training.job import Job, Piece
from engine.worker.training.lanes import Lanes, Quick, QuickCommand
from engine.worker.training.passes import Passes, Scored
from engine.worker.training.slot import ROWS, Slot, slot_bytes
from engine.worker.training.slots import Slots, not_attached

T = TypeVar("T")

_SAVED_ROWS = {"weights": 1, "optimizer": 3, "gradients": 4}
_RECENT_VERSION_BYTES = 1 << 28


class Trainer:
    def __init__(self, model: Model, plan: Plan, peers: Peers, slots: Slots, versions: Versions) -> None:
        self._model, self._plan, self._peers, self._versions = model, plan, peers, versions
        self.slots, self.lanes = slots, Lanes()
        self.passes = Passes(model, plan, peers, self.free_memory)
        self.trained_tokens = 0
        self._writer = ThreadPoolExecutor(1, "checkpoints")  # one thread, so saves are answered in order

    def submit(self, command: QuickCommand | ForwardBackward, answer: Answer) -> None:
        if not isinstance(command, ForwardBackward):
            self.lanes.add(Quick(command, answer))
        elif not len(command.batch.lengths):
            Job(command, answer).finish()
        elif (longest := int(command.batch.lengths.max())) > self._plan.longest_sequence:
            answer(Failure.of(_too_long(longest)))
        else:
            self.lanes.add(Job(command, answer))

    def run_quick(self) -> None:
        for command, answer in self.lanes.take_quick():
            try:
                self._with_memory(partial(self._carry_out, command, answer), [command.tenant])
            except WarmloopError as error:
                answer(Failure.of(error))

    def take_pass(self) -> list[Piece]:
        return self.lanes.take_pass(self._plan.micro_batch_tokens, self._peers.replicas, self.slots)

    def run_pass(self, pieces: Sequence[Piece]) -> None:
        tenants = dict.fromkeys(piece.tenant for piece in pieces)
        slots = self._with_memory(lambda: {tenant: self.slots.get(tenant, tenants) for tenant in tenants}, tenants)
        scored = self.passes.run(pieces, slots)
        for piece in (pieces[index] for run, logprobs in scored if logprobs is not None for index in run):
            piece.job.launched += 1
            self.trained_tokens += piece.length
            # On every rank, also one that had no share of it, so that all agree on when to exchange gradients.
            slots[piece.tenant].has_gradient |= not piece.job.command.forward_only
        unfit = [pieces[run[0]] for run, logprobs in scored if logprobs is None]
        for job, length in {piece.job: piece.length for piece in unfit}.items():
            if job.launched and not job.command.forward_only:
                # Part of its gradient is in. Only replaying the journal in a new worker takes that out.
                raise torch.OutOfMemoryError(f"a sequence of {length} tokens no longer fits")
            self.lanes.abandon(job)
            job.answer(Failure.of(_too_long(length)))
        finished = [job for job in dict.fromkeys(piece.job for piece in pieces) if job.launched == len(job.rows)]
        self._model.device.then(lambda: _deliver(pieces, scored, finished))

    def free_memory(self, keep: Collection[str] = ()) -> None:
        self._writer.submit(int).result()  # saves hold copies on the device
        self.slots.page_out_all_but(keep)
        self._versions.leave_device()
        torch.cuda.empty_cache()

    def _with_memory(self, action: Callable[[], T], keep: Collection[str]) -> T:
        """For actions that allocate before they change anything."""
        try:
            return action()
        except torch.OutOfMemoryError:
            if self._peers.count > 1:
                raise  # paging here alone would put this rank out of step
        self.free_memory(keep)
        return action()

    def _carry_out(self, command: QuickCommand, answer: Answer) -> None:
        tenant = command.tenant
        if not isinstance(command, Attach | Detach) and tenant not in self.slots.specs:
            raise not_attached(tenant)
        match command:
            case Attach():
                self._attach(command)
            case Detach():
                self.slots.drop(tenant)
                self._versions.release(tenant)
            case Load():
                self._load(tenant, command.source, command.optimizer)
            case OptimStep():
                return self._step(command, answer)
            case Save():
                return self._save(command, answer)
            case Publish():
                values = self.slots.get(tenant).frozen.values
                if self._peers.replica == 0:
                    self._versions.publish(tenant, command.version, values.clone())
                if command.write and self._peers.leads:
                    return answer_when_done(answer, self._versions.write(command.version.id))
        return answer(Ok())

    def _attach(self, command: Attach) -> None:
        tenant, spec = command.tenant, command.spec
        if spec.rank == 0:
            self._check_full_fits(spec)
            if self._model.graphs:
                self._model.graphs.release(Mode.TRAIN)  # it cannot use them, and needs their memory
        self.slots.drop(tenant)
        self.slots.specs[tenant] = spec
        try:
            if command.source:
                self._load(tenant, command.source, None)
        except WarmloopError:
            self.slots.drop(tenant)
            raise

    def _check_full_fits(self, spec: AdapterSpec) -> None:
        if self._peers.mesh:
            raise UserError("full fine-tuning does not support --tensor-parallel-size above 1: use a LoRA rank")
        # Its slot, a copy of its gradient during a pass, and one published version.
        needed = slot_bytes(self._model, spec) + self._model.layout.size(spec) * (4 + self._model.device.dtype.itemsize)
        if needed > self._plan.full_bytes:
            raise UserError(
                f"full fine-tuning of this model needs {needed / GIB:.2f} GiB, but the server has "
                f"{self._plan.full_bytes / GIB:.2f} GiB for it: use a LoRA rank"
            )

    def _load(self, tenant: str, source: Stored, optimizer: bool | None) -> None:
        self.slots.make_room(tenant)
        slot = Slot.load(self._model, self.slots.specs[tenant], source, optimizer)
        if not self._peers.leads:
            slot.gradient.zero_()
        self.slots.put(tenant, slot)

    def _step(self, command: OptimStep, answer: Answer) -> None:
        slot, device = self.slots.get(command.tenant), self._model.device
        self._peers.sum_to_all(slot.gradient)
        norm, step = device.download(torch.stack([slot.apply_adam(command.adam), slot.step]))
        device.then(lambda: answer(Stepped(int(step), float(norm))))

    def _save(self, command: Save, answer: Answer) -> None:
        slot = self.slots.get(command.tenant)
        if command.contents == "gradients" and slot.has_gradient:
            self._peers.sum_to_leader(slot.gradient)
        if not self._peers.leads:
            return
        # A copy on the device takes a millisecond, and the tenant trains on while it is written.
        copy = slot.live_rows()[: _SAVED_ROWS[command.contents]].clone()
        budget = {"none": 0, "recent": max(copy.nbytes, _RECENT_VERSION_BYTES), "all": float("inf")}[command.versions]
        versions = self._versions.write_recent(command.tenant, budget)
        step = self._model.device.download(slot.step.long())
        fetch, spec = [self._model.device.fetch_later(copy)], slot.spec

        def write() -> Stored:
            weights, *rest = fetch.pop()()  # popped, to free the device's copy before the slow part
            state = {**dict(zip(ROWS[1:], rest, strict=False)), "step": step} if rest else {}
            for version in versions:
                version.result()
            return checkpoints.write(self._model, Path(command.folder), spec, weights, state)

        answer_when_done(answer, self._writer.submit(write))


def _deliver(pieces: Sequence[Piece], scored: Sequence[Scored], finished: Sequence[Job]) -> None:
    for run, logprobs in scored:
        if logprobs is not None:
            ran = [pieces[index] for index in run]
            for (job, rows), own in zip(ran, torch.split(logprobs, [piece.length for piece in ran]), strict=True):
                job.logprobs[rows] = own[:, : job.logprobs.shape[1]].numpy()
    for job in finished:
        job.finish()


def _too_long(length: int) -> UserError:
    return UserError(f"a sequence of {length} tokens does not fit in the server's memory for training: shorten it")

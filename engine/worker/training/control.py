"""Carries out control commands, which need no forward pass: attaching, steps, publishes, saves and loads."""

from collections import defaultdict
from pathlib import Path

import torch

from engine.records.training import (
    Attach,
    Detach,
    DimuonParams,
    DropGradient,
    Load,
    OptimStep,
    Publish,
    Save,
    Stepped,
)
from engine.records.weights import Stored
from engine.records.wire import Ok
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.request import Answer, Request, answer_when_done
from engine.worker.training.capacity import check_dimuon_fits, check_fits
from engine.worker.training.guests import Guests
from engine.worker.training.lanes import ControlCommand
from engine.worker.training.saves import Saves
from engine.worker.weights.slot import Slot
from engine.worker.weights.slots import SlotCache, not_attached
from engine.worker.weights.versions import VersionCache


class ControlRunner:
    """Runs one command at a time. A command that runs out of memory can be run again, and then counts only once."""

    def __init__(
        self, model: Model, plan: MemoryPlan, slots: SlotCache, versions: VersionCache, saves: Saves, guests: Guests
    ) -> None:
        self._model = model
        self._plan = plan
        self._slots = slots
        self._versions = versions
        self._saves = saves
        self._guests = guests
        # These are the positions of each tenant's failed batches. A step that needs one of them drops the gradient.
        self.failed_batches: defaultdict[str, set[int]] = defaultdict(set)

    def run(self, request: Request, command: ControlCommand) -> None:
        """Carries out the command, whose tenant must be pinned. Its answer may wait for the device or the disk."""
        tenant, answer = command.tenant, request.answer
        if not isinstance(command, Attach | Detach) and tenant not in self._slots.specs:
            raise not_attached(tenant)
        match command:
            case Attach():
                self._attach(command)
                self._slots.users[tenant] = request.user
            case Detach():
                self._slots.drop(tenant)
                self._versions.release(tenant)
                self.failed_batches.pop(tenant, None)
            case Load():
                self._load(tenant, command.source, command.optimizer)
            case OptimStep() if self.failed_batches[tenant].isdisjoint(command.needs):
                return self._step(command, answer)
            case OptimStep() | DropGradient():
                self._slots.get(tenant).drop_gradient()
            case Save():
                return self._saves.start(command, self._slots.get(tenant), request)
            case Publish():
                values = self._slots.get(tenant).frozen.values
                self._versions.pin(tenant, command.pinned)
                self._versions.publish(tenant, command.version, values)
                if command.write:
                    return answer_when_done(answer, self._versions.write(command.version.id))
        return answer(Ok())

    def _attach(self, command: Attach) -> None:
        tenant, spec = command.tenant, command.spec
        check_fits(self._model, self._plan, spec)
        self._slots.drop(tenant)
        self._slots.specs[tenant] = spec
        if command.source:
            self._load(tenant, command.source, None)
        elif tenant in self._guests:
            self._slots.put(tenant, self._guests.slot_of(tenant, spec, is_offloaded=self._slots.make_room(tenant)))

    def _load(self, tenant: str, source: Stored, optimizer: bool | None) -> None:
        is_offloaded = self._slots.make_room(tenant)
        slot = Slot.load(self._model, self._slots.specs[tenant], Path(source.folder), optimizer, is_offloaded)
        self._slots.put(tenant, slot)

    def _step(self, command: OptimStep, answer: Answer) -> None:
        device = self._model.device
        if is_dimuon := isinstance(command.params, DimuonParams):
            check_dimuon_fits(self._model, self._plan, self._slots.specs[command.tenant])
        slot = self._slots.get_for_step(command.tenant, needs_state=is_dimuon)
        norm, overflows, step = device.download(torch.stack([*slot.apply(command.params), slot.step]))
        device.then(lambda: answer(Stepped(int(step), float(norm), bool(overflows))))

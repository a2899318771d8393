"""One tenant's training state: float32 weights, gradient and Adam moments, and the copy that passes read."""

from pathlib import Path

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from engine.records.errors import UserError
from engine.records.training import AdamParams
from engine.records.weights import AdapterSpec, Stored
from engine.worker import checkpoints
from engine.worker.model.model import Model

# The rows of a slot's buffer, named as in a checkpoint. Each of a Save's `contents` is a prefix of them.
ROWS = ("weights", "exp_avg", "exp_avg_sq", "gradient")


def slot_bytes(model: Model, spec: AdapterSpec) -> int:
    working = 0 if model.device.dtype == torch.float32 else model.device.dtype.itemsize
    return model.layout.size(spec) * (4 * len(ROWS) + working)


class Slot:
    def __init__(self, model: Model, spec: AdapterSpec, rows: Tensor, step: int = 0) -> None:
        """`rows` are the first of ROWS, on any device; the rest start at zero."""
        self.spec = spec
        # On the device, which alone knows in time whether a step was applied.
        self.step = torch.full((), float(step), device=model.device.where)
        self.has_gradient = len(rows) == len(ROWS)
        self.buffer = torch.zeros(len(ROWS), model.layout.size(spec), device=model.device.where)
        self.buffer[: len(rows)].copy_(rows)
        self.master, self._exp_avg, self._exp_avg_sq, self.gradient = self.buffer
        working = self.master.to(model.device.dtype)  # the same tensor in float32
        self.frozen = model.layout.weights(spec, working)
        self.learning = model.layout.weights(spec, working, self.gradient)

    @classmethod
    def pristine(cls, model: Model, spec: AdapterSpec) -> "Slot":
        slot = cls(model, spec, torch.empty(0, model.layout.size(spec)))
        model.layout.seed(spec, slot.master)
        slot._refresh()
        return slot

    @classmethod
    def load(cls, model: Model, spec: AdapterSpec, source: Stored, optimizer: bool | None) -> "Slot":
        """With `optimizer` None, all that the folder holds: its gradient too."""
        slot, folder = cls.pristine(model, spec), Path(source.folder)
        checkpoints.read_weights(model, folder, source.checksum, spec, slot.master)
        slot._refresh()
        if optimizer is not False:
            wanted = dict(zip(ROWS[1 : None if optimizer is None else -1], slot.buffer[1:], strict=False))
            step = checkpoints.read_state(model, folder, spec, wanted)
            if step is None and optimizer:
                raise UserError("the checkpoint holds no optimizer state: load it without the optimizer")
            slot.step.fill_(step or 0)
            slot.has_gradient = bool(slot.gradient.any())
        return slot

    def live_rows(self) -> Tensor:
        return self.buffer if self.has_gradient else self.buffer[:-1]

    def apply_adam(self, adam: AdamParams) -> Tensor:
        """Returns the gradient's norm before clipping, without waiting for the device.

        If that is not finite, the gradient is dropped and all else stays as it is.
        """
        # In two stages: a CPU sums a long float32 vector too coarsely in one.
        parts = self.gradient.split(1 << (30 if self.gradient.is_cuda else 16))
        norm: Tensor = torch.stack([part.norm() for part in parts]).norm()
        shrink = ((norm + 1e-6) / adam.grad_clip_norm).clamp(min=1) if adam.grad_clip_norm else None
        adamw(
            [self.master],
            [self.gradient],
            [self._exp_avg],
            [self._exp_avg_sq],
            [],
            [self.step],
            fused=True,
            grad_scale=shrink,
            found_inf=(~norm.isfinite()).float(),
            amsgrad=False,
            beta1=adam.beta1,
            beta2=adam.beta2,
            lr=adam.learning_rate,
            weight_decay=adam.weight_decay,
            eps=adam.eps,
            maximize=False,
        )
        self.has_gradient = False
        self.gradient.zero_()
        self._refresh()
        return norm

    def _refresh(self) -> None:
        self.frozen.values.copy_(self.master)

"""A slot is one tenant's training state on the device, and takes its optimizer steps."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.optim.adamw import adamw

from engine.records.errors import UserError
from engine.records.training import AdamParams, DimuonParams
from engine.records.weights import AdapterSpec
from engine.worker.memory.planner import training_element_bytes
from engine.worker.model.model import Model
from engine.worker.weights import checkpoints, dimuon
from engine.worker.weights.transfers import HostCopy, update_on_device

# These are a slot's buffers, named as in a checkpoint. A `Save` writes the first one, three or four of them.
ROWS = ("weights", "exp_avg", "exp_avg_sq", "gradient")

# Adam divides by `eps` wherever the gradient's square is 0 in float32, which it is for gradients below about this.
_SMALLEST_EPS = 1e-18
# The optimizer's state is so many of the `ROWS`, from the first.
_STATE_ROWS = 3
# The trial of a step that may overflow copies so many elements of each row at a time.
_TRIAL_ELEMENTS = 1 << 22


def slot_bytes(model: Model, spec: AdapterSpec, is_offloaded: bool = False) -> int:
    """Returns the size of a slot on the device while it holds a gradient."""
    return model.layout.size(spec) * training_element_bytes(model, is_offloaded)


class Slot:
    """A tenant's float32 weights, optimizer moments and gradient, and a copy of the weights in the model's dtype.

    Forward passes read that copy, as `frozen`, or as `learning` if they add to the gradient. Between a step and the
    next backward pass a slot holds no gradient, so that more tenants fit on the device.

    The float32 weights and the moments are the optimizer's state, which no pass needs. An *offloaded* slot keeps that
    in host memory, and Adam's step brings it through the device piece by piece, with the same result.
    """

    def __init__(self, model: Model, spec: AdapterSpec, state: list[Tensor] | list[HostCopy]) -> None:
        """Allocates the copy of the weights without filling it. Use `pristine`, `paged_in` or `load`."""
        self.spec = spec
        self._model = model
        # The step count is on the device, which alone knows in time whether a step was applied.
        self.step = torch.zeros((), device=model.device.where)
        # The optimizer's state is in one of these two lists, in the order of `ROWS`.
        self._state = [row for row in state if isinstance(row, Tensor)]
        self._offloaded = [row.pinned(model.device.where) for row in state if isinstance(row, HostCopy)]
        if model.device.dtype == torch.float32:
            working = self.master
        else:
            working = torch.empty(model.layout.size(spec), dtype=model.device.dtype, device=model.device.where)
        self.frozen = self.learning = model.layout.weights(spec, working)
        # This is False while the gradient is absent or all zeros.
        self.has_gradient = False
        # Each of these waits for a moment that is still being copied from the host.
        self._arrivals: list[Callable[[], None]] = []

    @classmethod
    def pristine(cls, model: Model, spec: AdapterSpec, is_offloaded: bool) -> "Slot":
        """Returns the slot of a tenant that has not trained yet."""
        return cls._from_state(model, spec, _new_state(model, spec, is_offloaded), is_offloaded)

    @classmethod
    def paged_in(
        cls, model: Model, spec: AdapterSpec, rows: Sequence[HostCopy], step: Tensor, is_offloaded: bool
    ) -> "Slot":
        """Returns a slot from its rows on the host. Only a step needs the moments, so they arrive in the background."""
        slot = cls(model, spec, list(rows[:_STATE_ROWS]) if is_offloaded else _empty_state(model, spec))
        if not is_offloaded:
            rows[0].copy_to(slot.master)
        slot._refresh()
        if len(rows) == len(ROWS):
            slot.open_gradient()
            rows[-1].copy_to(slot.gradient)
        slot.step = step
        slot.has_gradient = len(rows) == len(ROWS)
        slot._arrivals = [row.copy_later(moment) for row, moment in zip(rows[1:], slot._state[1:], strict=False)]
        return slot

    @classmethod
    def load(cls, model: Model, spec: AdapterSpec, folder: Path, optimizer: bool | None, is_offloaded: bool) -> "Slot":
        """Returns a slot from a checkpoint, with or without its optimizer state.

        If `optimizer` is None, it takes all that the folder holds, including the gradient.
        """
        state = _new_state(model, spec, is_offloaded)
        checkpoints.read_weights(model, folder, spec, state[0], model.layout)
        wanted = dict(zip(ROWS[1:], state[1:], strict=False))
        if optimizer is None:
            wanted[ROWS[-1]] = torch.zeros_like(state[0], device=model.device.where)
        step = None if optimizer is False else checkpoints.read_state(model, folder, spec, wanted)
        if step is None and optimizer:
            raise UserError("the checkpoint holds no optimizer state: load it without the optimizer")
        slot = cls._from_state(model, spec, state, is_offloaded)
        slot.step.fill_(step or 0)
        if optimizer is None and any(model.shard.gather(bool(wanted[ROWS[-1]].any()))):
            slot.put_gradient(wanted[ROWS[-1]])
            if model.sharded:
                model.sharded.drop_repeated(spec, slot.gradient)
        return slot

    @classmethod
    def _from_state(cls, model: Model, spec: AdapterSpec, state: list[Tensor], is_offloaded: bool) -> "Slot":
        slot = cls(model, spec, [HostCopy(row) for row in state] if is_offloaded else state)
        slot._refresh()
        return slot

    @classmethod
    def holding(cls, model: Model, spec: AdapterSpec, fill: Callable[[Tensor], None], is_offloaded: bool) -> "Slot":
        """Returns a slot that never takes a step. `fill` writes its weights, in the model's dtype."""
        working = torch.empty(model.layout.size(spec), dtype=model.device.dtype, device=model.device.where)
        fill(working)
        state = _empty_state(model, spec, is_offloaded)
        state[0].copy_(working)
        return cls._from_state(model, spec, state, is_offloaded)

    @property
    def master(self) -> Tensor:
        """The float32 weights of a slot that is not offloaded."""
        return self._state[0]

    @property
    def is_offloaded(self) -> bool:
        return bool(self._offloaded)

    @property
    def row_bytes(self) -> int:
        """The size of the gradient, and of each of the state's rows."""
        return self.frozen.values.numel() * torch.float32.itemsize

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer's state, wherever it is."""
        return _STATE_ROWS * self.row_bytes

    @property
    def gradient(self) -> Tensor:
        assert self.learning.gradient is not None
        return self.learning.gradient

    @property
    def size_bytes(self) -> int:
        working = 0 if self.frozen.values.dtype == torch.float32 else self.frozen.values.nbytes
        return self.row_bytes * (len(self._state) + self.is_open) + working

    @property
    def is_open(self) -> bool:
        """Whether the gradient's buffer is allocated."""
        return self.learning.gradient is not None

    def open_gradient(self) -> None:
        if not self.is_open:
            gradient = torch.zeros_like(self.frozen.values, dtype=torch.float32)
            self.learning = self._model.layout.weights(self.spec, self.frozen.values, gradient)

    def rows(self) -> list[Tensor | HostCopy]:
        """Returns the buffers in the order of `ROWS`, leaving out a gradient that is all zeros."""
        return [*self._resident_state(), *self._offloaded, *([self.gradient] if self.has_gradient else [])]

    def offload(self) -> None:
        """Starts to move the optimizer's state to the host."""
        self._offloaded = [HostCopy(row) for row in self._resident_state()]
        self._state = []

    def restore(self) -> None:
        """Moves the optimizer's state back to the device."""
        state = _empty_state(self._model, self.spec)
        for copy, row in zip(self._offloaded, state, strict=True):
            copy.copy_to(row)
        self._state, self._offloaded = state, []

    def drop_gradient(self) -> None:
        self.learning = self.frozen
        self.has_gradient = False

    def take_gradient(self) -> Tensor | None:
        """Removes and returns the gradient, so that the next backward pass starts from zero."""
        gradient = self.gradient if self.has_gradient else None
        self.drop_gradient()
        return gradient

    def put_gradient(self, gradient: Tensor) -> None:
        self.learning = self._model.layout.weights(self.spec, self.frozen.values, gradient)
        self.has_gradient = True

    def apply(self, params: AdamParams | DimuonParams) -> tuple[Tensor, Tensor]:
        """Returns the gradient's norm before clipping and whether the step overflows, without waiting for the device.

        If the norm is not finite, or the step would leave a number that is not, the gradient is dropped and all else
        stays as it is. A step of Dimuon cannot overflow, as its size is bounded whatever the gradient, and it
        needs a slot that is not offloaded.
        """
        # The norm is taken in two stages, because a CPU sums a long float32 vector too coarsely in one.
        parts = self.gradient.split(1 << (30 if self.gradient.is_cuda else 16))
        norm: Tensor = torch.stack([part.norm() for part in parts]).norm()
        if sharded := self._model.sharded:
            # Until it is spread, the gradient of repeated columns is on one rank alone, so the norm counts it once.
            norm = self._model.shard.stack(norm).norm()
            sharded.spread_repeated(self.spec, self.gradient)
        shrink = ((norm + 1e-6) / params.grad_clip_norm).clamp(min=1) if params.grad_clip_norm else None
        overflows = torch.zeros_like(norm, dtype=torch.bool)
        if isinstance(params, AdamParams):
            params = replace(params, eps=max(params.eps, _SMALLEST_EPS))
            if _may_overflow(params):
                overflows = self._try_adam(params, shrink)
            self._apply_adam(params, shrink, ~norm.isfinite() | overflows)
        else:
            self._apply_dimuon(params, torch.ones_like(norm) if shrink is None else shrink, ~norm.isfinite())
        self.drop_gradient()
        return norm, overflows

    def _apply_adam(self, adam: AdamParams, shrink: Tensor | None, is_dropped: Tensor) -> None:
        def update(own: slice, state: list[Tensor]) -> None:
            _adam([*state, self.gradient[own]], self.step.clone(), adam, shrink, is_dropped)
            self.frozen.values[own] = state[0]

        self._update_state(update)
        self.step += ~is_dropped

    def _apply_dimuon(self, params: DimuonParams, shrink: Tensor, is_dropped: Tensor) -> None:
        """Takes a step of Dimuon, which has only one moment.

        The second moment's buffer holds the directions meanwhile, so nothing changes until all of them exist.
        """
        master, momentum, directions = self._resident_state()
        is_applied = (~is_dropped).float()
        new_share = is_applied * (1 - params.beta1)
        shrink = shrink.masked_fill(is_dropped, 1)
        dimuon.write_directions(self._model, self.spec, momentum, self.gradient, shrink, params.beta1, directions)
        momentum.lerp_(self.gradient.masked_fill_(is_dropped, 0).div_(shrink), new_share)
        master.sub_(
            directions.masked_fill_(is_dropped, 0), alpha=dimuon.step_size(params.learning_rate, self.spec.rank)
        )
        directions.zero_()
        self.step += is_applied
        self._refresh()

    def _try_adam(self, adam: AdamParams, shrink: Tensor | None) -> Tensor:
        """Returns whether the step would overflow, by taking it on a copy of one piece after another."""
        overflows = torch.zeros_like(self.step, dtype=torch.bool)

        def attempt(own: slice, state: list[Tensor]) -> None:
            for pieces in zip(*(row.split(_TRIAL_ELEMENTS) for row in [*state, self.gradient[own]]), strict=True):
                copy = torch.stack(pieces)
                _adam(copy.unbind(), self.step.clone(), adam, shrink, torch.zeros_like(overflows))
                overflows.logical_or_(~copy[:_STATE_ROWS].to(self.frozen.values.dtype).isfinite().all())

        self._update_state(attempt)
        return self._model.shard.stack(overflows.float()).any() if self._model.sharded else overflows

    def _update_state(self, update: Callable[[slice, list[Tensor]], None]) -> None:
        """Calls `update` for ranges of indices that cover the slot, with the state's values there on the device."""
        if self.is_offloaded:
            update_on_device(self._offloaded, self._model.device.where, update)
        else:
            update(slice(None), self._resident_state())

    def _resident_state(self) -> list[Tensor]:
        while self._arrivals:
            self._arrivals.pop()()
        return self._state

    def _refresh(self) -> None:
        """Brings the copy that forward passes read up to date with the float32 weights."""
        if self.is_offloaded:
            update_on_device(
                self._offloaded[:1], self._model.device.where, lambda own, rows: self.frozen.values[own].copy_(rows[0])
            )
        else:
            self.frozen.values.copy_(self.master)


def _empty_state(model: Model, spec: AdapterSpec, is_on_host: bool = False) -> list[Tensor]:
    return list(torch.empty(_STATE_ROWS, model.layout.size(spec), device="cpu" if is_on_host else model.device.where))


def _new_state(model: Model, spec: AdapterSpec, is_on_host: bool) -> list[Tensor]:
    """Returns a new run's weights, and moments that are zero."""
    state = [row.zero_() for row in _empty_state(model, spec, is_on_host)]
    # The weights are drawn on the device in any case, which is many times faster.
    master = torch.zeros_like(state[0], device=model.device.where) if is_on_host else state[0]
    model.layout.seed(spec, master)
    state[0].copy_(master)
    return state


def _may_overflow(adam: AdamParams) -> bool:
    """Returns whether a step needs a trial. Ordinary settings need none, which saves a sweep over the slot.

    A gradient whose norm is finite is below 2e19, and so is its average. With the gain below, a weight then moves by
    less than 1e31, which rounds to nothing near float32's largest number. The decay must not make a weight grow, and
    the betas must stay below 1 in float32.
    """
    gain = adam.learning_rate / (1 - adam.beta1) / adam.eps
    return not (gain < 5e11 and adam.learning_rate * adam.weight_decay <= 1 and max(adam.beta1, adam.beta2) < 1 - 1e-6)


def _adam(rows: Sequence[Tensor], step: Tensor, adam: AdamParams, shrink: Tensor | None, is_dropped: Tensor) -> None:
    master, exp_avg, exp_avg_sq, gradient = rows
    adamw(
        [master],
        [gradient],
        [exp_avg],
        [exp_avg_sq],
        [],
        [step],
        fused=True,
        grad_scale=shrink,
        found_inf=is_dropped.float(),
        amsgrad=False,
        beta1=adam.beta1,
        beta2=adam.beta2,
        lr=adam.learning_rate,
        weight_decay=adam.weight_decay,
        eps=adam.eps,
        maximize=False,
    )

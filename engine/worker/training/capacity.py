"""Works out which runs fit in the worker's memory, so that one that could never train is refused at its start."""

import torch
from msgspec.structs import replace

from engine.base_model.families import family_of
from engine.records.errors import UserError
from engine.records.weights import AdapterSpec
from engine.worker.memory.plan import GIB, MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.sizes import flags_that_fit
from engine.worker.weights.slot import slot_bytes

# The weights must shrink by so many times what a run lacks, since the workspace and the KV cache take a part of that.
_FREED_TIMES = 2


def check_fits(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> None:
    """Raises a `UserError` that says what to change, if a run with this spec cannot train here."""
    if not model.layout.size(spec):
        raise UserError("this model has none of the layers that the run would train: set train_attn")
    if spec.rank == 0:
        _check_full_is_supported(model)
    needed, room = _needed_bytes(model, plan, spec), _room_bytes(plan)
    if needed <= room:
        return
    sizes = f"needs {needed / GIB:.2f} GiB, but the server has {room / GIB:.2f} GiB for it"
    if spec.rank == 0:
        raise UserError(f"full fine-tuning of this model {sizes}: use a LoRA rank")
    largest = largest_rank(model, plan, spec)
    way_out = f"the largest rank that fits is {largest}" if largest else "no rank fits with these modules"
    if flags := flags_for(model, plan, spec):
        way_out += f", unless the server is started with {' or '.join(flags)}"
    raise UserError(f"rank {spec.rank} on this model {sizes}: {way_out}")


def check_dimuon_fits(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> None:
    """Raises a `UserError` if the run's whole slot does not fit on the device, as a step of Dimuon needs it to."""
    if (needed := slot_bytes(model, spec)) > (room := _room_bytes(plan)):
        raise UserError(
            f"a step of Dimuon at rank {spec.rank} needs {needed / GIB:.2f} GiB, but the server has "
            f"{room / GIB:.2f} GiB for it: use Adam, or a rank of at most {room * spec.rank // needed}"
        )


def flags_for(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> list[str]:
    """Returns the sets of flags that each shrink the base weights enough for such a run to fit."""
    missing_bytes = (_needed_bytes(model, plan, spec) - _room_bytes(plan)) * _FREED_TIMES
    return flags_that_fit(model.settings, model.device, plan.base_bytes - missing_bytes)


def largest_rank(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns the largest LoRA rank that fits when the modules of `spec` are trained."""
    return max(0, _room_bytes(plan) // _needed_bytes(model, plan, replace(spec, rank=1)))


def longest_sequence(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns the tokens of the longest sequence that such a run can train on."""
    return plan.longest_beside(_least_slot_bytes(model, plan, spec))


def resident_tenants(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns how many such tenants stay on the device, each with its gradient, while nothing else needs the room.

    It is 0 for a run that always keeps its optimizer's state on the host.
    """
    fitting = _room_bytes(plan) // slot_bytes(model, spec)
    return min(fitting, model.settings.max_resident_adapters or fitting)


def _room_bytes(plan: MemoryPlan) -> int:
    return plan.shared_bytes - plan.slab_bytes


def _least_slot_bytes(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    return slot_bytes(model, spec, is_offloaded=plan.offloads_optimizer and spec.rank > 0)


def _needed_bytes(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns the size of a run's slot, the second gradient that a large request makes, and one published version."""
    return _least_slot_bytes(model, plan, spec) + model.layout.size(spec) * (4 + model.device.dtype.itemsize)


def _check_full_is_supported(model: Model) -> None:
    model_type = model.config.model_type
    if family_of(model_type).has_float32_layers and model.device.dtype != torch.float32:
        raise UserError(f"full fine-tuning of {model_type} needs a server with --dtype float32: use a LoRA rank")
    settings = model.settings
    obstacles = {
        "--tensor-parallel-size above 1": settings.tensor_parallel_size > 1,
        "--quantize": settings.quantize,
        "--numerics exact": settings.numerics == "exact",
    }
    if flag := next((flag for flag, is_given in obstacles.items() if is_given), None):
        raise UserError(f"full fine-tuning does not support {flag}: use a LoRA rank")

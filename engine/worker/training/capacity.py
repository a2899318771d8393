"""Works out which runs fit in the worker's memory, so that one that could never train is refused at its start."""

from msgspec.structs import replace

from engine.records.errors import UserError
from engine.records.weights import AdapterSpec
from engine.worker.memory.plan import GIB, MemoryPlan
from engine.worker.model.model import Model
from engine.worker.weights.slot import slot_bytes


def check_fits(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> None:
    """Raises a `UserError` that says what to change, if a run with this spec cannot train here."""
    if not model.layout.size(spec):
        raise UserError("this model has none of the layers that the run would train: set train_attn")
    room = _room_bytes(plan)
    if spec.rank == 0:
        room += plan.graph_bytes
        _check_full_is_supported(model)
    needed = _needed_bytes(model, spec)
    if needed <= room:
        return
    sizes = f"needs {needed / GIB:.2f} GiB, but the server has {room / GIB:.2f} GiB for it"
    if spec.rank == 0:
        raise UserError(f"full fine-tuning of this model {sizes}: use a LoRA rank")
    largest = largest_rank(model, plan, spec)
    way_out = f"the largest rank that fits is {largest}" if largest else "no rank fits with these modules"
    raise UserError(f"rank {spec.rank} on this model {sizes}: {way_out}")


def largest_rank(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns the largest LoRA rank that fits when the modules of `spec` are trained."""
    return max(0, _room_bytes(plan) // _needed_bytes(model, replace(spec, rank=1)))


def resident_tenants(model: Model, plan: MemoryPlan, spec: AdapterSpec) -> int:
    """Returns how many such tenants stay on the device, each with its gradient, while nothing else needs the room."""
    fitting = _room_bytes(plan) // slot_bytes(model, spec)
    return min(fitting, model.settings.max_resident_adapters or fitting)


def _room_bytes(plan: MemoryPlan) -> int:
    return plan.shared_bytes - plan.slab_bytes


def _needed_bytes(model: Model, spec: AdapterSpec) -> int:
    """Returns the size of a run's slot, the copy of its gradient that a pass makes, and one published version."""
    return slot_bytes(model, spec) + model.layout.size(spec) * (4 + model.device.dtype.itemsize)


def _check_full_is_supported(model: Model) -> None:
    settings = model.settings
    obstacles = {
        "--tensor-parallel-size above 1": settings.tensor_parallel_size > 1,
        "--quantize": settings.quantize,
        "--numerics exact": settings.numerics == "exact",
    }
    if flag := next((flag for flag, is_given in obstacles.items() if is_given), None):
        raise UserError(f"full fine-tuning does not support {flag}: use a LoRA rank")

"""Rewrites any plain LoRA as the stored kind, which has one rank, alpha 32 and whole groups of modules.

It computes the same function. B takes on the difference in scale. Ranks and modules that are added start as a new
adapter's do, with a random A and a zero B, so they have no effect and can still learn.
"""

from torch import Size, Tensor

from engine.adapters.peft_config import PeftConfig
from engine.adapters.peft_tensors import PREFIX, Pair
from engine.adapters.skeleton import Skeleton
from engine.records.errors import UserError
from engine.records.weights import LORA_ALPHA, AdapterSpec


def convert(
    base: Skeleton, config: PeftConfig, pairs: dict[str, Pair], max_rank: int
) -> tuple[AdapterSpec, dict[str, Tensor]]:
    """Returns the tensors as a checkpoint stores them."""
    groups = [base.shapes(AdapterSpec(1, 0, index == 0, index == 1, index == 2)) for index in range(3)]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    adapted = {_target_of(module, pair, shapes, config, base.name): pair for module, pair in pairs.items()}
    rank = max(config.rank(_pattern_name(target)) for target in adapted)
    if rank > max_rank:
        raise UserError(f"the adapter has rank {rank}: raise --max-lora-rank from {max_rank}, here and on the server")
    attn, mlp, unembed = (any(_key(target, "A") in group for target in adapted) for group in groups)
    spec = AdapterSpec(rank, 0, attn, mlp, unembed)
    tensors = base.initial(spec)
    for target, pair in adapted.items():
        name, experts = _pattern_name(target), shapes[_key(target, "A")][0]
        own_rank, rescale = config.rank(name), config.scale(name) * rank / LORA_ALPHA
        a, b = (tensors[_key(target, side)] for side in "AB")
        a.view(experts, rank, -1)[:, :own_rank] = pair.a.view(experts, own_rank, -1)
        b.view(-1, rank, experts)[:, :own_rank] = pair.b.view(-1, own_rank, experts) * rescale
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError("the adapter's alpha makes its weights too large for float32")
    return spec, tensors


def _target_of(module: str, pair: Pair, shapes: dict[str, Size], config: PeftConfig, base_model: str) -> str:
    # The wrappers around a module of experts are named by how deeply they nest, so only shapes tell them apart.
    holder = module.removesuffix(".base_layer")
    candidates = [target for target in (holder, f"{holder}.base_layer") if _key(target, "A") in shapes]
    if not candidates:
        raise UserError(
            f"the adapter changes {module}, which is not an attention, MLP or output layer of {base_model}: "
            "check --base-model"
        )
    found = [list(pair.a.shape), list(pair.b.shape)]
    for target in candidates:
        (experts, inputs), (outputs, _) = (shapes[_key(target, side)] for side in "AB")
        width = config.rank(_pattern_name(target)) * experts
        if found == (expected := [[width, inputs], [outputs, width]]):
            return target
    raise UserError(
        f"{module} has matrices of shapes {found}, but its rank and {base_model} call for {expected}: "
        "check --base-model"
    )


def _key(module: str, side: str) -> str:
    return f"{PREFIX}{module}.lora_{side}.weight"


def _pattern_name(target: str) -> str:
    if target.endswith(".base_layer"):
        return target.removesuffix("base_layer") + "gate_up_proj"
    return f"{target}.down_proj" if target.endswith(".experts") else target

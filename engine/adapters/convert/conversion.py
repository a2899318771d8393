"""Rewrites any plain LoRA as the stored kind, which has one rank, alpha 32 and whole groups of modules.

It computes the same function. B takes on the difference in scale. Ranks and modules that are added start as a new
adapter's do, with a random A and a zero B, so they have no effect and can still learn.
"""

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from engine.adapters.convert.matching import GROUPS, Layer, Matcher
from engine.adapters.convert.names import bare
from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.adapters.serve.pairs import DOWN, GATE, INNER_WRAPPER, UP, Pair, fuse, gate_and_up_rows
from engine.adapters.serve.peft_config import PeftConfig
from engine.base_model.families import family_of
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.weights import LORA_ALPHA, AdapterSpec

_HEADER_BYTES = 16 << 20


def convert(
    base: Skeleton,
    family: Family,
    config: PeftConfig,
    matrices: dict[str, tuple[Array, Array]],
    max_rank: int,
    declared: AdapterSpec | None = None,
) -> tuple[AdapterSpec, dict[str, Tensor]]:
    """Returns the tensors as a checkpoint stores them. `declared` is what an uploader says that they are."""
    # The rank is checked early too, before one expert's matrices are repeated for all.
    _check_rank(max(map(config.rank, matrices)), max_rank)
    matcher = Matcher(base, family, config)
    pairs = matcher.match(matrices)
    groups = {matcher.layers[name].group for name in pairs}
    attn, mlp, unembed = (group in groups for group in GROUPS)
    spec = declared or AdapterSpec(config.r, 0, attn, mlp, unembed)
    if missing := [group for group in GROUPS if group in groups and not getattr(spec, group)]:
        raise UserError(f"the adapter changes layers of {missing[0]}, but lora_config has that switched off")

    shared = replace(spec, rank=1, train_mlp=True, expert_layout="shared_outer")
    has_shared = not family.has_gates or any(f".{GATE}.lora_" in name for name in base.shapes(shared))
    # Only the `per_expert` layout has adapters on a family's auxiliary linear layers.
    auxiliary = family_of(family.model_type).auxiliary_modules
    if has_shared and _outer_factors_are_shared(pairs) and all(auxiliary.isdisjoint(name.split(".")) for name in pairs):
        spec = replace(spec, expert_layout="shared_outer")
    elif not family.has_gates:
        raise UserError(
            f"the adapter has both matrices for each expert, but runs on {family.model_type} share one of them among "
            "the experts: merge the adapter with PEFT and serve that model"
        )
    else:
        spec, pairs = replace(spec, expert_layout="per_expert"), _per_expert(pairs, matcher.layers, family)

    widest = max(pairs, key=lambda name: pairs[name].rank)
    rank = pairs[widest].rank
    if declared and declared.rank not in (config.r, rank):
        raise UserError(f"the adapter has rank {config.r}, but lora_config says {declared.rank}")
    _check_rank(rank, max_rank, f" in {widest}, whose parts are trained as one layer here")
    spec = replace(spec, rank=rank)
    tensors = base.initial(spec)
    _fill(tensors, pairs, rank)
    return spec, tensors


def largest_file_bytes(base: Skeleton, max_rank: int) -> int:
    """Returns a generous bound on the size of an adapter's file.

    It allows for both embeddings, and for float32 at four times the rank, which covers fused layers and a vision tower.
    """
    per_rank = max(map(base.layout.size, (AdapterSpec(1, 0), AdapterSpec(1, 0, expert_layout="shared_outer"))))
    embeddings: int = base.module.get_input_embeddings().weight.numel()
    return 4 * (4 * max_rank * per_rank + 2 * embeddings) + _HEADER_BYTES


def _check_rank(rank: int, max_rank: int, where: str = "") -> None:
    if rank > max_rank:
        raise UserError(f"the adapter has rank {rank}{where}: raise --max-lora-rank from {max_rank}")


def _outer_factors_are_shared(pairs: dict[str, Pair]) -> bool:
    """Returns whether all experts have the same factor on the side of the hidden states."""
    outer = [pair.a for name, pair in pairs.items() if name.endswith((f".experts.{GATE}", f".experts.{UP}"))]
    outer += [pair.b for name, pair in pairs.items() if name.endswith(f".experts.{DOWN}")]
    return all((factor == factor[:1]).all() for factor in outer)


def _per_expert(pairs: dict[str, Pair], layers: dict[str, Layer], family: Family) -> dict[str, Pair]:
    """Returns the pairs with the experts under PEFT's names, where gate and up are one layer."""
    pairs = dict(pairs)
    for holder in [name.removesuffix(f".{DOWN}") for name in layers if name.endswith(f".experts.{DOWN}")]:
        if down := pairs.pop(f"{holder}.{DOWN}", None):
            pairs[holder] = down
        outputs = 2 * layers[f"{holder}.{GATE}"].outputs
        rows = zip((GATE, UP), gate_and_up_rows(outputs, family.interleaves_experts), strict=True)
        parts = [(pair, own) for part, own in rows if (pair := pairs.pop(f"{holder}.{part}", None))]
        if not parts:
            continue
        fused = fuse(parts, outputs)
        # Gate and up with the same A were one layer before, and need no more rank than it had.
        if len(parts) == 2 and np.array_equal(parts[0][0].a, parts[1][0].a):
            fused = Pair(parts[0][0].a, np.add(*np.split(fused.b, 2, axis=2)))
        pairs[holder + INNER_WRAPPER] = fused
    return pairs


def _fill(tensors: dict[str, Tensor], pairs: dict[str, Pair], rank: int) -> None:
    """Writes the pairs into a new run's tensors, and rescales each B for the stored rank and alpha."""
    arrays = {bare(name): tensor.numpy() for name, tensor in tensors.items()}
    for name, pair in pairs.items():
        a, b = arrays[f"{name}.lora_A.weight"], arrays[f"{name}.lora_B.weight"]
        stored = Pair(a, b) if a.ndim == 3 else Pair.unpacked(a, b, len(a) // rank)
        stored.a[:, : pair.rank] = pair.a[: len(stored.a)]
        with np.errstate(over="ignore"):
            stored.b[..., : pair.rank] = pair.b[: len(stored.b)] * (rank / LORA_ALPHA)
        if not np.isfinite(b).all():
            raise UserError("the adapter's alpha makes its weights too large for float32")

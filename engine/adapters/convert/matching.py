"""Finds the base model's layer for each pair of an adapter's matrices, whoever named them and laid them out."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from engine.adapters.convert.names import EMBEDDINGS, HEAD, Names, bare
from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.adapters.serve.pairs import DOWN, GATE, INNER_WRAPPER, PREFIX, PROJECTIONS, UP, Pair, fuse, split_gate_up
from engine.adapters.serve.peft_config import PeftConfig
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.weights import AdapterSpec

GROUPS = ("train_attn", "train_mlp", "train_unembed")

_PARTS = [*PROJECTIONS, *PROJECTIONS.values()]
_EXPERT = re.compile(rf"(?P<holder>.+\.experts)(\.(?P<expert>\d{{1,6}}))?\.(?P<part>{'|'.join(_PARTS)})")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.base_layer)*$")
_OTHER_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|embed_(vision|audio)|connector)\.")


class Layer(NamedTuple):
    """The sizes of a linear layer, or of a stack of experts' layers, that a run can adapt."""

    # This is one of `GROUPS`.
    group: str
    inputs: int
    outputs: int
    experts: int = 1


def layers_of(base: Skeleton, family: Family) -> dict[str, Layer]:
    """Returns every layer that a run can adapt, by bare name, with experts under `w1`, `w3` and `w2`."""
    layers: dict[str, Layer] = {}
    for group in GROUPS:
        attn, mlp, unembed = (group == each for each in GROUPS)
        shapes = base.shapes(
            AdapterSpec(1, 0, attn, mlp, unembed, "per_expert" if family.has_gates else "shared_outer")
        )
        for name in [name for name in shapes if ".lora_A." in name]:
            a, b = shapes[name], shapes[name.replace(".lora_A.", ".lora_B.")]
            inputs = a[-1]
            outputs = b[-2]
            experts = max(a[0], b[0]) if len(a) == 3 else a[0]
            module = bare(name.removeprefix(PREFIX).rpartition(".lora_")[0])
            if module.endswith(INNER_WRAPPER):
                holder = module.removesuffix(INNER_WRAPPER)
                layers |= {f"{holder}.{part}": Layer(group, inputs, outputs // 2, experts) for part in (GATE, UP)}
            elif module.endswith(".experts"):
                layers[f"{module}.{DOWN}"] = Layer(group, inputs, outputs, experts)
            else:
                layers[module] = Layer(group, inputs, outputs, experts)
    return layers


class Matcher:
    """Gathers pairs under the names of `layers`. Each B has its scale multiplied in."""

    def __init__(self, base: Skeleton, family: Family, config: PeftConfig) -> None:
        self.layers = layers_of(base, family)
        self._names = Names(base.module)
        self._text_config = base.module.config.get_text_config()
        self._family = family
        self._config = config
        self._pairs: dict[str, Pair] = {}
        self._single_experts: defaultdict[str, dict[int, Pair]] = defaultdict(dict)
        self._fused_parts: defaultdict[str, dict[int, tuple[Pair, slice]]] = defaultdict(dict)

    def match(self, matrices: dict[str, tuple[Array, Array]]) -> dict[str, Pair]:
        for module, (a, b) in matrices.items():
            self._add(module, a, b)
        for name, pairs in self._single_experts.items():
            self._keep(name, _stacked(pairs, self.layers[name]))
        for name, parts in self._fused_parts.items():
            self._keep(name, fuse([parts[start] for start in sorted(parts)], self.layers[name].outputs))
        if not self._pairs:
            raise UserError("the adapter changes no attention, MLP or output layer of the base model")
        return self._pairs

    def _add(self, module: str, a: Array, b: Array) -> None:
        name = self._names.current(f"{module}.weight").removesuffix(".weight")
        if name not in self.layers:
            # Hosted Tinker calls gpt-oss's attention `attn`.
            name = re.sub(r"\.attn\.", ".self_attn.", name)
        # Hosted Tinker has its own name for the output layer, and the cookbook renames that to the embeddings if they
        # are tied.
        name = HEAD if name in ("unembed_tokens", EMBEDDINGS) else name
        expert = _EXPERT.fullmatch(name)
        if expert and (stack := f"{expert['holder']}.{self._family.part(expert['part'])}") in self.layers:
            layer = self.layers[stack]
            if expert["expert"] is None:
                self._keep(stack, self._hosted(module, a, b, layer))
            elif int(expert["expert"]) < layer.experts:
                self._single_experts[stack][int(expert["expert"])] = self._flat(module, a, b, layer._replace(experts=1))
            else:
                raise UserError(f"the adapter changes {module}, but the base model has {layer.experts} experts")
        elif name in self.layers:
            self._keep(name, self._flat(module, a, b, self.layers[name]))
        elif f"{name.removesuffix(INNER_WRAPPER)}.{DOWN}" in self.layers:
            self._add_parameter(module, name.removesuffix(INNER_WRAPPER), a, b)
        elif within := self._within_fused(name):
            fused, rows = within
            pair = self._flat(module, a, b, self.layers[fused]._replace(outputs=rows.stop - rows.start))
            self._fused_parts[fused][rows.start] = pair, rows
        elif not (kind := _untrained_kind(name)):
            raise UserError(
                f"the adapter changes {module}, which is not an attention, MLP or output layer of the base model: "
                "check that it was trained on this model"
            )
        elif b.any():
            # A pair whose B is zero does nothing. `all-linear` leaves such pairs on a vision tower that saw no image.
            raise UserError(f"the adapter changes {module}, {kind}, which runs do not train: merge it with PEFT")

    def _within_fused(self, name: str) -> tuple[str, slice] | None:
        """Returns the fused layer that `name` is a part of, and the part's rows.

        Hosted Tinker adapts the parts of a recurrent layer's input projection separately.
        """
        parent, _, leaf = name.rpartition(".")
        config = self._text_config
        if leaf in ("in_proj_q", "in_proj_k", "in_proj_v") and (fused := f"{parent}.in_proj_qkv") in self.layers:
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            part = "qkv".index(leaf[-1])
            return fused, slice(part * keys, self.layers[fused].outputs if part == 2 else (part + 1) * keys)
        if (
            leaf in ("gate_proj", "x_proj")
            and (fused := f"{parent}.in_proj") in self.layers
            and not self._family.has_gates
        ):
            inner = config.mamba_num_heads * config.mamba_head_dim
            return fused, slice(0, inner) if leaf == "gate_proj" else slice(inner, 2 * inner)
        return None

    def _add_parameter(self, module: str, holder: str, a: Array, b: Array) -> None:
        """Adds a pair from PEFT's `target_parameters`.

        PEFT names the wrappers around the experts by how deeply they nest, so only shapes tell them apart.
        """
        gate, down = self.layers[f"{holder}.{GATE}"], self.layers[f"{holder}.{DOWN}"]
        wrapped = module.removesuffix(INNER_WRAPPER)
        fits_down = (a.shape[-1:], b.shape[:1]) == ((down.inputs,), (down.outputs,))
        if not self._family.has_gates and (module != wrapped or not fits_down):
            self._keep(f"{holder}.{GATE}", self._flat(f"{wrapped}.up_proj", a, b, gate))
            return
        if fits_down:
            self._keep(f"{holder}.{DOWN}", self._flat(f"{wrapped}.down_proj", a, b, down))
            return
        fused = self._flat(f"{wrapped}.gate_up_proj", a, b, gate._replace(outputs=2 * gate.outputs))
        parts = split_gate_up(fused, self._family.interleaves_experts)
        rank = self._config.r
        if fused.rank == 2 * rank and not (parts[0].b[..., rank:].any() or parts[1].b[..., :rank].any()):
            # These are two pairs that an export or PEFT has fused, so they are taken apart again.
            halves = zip(parts, (slice(rank), slice(rank, None)), strict=True)
            parts = [Pair(pair.a[:, half], pair.b[..., half]) for pair, half in halves]
        for part, pair in zip((GATE, UP), parts, strict=True):
            self._keep(f"{holder}.{part}", pair)

    def _flat(self, module: str, a: Array, b: Array, layer: Layer) -> Pair:
        """Returns the pair for matrices in PEFT's two-dimensional layout."""
        width = self._config.rank(module) * layer.experts
        _check_shapes(module, a, b, [[width, layer.inputs], [layer.outputs, width]])
        return Pair.unpacked(a, self._scaled(module, b), layer.experts)

    def _hosted(self, module: str, a: Array, b: Array, layer: Layer) -> Pair:
        """Returns the pair for experts' matrices in hosted Tinker's three-dimensional layout."""
        rank = self._config.rank(module)
        a_count, b_count = (1 if side.shape[:1] == (1,) else layer.experts for side in (a, b))
        _check_shapes(module, a, b, [[a_count, rank, layer.inputs], [b_count, layer.outputs, rank]])
        return Pair(a, self._scaled(module, b))

    def _scaled(self, module: str, b: Array) -> Array:
        # An overflow is found later, when the finished tensors are checked.
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(b * np.float32(self._config.scale(module)))

    def _keep(self, name: str, pair: Pair) -> None:
        if name in self._pairs:
            raise UserError(f"the adapter holds several pairs of matrices for {name}")
        self._pairs[name] = pair


def _untrained_kind(name: str) -> str | None:
    return "a router" if _ROUTER.search(name) else "part of a vision tower" if _OTHER_TOWER.search(name) else None


def _check_shapes(module: str, a: Array, b: Array, expected: list[list[int]]) -> None:
    if (found := [list(a.shape), list(b.shape)]) != expected:
        raise UserError(
            f"{module} has matrices of shapes {found}, but its rank and the base model call for {expected}: "
            "check that it was trained on this model"
        )


def _stacked(pairs: dict[int, Pair], layer: Layer) -> Pair:
    """Returns single experts' pairs as one stack.

    An expert or a rank that the adapter lacks gets a zero B, and another expert's A so that it can still learn.
    """
    widest = max(pairs.values(), key=lambda pair: pair.rank)
    a = widest.a.repeat(layer.experts, axis=0)
    b = np.zeros((layer.experts, layer.outputs, widest.rank), np.float32)
    for expert, pair in pairs.items():
        a[expert, : pair.rank], b[expert, :, : pair.rank] = pair.a[0], pair.b[0]
    return Pair(a, b)

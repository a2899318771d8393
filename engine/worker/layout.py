"""Where each trained matrix lies in a tenant's one flat buffer, and what it is called on disk.

One buffer makes a step, a publish or a page-out a single operation. An adapter has some of the sections. Within one,
every offset is a multiple of the rank, so a kernel finds any matrix of any tenant from a pointer and a rank.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.records.errors import UserError
from engine.records.weights import AdapterSpec
from engine.worker import noise

ALIGNMENT = 8  # elements; keeps vector loads aligned
_PEFT_PREFIX = "base_model.model."
_SEED_BITS = 22  # the noise's minor counter holds this many bits of an element's index


class Section(IntEnum):
    ATTN = 0
    MLP = 1
    PER_EXPERT = 2  # both factors for each expert, as PEFT has them
    SHARED_OUTER = 3  # the factor on the hidden side is shared among the experts, as in hosted Tinker
    UNEMBED = 4


class Matrices(NamedTuple):
    """One [rank, width] matrix, or one for each expert. Offsets are within the section, in units of the rank."""

    offset: int
    width: int
    experts: int = 1
    expert_stride: int = 0


@dataclass(frozen=True)
class Target:
    """A weight that adapters change. B is held transposed, so that both factors are [rank, width]."""

    name: str  # the module that holds A and B in a checkpoint
    section: Section
    a: Matrices
    b: Matrices
    parameter: str | None = None  # in PER_EXPERT, the 3-D parameter that PEFT wraps

    @property
    def size(self) -> int:
        return _aligned(self.a.width * self.a.experts + self.b.width * self.b.experts)


@dataclass(frozen=True, eq=False)
class Weights:
    """An adapter, or at rank 0 a whole model, as a pass reads it."""

    spec: AdapterSpec
    values: Tensor  # flat, in the model's dtype
    starts: tuple[int | None, ...]  # of each section; None if it is not trained
    gradient: Tensor | None = None  # flat float32, which a backward pass adds to

    @property
    def is_full(self) -> bool:
        return self.spec.rank == 0


class Layout:
    def __init__(self, parameters: Mapping[str, nn.Parameter], per_expert_is_format_1: bool = False) -> None:
        """Format 1 counted Nemotron-H's MLPs as attention. Its runs, which are the `per_expert` ones, still do."""
        self.parameters, self.per_expert_is_format_1 = dict(parameters), per_expert_is_format_1
        self.targets: list[Target] = []
        self._section_sizes = dict.fromkeys(Section, 0)

    def add(
        self,
        name: str,
        section: Section,
        widths: tuple[int, int],
        experts: tuple[int, int] = (1, 1),
        parameter: str | None = None,
    ) -> Target:
        """`widths` and `experts` are those of A and of B."""
        (inputs, outputs), offset = widths, self._section_sizes[section]
        if section is Section.PER_EXPERT:  # each expert's A and B side by side
            a = Matrices(offset, inputs, experts[0], inputs + outputs)
            b = Matrices(offset + inputs, outputs, experts[1], inputs + outputs)
        else:
            a = Matrices(offset, inputs, experts[0], inputs)
            b = Matrices(offset + inputs * experts[0], outputs, experts[1], outputs)
        target = Target(name, section, a, b, parameter)
        self._section_sizes[section] += target.size
        self.targets.append(target)
        return target

    def size(self, spec: AdapterSpec) -> int:
        if spec.rank == 0:
            return sum(_aligned(parameter.numel()) for parameter in self.parameters.values())
        return spec.rank * sum(self._section_sizes[section] for section in self._trained(spec))

    def weights(self, spec: AdapterSpec, values: Tensor, gradient: Tensor | None = None) -> Weights:
        return Weights(spec, values, self._starts(spec), gradient)

    def targets_of(self, spec: AdapterSpec) -> list[Target]:
        sections = self._trained(spec)
        return [target for target in self.targets if target.section in sections]

    def factors(self, spec: AdapterSpec, flat: Tensor) -> Iterator[tuple[Target, Tensor, Tensor]]:
        """Views of each target's A and transposed B, both [experts or 1, rank, width]."""
        starts, rank = self._starts(spec), spec.rank
        for target in self.targets_of(spec):
            start = int(flat.storage_offset()) + (starts[target.section] or 0)
            a, b = (
                flat.as_strided((experts, rank, width), (stride * rank, width, 1), start + offset * rank)
                for offset, width, experts, stride in (target.a, target.b)
            )
            yield target, a, b

    def matrices(self, spec: AdapterSpec) -> Iterator[Matrices]:
        """Each target's A and B, with offsets from the start of the buffer."""
        starts = self._starts(spec)
        for target in self.targets_of(spec):
            start = (starts[target.section] or 0) // spec.rank
            yield from (factor._replace(offset=start + factor.offset) for factor in (target.a, target.b))

    def parameter_views(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        start = 0
        for name, parameter in self.parameters.items():
            yield name, flat[start : start + parameter.numel()].view(parameter.shape)
            start += _aligned(parameter.numel())

    def named(self, spec: AdapterSpec, flat: Tensor) -> dict[str, Tensor]:
        """The tensors as a checkpoint stores them."""
        return {name: view.reshape(shape).contiguous() for name, view, shape in self._stored_views(spec, flat)}

    def fill(self, spec: AdapterSpec, flat: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """The reverse of `named`. What `tensors` lacks stays as it is."""
        views = {text_only_name(name): (view, shape) for name, view, shape in self._stored_views(spec, flat)}
        for name, tensor in tensors.items():
            if text_only_name(name) not in views:
                raise UserError(f"the checkpoint holds {name}, which this run does not train")
            view, shape = views[text_only_name(name)]
            if tensor.shape != shape:
                raise UserError(f"the checkpoint's {name} has shape {list(tensor.shape)}, not {list(shape)}")
            view.copy_(tensor.to(flat.device).view(view.shape))

    def seed(self, spec: AdapterSpec, flat: Tensor) -> None:
        """Write a new tenant's weights over zeros: a function of `spec` and the base model alone.

        As in PEFT, A is uniform within 1/sqrt(inputs) and B is zero. A journal is replayed from these numbers, so
        they are part of the stored format: elements are counted through attention, then MLPs and experts in the
        model's order, then the output layer.
        """
        if spec.rank == 0:
            for name, view in self.parameter_views(flat):
                view.copy_(self.parameters[name].detach())
            return
        starts, counted, pieces = self._starts(spec), 0, []
        for target in sorted(self.targets_of(spec), key=lambda target: self._flag_of(spec, target.section)):
            start = (starts[target.section] or 0) + target.a.offset * spec.rank
            for expert in range(target.a.experts):
                edge = start + expert * target.a.expert_stride * spec.rank
                pieces += [(edge, 1, counted - start, target.a.width), (edge + target.a.width * spec.rank, 0, 0, 0)]
            counted += target.size * spec.rank
        edges, _, shifts, widths = torch.tensor(sorted(pieces), device=flat.device).T.contiguous()
        bounds = torch.where(widths > 0, widths.double() ** -0.5, 0).float()
        key = torch.from_numpy(noise.key_of("adapter", spec.seed)).to(flat.device)
        for block, values in enumerate(flat.split(1 << _SEED_BITS)):
            places = torch.arange(len(values), device=flat.device) + (block << _SEED_BITS)
            piece = torch.bucketize(places, edges, right=True) - 1
            index = places + shifts[piece]
            draws = noise.uniform(key, index >> _SEED_BITS, index & (1 << _SEED_BITS) - 1)
            values.copy_((2 * draws - 1) * bounds[piece])

    def _trained(self, spec: AdapterSpec) -> list[Section]:
        flags = (spec.train_attn, spec.train_mlp, spec.train_unembed)
        shares = spec.expert_layout == "shared_outer" and self._section_sizes[Section.SHARED_OUTER]
        unused = Section.PER_EXPERT if shares else Section.SHARED_OUTER
        return [
            section
            for section, size in self._section_sizes.items()
            if spec.rank and size and flags[self._flag_of(spec, section)] and section is not unused
        ]

    def _flag_of(self, spec: AdapterSpec, section: Section) -> int:
        """Which of `train_attn`, `train_mlp` and `train_unembed` covers it."""
        if section is Section.MLP and self.per_expert_is_format_1 and spec.expert_layout == "per_expert":
            return 0
        return {Section.ATTN: 0, Section.UNEMBED: 2}.get(section, 1)

    def _starts(self, spec: AdapterSpec) -> tuple[int | None, ...]:
        starts: list[int | None] = [None] * len(Section)
        start = 0
        for section in self._trained(spec):
            starts[section] = start
            start += self._section_sizes[section] * spec.rank
        return tuple(starts)

    def _stored_views(self, spec: AdapterSpec, flat: Tensor) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        if spec.rank == 0:
            yield from ((name, view, tuple(view.shape)) for name, view in self.parameter_views(flat))
            return
        for target, a, b in self.factors(spec, flat):
            name = f"{_PEFT_PREFIX}{target.name}.lora_{{}}.weight".format
            if target.section is Section.SHARED_OUTER:
                yield name("A"), a, tuple(a.shape)
                yield name("B"), b.mT, tuple(b.mT.shape)
            else:
                yield name("A"), a, (len(a) * spec.rank, target.a.width)
                yield name("B"), b.permute(2, 1, 0), (target.b.width, spec.rank * len(b))


def text_only_name(name: str) -> str:
    """Format 1 named an adapter's modules after the class without a vision tower."""
    return name.replace("model.language_model.", "model.")


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

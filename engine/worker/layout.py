"""Where each trained matrix lies in a tenant's one flat buffer, and what it is called on disk.

With one buffer, an optimizer step, a publish or a page-out is a single operation. The buffer has sections, of which an
adapter has those that it trains. Within a section every offset is a multiple of the rank, so a kernel finds any matrix
of any tenant from a pointer and a rank.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.records.errors import UserError
from engine.records.weights import AdapterSpec
from engine.worker import noise

# Each target's size is a multiple of this many elements, which keeps vector loads aligned.
ALIGNMENT = 8
_PEFT_PREFIX = "base_model.model."
# When A is drawn, this many low bits of an element's index are the minor counter of `noise.uniform`.
_SEED_BITS = 22


class Section(IntEnum):
    """A group of targets that an adapter has either all or none of."""

    ATTN = 0
    MLP = 1
    # Each expert has both factors of its own, as in PEFT.
    PER_EXPERT = 2
    # The experts share the factor on the hidden side, as in hosted Tinker.
    SHARED_OUTER = 3
    UNEMBED = 4
    # These linear layers count as attention in the `per_expert` layout, and are frozen in the other.
    AUXILIARY = 5


class Matrices(NamedTuple):
    """Where one [rank, width] matrix lies, or one for each expert.

    `offset` and `expert_stride` are in units of the rank, and `offset` counts from the start of the section.
    """

    offset: int
    width: int
    experts: int = 1
    expert_stride: int = 0


@dataclass(frozen=True)
class Target:
    """A weight that adapters change. B is held transposed, so that both factors are [rank, width]."""

    # This is the name of the module that holds A and B in a checkpoint.
    name: str
    section: Section
    a: Matrices
    b: Matrices
    # In `PER_EXPERT`, this is the name of the three-dimensional parameter that PEFT wraps.
    parameter: str | None = None

    @property
    def size(self) -> int:
        return _aligned(self.a.width * self.a.experts + self.b.width * self.b.experts)


@dataclass(frozen=True, eq=False)
class Weights:
    """An adapter, or at rank 0 a whole model, as a forward pass reads it."""

    spec: AdapterSpec
    # The values are flat, and in the model's dtype.
    values: Tensor
    # Each section starts at this index of `values`, or has None if it is not trained.
    starts: tuple[int | None, ...]
    # A backward pass adds to this flat float32 tensor.
    gradient: Tensor | None = None

    @property
    def is_full(self) -> bool:
        return self.spec.rank == 0


class Layout:
    """All targets of one base model. An `AdapterSpec` selects some of them, and gives them their rank.

    `parameters` are the base model's own, which a full fine-tune trains. Stored format 1 counted Nemotron-H's MLPs as
    attention. With `per_expert_is_format_1`, runs in the `per_expert` layout, which date from that format, still do.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], per_expert_is_format_1: bool = False) -> None:
        self.parameters = dict(parameters)
        # Those of them that are held in another form each have a function here that rebuilds their values.
        self.emptied: Mapping[Tensor, Callable[[], Tensor]] = {}
        self.per_expert_is_format_1 = per_expert_is_format_1
        # This is the layout of an unsplit adapter, which is the one that checkpoints have.
        self.whole = self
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
        """Appends a target to its section. `widths` and `experts` each give A's number and then B's."""
        inputs, outputs = widths
        offset = self._section_sizes[section]
        # In this section, each expert's A and B lie side by side.
        if section is Section.PER_EXPERT:
            a = Matrices(offset, inputs, experts[0], inputs + outputs)
            b = Matrices(offset + inputs, outputs, experts[1], inputs + outputs)
        else:
            a = Matrices(offset, inputs, experts[0], inputs)
            b = Matrices(offset + inputs * experts[0], outputs, experts[1], outputs)
        target = Target(name, section, a, b, parameter)
        self._section_sizes[section] += target.size
        self.targets.append(target)
        return target

    @property
    def has_experts(self) -> bool:
        """Whether there are routed experts that take the `shared_outer` layout, as all native ones do."""
        return self._section_sizes[Section.SHARED_OUTER] > 0

    def size(self, spec: AdapterSpec) -> int:
        """Returns the number of elements in the buffer of such an adapter."""
        if spec.rank == 0:
            return sum(_aligned(parameter.numel()) for parameter in self.parameters.values())
        return spec.rank * sum(self._section_sizes[section] for section in self._trained(spec))

    def weights(self, spec: AdapterSpec, values: Tensor, gradient: Tensor | None = None) -> Weights:
        return Weights(spec, values, self._starts(spec), gradient)

    def targets_of(self, spec: AdapterSpec) -> list[Target]:
        sections = self._trained(spec)
        return [target for target in self.targets if target.section in sections]

    def factors(self, spec: AdapterSpec, flat: Tensor) -> Iterator[tuple[Target, Tensor, Tensor]]:
        """Yields each target with views of its A and its transposed B, both [experts or 1, rank, width]."""
        starts, rank = self._starts(spec), spec.rank
        for target in self.targets_of(spec):
            start = int(flat.storage_offset()) + (starts[target.section] or 0)
            a, b = (
                flat.as_strided((experts, rank, width), (stride * rank, width, 1), start + offset * rank)
                for offset, width, experts, stride in (target.a, target.b)
            )
            yield target, a, b

    def matrices(self, spec: AdapterSpec) -> Iterator[Matrices]:
        """Yields where each target's A and B lie, with offsets from the start of the buffer."""
        starts = self._starts(spec)
        for target in self.targets_of(spec):
            start = (starts[target.section] or 0) // spec.rank
            yield from (factor._replace(offset=start + factor.offset) for factor in (target.a, target.b))

    def parameter_views(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields each parameter's name and its view in the buffer of a fully fine-tuned model."""
        start = 0
        for name, parameter in self.parameters.items():
            yield name, flat[start : start + parameter.numel()].view(parameter.shape)
            start += _aligned(parameter.numel())

    def named(self, spec: AdapterSpec, flat: Tensor) -> dict[str, Tensor]:
        """Returns the buffer's tensors with the names and shapes that they have in a checkpoint."""
        return {name: view.reshape(shape).contiguous() for name, view, shape in self._stored_views(spec, flat)}

    def fill(self, spec: AdapterSpec, flat: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Copies a checkpoint's tensors into the buffer. Whatever `tensors` lacks stays as it is."""
        views = {text_only_name(name): (view, shape) for name, view, shape in self._stored_views(spec, flat)}
        for name, tensor in tensors.items():
            if text_only_name(name) not in views:
                raise UserError(f"the checkpoint holds {name}, which this run does not train")
            view, shape = views[text_only_name(name)]
            if tensor.shape != shape:
                raise UserError(f"the checkpoint's {name} has shape {list(tensor.shape)}, not {list(shape)}")
            view.copy_(tensor.to(flat.device).view(view.shape))

    def seed(self, spec: AdapterSpec, flat: Tensor) -> None:
        """Writes a new run's weights into a buffer of zeros. They depend on `spec` and the base model alone."""
        if spec.rank == 0:
            for name, view in self.parameter_views(flat):
                parameter = self.parameters[name]
                view.copy_(self.emptied.get(parameter, parameter.detach)())
            return
        initial_values = self.initial_values(spec, flat.device)
        for block, values in enumerate(flat.split(1 << _SEED_BITS)):
            values.copy_(initial_values(torch.arange(len(values), device=flat.device) + (block << _SEED_BITS)))

    def initial_values(self, spec: AdapterSpec, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Returns the function from indices into a new adapter's buffer to its weights there.

        As in PEFT, A is uniform within 1/sqrt(inputs) and B is zero. A journal is replayed from these numbers, so
        they are part of the stored format: elements are counted through attention, then MLPs and experts in the
        model's order, then the output layer.
        """
        starts = self._starts(spec)
        counted = 0
        # The buffer is cut into pieces, each an A or the gap after one. A piece is its first index, whether it is an A,
        # the shift from an index to that element's number in the counting, and A's width (0 for a gap).
        pieces = []
        for target in sorted(self.targets_of(spec), key=lambda target: self._flag_of(spec, target.section)):
            start = (starts[target.section] or 0) + target.a.offset * spec.rank
            for expert in range(target.a.experts):
                edge = start + expert * target.a.expert_stride * spec.rank
                pieces += [(edge, 1, counted - start, target.a.width), (edge + target.a.width * spec.rank, 0, 0, 0)]
            counted += target.size * spec.rank
        edges, _, shifts, widths = torch.tensor(sorted(pieces), device=device).T.contiguous()
        bounds = torch.where(widths > 0, widths.double() ** -0.5, 0).float()
        key = torch.from_numpy(noise.key_of("adapter", spec.seed)).to(device)

        def values_at(places: Tensor) -> Tensor:
            piece = torch.bucketize(places, edges, right=True) - 1
            index = places + shifts[piece]
            draws = noise.uniform(key, index >> _SEED_BITS, index & ((1 << _SEED_BITS) - 1))
            return (2 * draws - 1) * bounds[piece]

        return values_at

    def _trained(self, spec: AdapterSpec) -> list[Section]:
        flags = (spec.train_attn, spec.train_mlp, spec.train_unembed)
        shares = spec.expert_layout == "shared_outer" and self.has_experts
        unused = (Section.PER_EXPERT, Section.AUXILIARY) if shares else (Section.SHARED_OUTER,)
        return [
            section
            for section, size in self._section_sizes.items()
            if spec.rank and size and flags[self._flag_of(spec, section)] and section not in unused
        ]

    def _flag_of(self, spec: AdapterSpec, section: Section) -> int:
        """Returns which flag covers the section: 0 for `train_attn`, 1 for `train_mlp` and 2 for `train_unembed`."""
        if section is Section.MLP and self.per_expert_is_format_1 and spec.expert_layout == "per_expert":
            return 0
        return {Section.ATTN: 0, Section.AUXILIARY: 0, Section.UNEMBED: 2}.get(section, 1)

    def _starts(self, spec: AdapterSpec) -> tuple[int | None, ...]:
        starts: list[int | None] = [None] * len(Section)
        start = 0
        for section in self._trained(spec):
            starts[section] = start
            start += self._section_sizes[section] * spec.rank
        return tuple(starts)

    def _stored_views(self, spec: AdapterSpec, flat: Tensor) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        """Yields each tensor's name in a checkpoint, its view in the buffer, and its shape in a checkpoint."""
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
    """Returns a module's name in the class without a vision tower, which is how stored format 1 named it."""
    return name.replace("model.language_model.", "model.")


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

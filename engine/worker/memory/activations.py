"""Estimates how much device memory a training micro-batch needs, and how much it must recompute to need less."""

from dataclasses import dataclass

from engine.base_model.families import family_of
from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import RecurrentSpec
from engine.worker.layout import Section
from engine.worker.model.backends import experts_per_token, runs_per_layer
from engine.worker.model.model import Model
from engine.worker.model.stepwise import Recompute, nest_size

# One layer's LoRA down-projections keep about so many values for each token, at the usual ranks.
_LORA_HIDDEN_WIDTH = 1024
# Recomputing takes about this share of a training pass. It is a forward pass without each layer's last matmul.
_FORWARD_SHARE = 0.34


@dataclass(frozen=True)
class Activations:
    """The sizes of a model's activations, in bytes for each token."""

    layers: int
    # A layer keeps this much for the backward pass.
    layer_bytes: int
    # A layer that is recomputed keeps only its input.
    input_bytes: int
    # This much more is in use while one layer's backward pass runs.
    working_bytes: int
    # This many recurrent layers can keep their scan's results, each in so many more bytes.
    scans: int
    scan_bytes: int
    # A forward pass that keeps nothing needs this much.
    forward_bytes: int
    # If any layer is recomputed, each of the others keeps this much less.
    remade_bytes: int = 0

    @classmethod
    def of(cls, model: Model) -> "Activations":
        size = model.device.dtype.itemsize
        config = model.config
        family = family_of(config.model_type)
        choices = experts_per_token(config)
        if model.native:
            lora_width = _LORA_HIDDEN_WIDTH if model.has_kernels else 0
            widths = [layer.kept_width + lora_width for layer in model.native.layers]
        else:
            inner = (each for each in model.layout.targets if each.section is not Section.UNEMBED)
            total = sum((each.a.width + each.b.width) * ((choices or 1) if each.parameter else 1) for each in inner)
            widths = [int(total * family.kept_factor * runs_per_layer(config)) // config.num_hidden_layers]
        # torch's own operations keep more than the kernels do.
        mean_width = sum(widths) // len(widths)
        layer_bytes = mean_width * size * (1 if model.has_kernels else 2)
        routed_bytes = choices * config.hidden_size * size
        if model.native and model.has_kernels:
            # The one layer that is recomputed at a time may keep more than the mean.
            layers = zip(model.native.layers, widths, strict=True)
            largest_bytes = size * max(
                mean_width, *(each.working_width + max(own - mean_width, 0) for each, own in layers)
            )
        else:
            largest_bytes = layer_bytes * 3 // 2 if model.is_recurrent else layer_bytes
        cross_layer_bytes = model.native.cross_layer_width * size if model.native else 0
        working_bytes = largest_bytes + routed_bytes + cross_layer_bytes + 5 * config.hidden_size * size
        recurrent = model.native.recurrent if model.native and model.has_kernels else []
        remade = [layer.remade_width for layer in model.native.layers] if model.native and model.has_kernels else [0]
        return cls(
            layers=config.num_hidden_layers,
            layer_bytes=layer_bytes,
            remade_bytes=sum(remade) // len(remade) * size,
            input_bytes=(model.native.streams if model.native else family.input_factor) * config.hidden_size * size,
            working_bytes=working_bytes,
            scans=len(recurrent),
            scan_bytes=_scan_width(recurrent[0]) * size if recurrent else 0,
            forward_bytes=layer_bytes + routed_bytes + cross_layer_bytes,
        )

    @property
    def choices(self) -> list[Recompute]:
        """The ways to recompute activations, from the fastest to the one that needs least memory."""
        return [*(Recompute(layers) for layers in range(self.layers + 1)), Recompute(self.layers, nested=True)]

    def token_bytes(self, recompute: Recompute) -> int:
        """Returns the memory that each token needs, apart from any scans that are kept."""
        inputs = min(2 * nest_size(self.layers), self.layers) if recompute.nested else recompute.layers
        kept = max(self.layers - recompute.layers, 1)
        # The layer whose backward pass is running has made its activations again.
        dropped_bytes = (kept - 1) * self.remade_bytes if recompute.layers else 0
        return kept * self.layer_bytes - dropped_bytes + inputs * self.input_bytes + self.working_bytes

    def relative_time(self, recompute: Recompute) -> float:
        """Returns how long a pass takes with this choice, where one that keeps all activations takes 1."""
        return 1 + _FORWARD_SHARE * (recompute.layers / self.layers + recompute.nested)

    def scans_within(self, tokens: int, spare_bytes: float) -> int:
        """Returns how many layers can keep their scans of so many tokens in the spare memory."""
        return int(min(self.scans, max(spare_bytes, 0) / (tokens * self.scan_bytes))) if self.scans else 0

    def fastest_within(self, tokens: int, size_bytes: float) -> Recompute:
        """Returns the fastest choice under which so many tokens fit, or the smallest if none does."""
        fitting = (choice for choice in self.choices if tokens * self.token_bytes(choice) <= size_bytes)
        return next(fitting, self.choices[-1])


def _scan_width(spec: RecurrentSpec) -> int:
    """Returns about how many elements a scan leaves for each token.

    They are the convolution's outputs, the scan's outputs and updates, and for each chunk a state and two squares.
    """
    by_chunk = spec.matrix_floats + 2 * spec.value_heads * CHUNK_TOKENS**2
    return spec.conv_width + 2 * spec.value_width + by_chunk // CHUNK_TOKENS

"""Finds the weights of a model that adapters change, and the names that checkpoints give them.

This works for any architecture, from the names and types of transformers' modules. What it finds for a model is part of
the stored format.
"""

from typing import Any

from torch import nn

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.worker.layout import Layout, Section
from engine.worker.model.layer_stream import decoder_layers

EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")

# No adapter changes a router.
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# `train_mlp` covers a linear layer if it or one of its parents has such a name. `train_attn` covers the others.
_MLP_NAMES = {"mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "fc1", "fc2"}


def build_layout(model: Any, config: Any, shares_outer: bool) -> Layout:
    """Returns the layout of the model's adapters. The model needs only its shapes, so it may be on the meta device.

    `config` is the published one. If it has a vision tower, targets are named as in the class with the tower. With
    `shares_outer`, experts also get the `shared_outer` layout.
    """
    family = family_of(config.model_type)
    layout = Layout({}, per_expert_is_format_1=family.format_1_counts_mlps_as_attention)
    inside = set(decoder_layers(model).modules())
    for path, parent in model.named_modules():
        if parent not in inside:
            continue
        if hasattr(config, "vision_config") and path.startswith("model.layers."):
            path = path.replace("model.", "model.language_model.", 1)
        if holds_experts(parent):
            _add_experts(layout, path, parent, shares_outer)
        elif shares_outer and hasattr(parent, "is_transposed"):
            _add_experts_without_gate(layout, path, parent)
        for name, child in parent.named_children():
            if type(child) is nn.Linear and name not in _ROUTERS:
                names = {*path.split("."), name}
                is_mlp = _MLP_NAMES & names or name in family.mlp_linears
                section = Section.MLP if is_mlp else Section.ATTN
                if shares_outer and family.auxiliary_modules & names:
                    section = Section.AUXILIARY
                layout.add(f"{path}.{name}", section, (child.in_features, child.out_features))
    if not layout.targets:
        raise StartupError(f"{type(model).__name__} is not supported: it has no plain linear layers to adapt")
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    layout.add(name, Section.UNEMBED, (head.in_features, head.out_features))
    return layout


def holds_experts(module: nn.Module) -> bool:
    """Returns whether the module holds the stacked weights of experts that have a gate."""
    return hasattr(module, "is_transposed") and all(hasattr(module, name) for name in EXPERT_PARAMETERS)


def _add_experts(layout: Layout, path: str, experts: Any, shares_outer: bool) -> None:
    count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    # PEFT wraps the module once for each parameter, and the wrapper of the first parameter is the inner one.
    layout.add(f"{path}.base_layer", Section.PER_EXPERT, (hidden, 2 * inner), (count, count), f"{path}.gate_up_proj")
    layout.add(path, Section.PER_EXPERT, (inner, hidden), (count, count), f"{path}.down_proj")
    # Hosted Tinker calls the gate, up and down projections w1, w3 and w2.
    if shares_outer:
        layout.add(f"{path}.w1", Section.SHARED_OUTER, (hidden, inner), (1, count))
        layout.add(f"{path}.w3", Section.SHARED_OUTER, (hidden, inner), (1, count))
        layout.add(f"{path}.w2", Section.SHARED_OUTER, (inner, hidden), (count, 1))


def _add_experts_without_gate(layout: Layout, path: str, experts: Any) -> None:
    """Adds the up and down projections under hosted Tinker's names. Such experts have no `per_expert` layout."""
    count, hidden, inner = experts.down_proj.shape
    layout.add(f"{path}.w1", Section.SHARED_OUTER, (hidden, inner), (1, count))
    layout.add(f"{path}.w2", Section.SHARED_OUTER, (inner, hidden), (count, 1))

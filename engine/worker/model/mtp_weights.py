"""Reads a checkpoint's multi-token prediction (MTP) head, which transformers leaves out.

Qwen3.5 and later store it under `mtp.`. Its layer has the shapes of the model's own attention layers, so the head is
built from a copy of one of those.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.backends import experts_per_token, why_not_native
from engine.worker.model.layer_stream import decoder_layers
from engine.worker.model.ngram_tables import is_in_table
from engine.worker.model.quantized_parameters import QuantizedParameter, placeholder, quantized_parameters
from engine.worker.model.stored import StoredTensors

PREFIX = "mtp."


class DamagedHeadError(Exception):
    """The stored head is incomplete, has the wrong shapes, or has values that are not finite."""


class MtpModule(nn.Module):
    """The head's weights under their published names. `template` is the index of the layer that it is shaped like."""

    def __init__(self, model: Any, template: int) -> None:
        super().__init__()
        layer: Any = decoder_layers(model)[template]
        like = model.get_input_embeddings().weight
        size = like.shape[1]
        linear = partial(nn.Linear, bias=False, device=like.device, dtype=like.dtype)
        self.template = template
        if mixer := getattr(model.get_decoder(), "hyper_connection_mixer", None):
            # Qwen4's head reads all the residual streams, and normalizes them as one row.
            norm = partial(mixer.hc_norm.__class__, eps=mixer.hc_norm.eps)
            self.pre_fc_norm_embedding = norm(size).to(like)
            self.pre_fc_norm_hidden = norm(mixer.hc_count * size).to(like)
            self.fc_embedding, self.fc_hidden = linear(size, size), linear(size, size)
            self.layers = nn.ModuleList([deepcopy(layer)])
            self.hyper_connection_mixer = deepcopy(mixer)
        else:
            self.pre_fc_norm_embedding = deepcopy(layer.input_layernorm)
            self.pre_fc_norm_hidden = deepcopy(layer.input_layernorm)
            self.fc = linear(2 * size, size)
            self.layers = nn.ModuleList([deepcopy(layer)])
            self.norm = deepcopy(layer.input_layernorm)
        # A draft token takes about this share of a decode step's time, since both are bound by the weights they read.
        output = model.get_output_embeddings().weight.numel()
        top_k = experts_per_token(model.config.get_text_config())
        self.cost = (_weights_read(self, top_k) + output) / (_weights_read(decoder_layers(model), top_k) + output)


def shaped_head(model: Any) -> MtpModule | None:
    """Returns a head that is a copy of the model's last attention layer, or None if it has no such layer."""
    templates = [index for index, layer in enumerate(decoder_layers(model)) if hasattr(layer, "self_attn")]
    return MtpModule(model, templates[-1]) if templates else None


def head_skeleton(skeleton: Any, settings: WorkerSettings) -> MtpModule | None:
    """Returns the head on the meta device, or None if the worker is not to load one."""
    config = skeleton.config.get_text_config()
    if settings.speculation == "off" or why_not_native(config):
        return None
    names = StoredTensors.of(settings).files
    # Only the config can tell of random weights, and of a Hub model that has yet to be downloaded.
    has_head = any(name.startswith(PREFIX) for name in names) if names else getattr(config, "mtp_num_hidden_layers", 0)
    return shaped_head(skeleton) if has_head else None


@torch.no_grad()
def randomize_head(head: MtpModule, model: Any, where: torch.device) -> MtpModule:
    """Gives the head the initial values that transformers gives to the model's own layers."""
    torch.manual_seed(0)
    return head.to_empty(device=where).apply(model.get_decoder()._init_weights)


def quantized_in_head(head: MtpModule, settings: WorkerSettings) -> dict[str, QuantizedParameter]:
    """Returns the head's parameters that stay quantized, by their names within it. A damaged head has none."""
    try:
        return quantized_parameters(head, StoredTensors.of(settings), lambda name: name.removeprefix(PREFIX))
    except StartupError:
        return {}


@torch.no_grad()
def read_head(
    head: MtpModule, settings: WorkerSettings, device: Device, kept: Mapping[str, QuantizedParameter] = {}
) -> MtpModule:
    """Fills a skeleton from the checkpoint's files, or raises `DamagedHeadError`. Those in `kept` get placeholders."""
    stored = StoredTensors.of(settings)
    tensors = {name: placeholder(parameter.shape, device.where, device.dtype) for name, parameter in kept.items()}
    for name, parameter in head.named_parameters():
        if name not in kept:
            tensors[name] = torch.empty_like(parameter, device=device.where)
            for stored_name, part in _stored_parts(PREFIX + name, tensors[name], stored):
                _read_into(part, stored_name, stored)
    head.load_state_dict(tensors, assign=True)
    return head


def _weights_read(module: nn.Module, top_k: int) -> int:
    """Returns how many of the module's weights one token reads, if it chooses `top_k` of any experts."""
    parameters = ((name, each) for name, each in module.named_parameters() if not is_in_table(name))
    return sum((each[:top_k] if ".experts." in name else each).numel() for name, each in parameters)


def _stored_parts(name: str, values: Tensor, stored: StoredTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields the stored tensors that make up a parameter. Experts are stored either stacked or one by one."""
    module, _, own = name.rpartition(".")
    if name in stored.files or values.dim() < 3:
        yield name, values
        return
    matrices = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
    for expert, stack in enumerate(values):
        for matrix, part in zip(matrices, stack.chunk(len(matrices)), strict=True):
            yield f"{module}.{expert}.{matrix}.weight", part


def _read_into(values: Tensor, name: str, stored: StoredTensors) -> None:
    if name not in stored.files:
        raise DamagedHeadError(f"{name} is missing")
    try:
        found = stored.read(name, values.device, values.dtype)
    except StartupError as error:
        raise DamagedHeadError(str(error)) from None
    if found.shape != values.shape or not found.is_floating_point():
        raise DamagedHeadError(f"{name} is {found.dtype} {list(found.shape)}, but should be {list(values.shape)}")
    if found.itemsize == 1:
        raise DamagedHeadError(f"{name} is in FP8, but its scales are missing")
    values.copy_(found.to(values.device))
    if not torch.stack(values.aminmax()).isfinite().all():
        raise DamagedHeadError(f"{name} has values that are not finite")

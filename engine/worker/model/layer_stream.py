"""Hands over each decoder layer as soon as its weights have been read, while the rest of the model is still loading."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import GenerationMixin

from engine.records.errors import StartupError
from engine.system.heartbeat import heartbeat


def decoder_layers(model: Any) -> nn.ModuleList:
    layers = getattr(model.get_decoder(), "layers", None)
    if not isinstance(layers, nn.ModuleList):
        raise StartupError(f"{type(model).__name__} is not supported: it has no list of decoder layers to adapt")
    return layers


class LayerStream:
    """Calls `finish` once for each layer, in order.

    A finished layer stays out of the model until `close`, or transformers would initialize whatever is new in it.
    """

    def __init__(self, finish: Callable[[int, nn.Module], None]) -> None:
        self._finish = finish
        self._finished: list[nn.Module] = []

    def take_next(self, layers: nn.ModuleList) -> None:
        """Takes the next layer out of the model, and finishes it."""
        index = len(self._finished)
        layer, layers[index] = layers[index], nn.Identity()
        self._finished.append(layer)
        self._finish(index, layer)
        heartbeat.beat()

    def close(self, model: Any) -> None:
        """Finishes the remaining layers, and puts all layers back into the model."""
        layers = decoder_layers(model)
        while len(self._finished) < len(layers):
            self.take_next(layers)
        for index, layer in enumerate(self._finished):
            layers[index] = layer

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Returns a context for `from_pretrained`, in which each layer is finished once all its parameters are set.

        This relies on transformers building the model on the meta device, and then setting its parameters in order.
        """
        # transformers' loading threads would read every tensor to the device, far ahead of the current layer.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        model: Any = None
        # `finish` may set parameters too, and those must not trigger the hook again.
        finishing = False

        def on_module(parent: nn.Module, name: str, child: nn.Module) -> None:
            nonlocal model
            if isinstance(parent, GenerationMixin):
                model = parent

        def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            nonlocal finishing
            if model is None or finishing or parameter.is_meta:
                return
            layers, index = decoder_layers(model), len(self._finished)
            if index < len(layers) and _is_loaded(layers[index]):
                finishing = True
                self.take_next(layers)
                finishing = False

        with (
            register_module_module_registration_hook(on_module),
            register_module_parameter_registration_hook(on_parameter),
        ):
            yield


def _is_loaded(layer: nn.Module) -> bool:
    return not any(tensor.is_meta for tensor in chain(layer.parameters(), layer.buffers()))

"""Draws random weights for benchmarks on the device, such that the kernels do the same work as for a trained model."""

import math
from typing import Any

import torch
from torch import nn

from engine.worker.model.layer_stream import LayerStream, decoder_layers
from engine.worker.model.ngram_tables import randomize_tables, set_aside


@torch.no_grad()
def randomize(model: Any, where: torch.device, stream: LayerStream) -> None:
    """Gives random weights to a model that is on the meta device, and passes each layer to `stream`."""
    torch.manual_seed(0)
    layers = decoder_layers(model)
    has_experts = any(name.endswith(".experts") for name, _ in layers.named_modules())
    for layer in list(layers):
        tables = set_aside(layer)
        layer.to_empty(device=where).apply(model.get_decoder()._init_weights)
        randomize_tables(tables)
        module: Any
        for module in layer.modules():
            if hasattr(module, "A_log") and hasattr(module, "dt_bias"):
                _randomize_recurrent(module)
            if hasattr(module, "v_norm"):
                # Gemma 4 leaves the scaling of its attention scores to this weight.
                module.k_norm.weight.fill_(module.head_dim**-0.5)
            if hasattr(module, "ple_embedding"):
                # transformers starts this convolution at zero.
                nn.init.normal_(module.conv1d.weight, std=0.1)
        _round_as_published(layer)
        stream.take_next(layers)
    model.to_empty(device=where).init_weights()
    embeddings = model.get_input_embeddings().weight
    if has_experts and embeddings is not model.get_output_embeddings().weight:
        # Random layers soon drown small embeddings in what all tokens share, and every token picks the same experts.
        embeddings.normal_(std=2 * math.sqrt(len(layers)))
    _round_as_published(model)


def _round_as_published(module: nn.Module) -> None:
    """Rounds a CPU's float32 matrices to bfloat16, in which models are published. Such weights decode faster there."""
    for weight in module.parameters():
        if weight.is_cpu and weight.dtype == torch.float32 and weight.dim() > 1:
            weight.copy_(weight.bfloat16())


def _randomize_recurrent(module: Any) -> None:
    """Draws a recurrent layer's decay from Mamba 2's ranges, so that its heads remember from 1 to 1,000 tokens.

    With transformers' own initial values, the heads would forget at once.
    """
    like = torch.empty_like(module.A_log, dtype=torch.float32)
    module.A_log.copy_(like.uniform_(1, 16).log())
    time_step = like.uniform_(math.log(1e-3), math.log(1e-1)).exp()
    # This is the inverse of softplus.
    module.dt_bias.copy_(time_step.expm1().log())
    nn.init.normal_(module.conv1d.weight, std=module.conv1d.kernel_size[0] ** -0.5)

"""Lets transformers' layers take packed sequences on a GPU, through flash attention and fla's kernels."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers import AttentionInterface

_VARLEN = "varlen"
_LARGEST_FLASH_HEAD = 256


def pack_attention(longest: int) -> str:
    """Returns the name to load a model with. `longest` bounds a sequence's tokens."""
    AttentionInterface.register(_VARLEN, partial(_varlen_attention, longest))
    return _VARLEN


def pack_delta_net(model: Any) -> None:
    """Makes the recurrent layers respect sequence bounds.

    transformers hands the bounds to fla's delta rule, but takes its convolution from another package.
    """
    functions = vars(sys.modules[type(model).__module__])
    functions["causal_conv1d_fn"] = partial(_convolution, functions["causal_conv1d_fn"])
    # Flash attention cannot take Qwen4's selection. Up to its budget of 2,048 tokens, that has every key anyway.
    functions["build_attention_mask_from_topk"] = _nothing
    for module in model.modules():
        if hasattr(module, "indexer"):
            module.indexer.forward = _nothing
    # torch 2.11's compiler would tell it that it is being exported, and it would fall back to plain torch.
    functions["torch_chunk_gated_delta_rule"] = torch.compiler.disable(functions["torch_chunk_gated_delta_rule"])


def _nothing(*_: Any, **__: Any) -> None:
    """Stands in for work whose result no packed batch needs."""


def _varlen_attention(
    longest: int, _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size]."""
    groups = query.shape[1] // key.shape[1]
    query = query[0].transpose(0, 1)
    key, value = (each[0].transpose(0, 1).repeat_interleave(groups, dim=1) for each in (key, value))
    bounds = options["cu_seq_lens_q"]
    if query.shape[2] > _LARGEST_FLASH_HEAD:
        # torch cannot compile this kernel's backward pass with a scale of our own, so that goes into the queries.
        query = query * (options["scaling"] * query.shape[2] ** 0.5)
        return _efficient_attention(query[None], key[None], value[None], bounds, longest), None
    window = (options.get("sliding_window") or 0) - 1
    mixed, logsumexp = varlen_attn(
        query,
        key,
        value,
        bounds,
        bounds,
        longest,
        longest,
        scale=options.get("scaling"),
        window_size=(window, 0),
        return_aux=AuxRequest(lse=True),
    )
    if (sinks := options.get("s_aux")) is not None:
        # Flash attention has no gradient for its logsumexp. Leaving that term out only saves the baseline time.
        kept = torch.sigmoid(logsumexp.detach().T - sinks)
        mixed = (mixed * kept[..., None]).to(mixed.dtype)
    return mixed[None], None


def _efficient_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """Returns causal attention over packed sequences by the memory-efficient kernel, which takes any head size."""
    mixed: Tensor = torch.ops.aten._efficient_attention_forward(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        bias=None,
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        dropout_p=0.0,
        custom_mask_type=1,
        compute_log_sumexp=True,
    )[0]
    return mixed


def _convolution(plain: Callable[..., Tensor], *arguments: Any, dilation: int = 1, **options: Any) -> Tensor:
    """fla has no dilation, so Qwen4's n-grams take transformers' convolution, which ignores the sequences' bounds."""
    return plain(*arguments, dilation=dilation, **options) if dilation > 1 else _fla_convolution(*arguments, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _fla_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **options: Any) -> Tensor:
    """Returns fla's causal convolution of `x`, which has the shape [1, channels, tokens]."""
    convolve = import_module("fla.modules.causal_conv1d").causal_conv1d
    mixed: Tensor = convolve(x.mT, weight, bias, activation=activation, cu_seqlens=options["cu_seq_lens_q"])[0]
    return mixed.mT

"""Lays out each attention layer's keys and values within a page of the KV cache.

A page is one run of bytes with the keys and then the values of each layer in turn. Layers can therefore differ in their
dtype, and the cache can move a page without knowing what is in it.
"""

from math import prod
from typing import Any

from torch import Tensor

from engine.worker.batch.packed import PAGE_TOKENS, LayerCache
from engine.worker.kernels.specs import AttentionSpec
from engine.worker.model.model import Model


def page_bytes(model: Model) -> int:
    """Returns the size of a page. Where transformers holds the keys and values, pages only count their bytes."""
    if model.native:
        return sum(map(_layer_bytes, model.native.attention)) or 1
    width = sum(map(_key_width, model.config.per_layer_config))  # layers may differ, as Gemma 4's do
    return 2 * PAGE_TOKENS * width * model.device.dtype.itemsize


def layer_caches(model: Model, slab: Tensor) -> list[LayerCache]:
    """Returns each attention layer's views of a slab, which is uint8 [pages, page bytes]."""
    caches, start = [], 0
    for spec in model.native.attention if model.native else ():
        own = slab[:, start : start + _layer_bytes(spec)].view(spec.kv_format.dtype)
        caches.append(LayerCache(*own.unflatten(1, _layer_shape(spec)).unbind(1)))
        start += _layer_bytes(spec)
    return caches


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_key_value_heads", 0) or config.num_attention_heads
    return int(heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads))


def _layer_shape(spec: AttentionSpec) -> tuple[int, ...]:
    return 2, PAGE_TOKENS, spec.kv_heads, spec.head_size


def _layer_bytes(spec: AttentionSpec) -> int:
    return prod(_layer_shape(spec)) * spec.kv_format.dtype.itemsize

"""Divides the attention layers into groups, and lays out each group's keys and values within a page of the KV cache.

The layers of a group have the same window, and a sequence has one page table for each group. A page is one run of bytes
with the keys and then the values of each of the group's layers in turn, followed by any indexer's keys. All pages are
equally large, so the groups share one pool, layers can differ in their heads and dtype, and the cache can move a page
without knowing what is in it.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, lcm, prod
from typing import Any, NamedTuple

from torch import Tensor

from engine.worker.batch.packed import PAGE_TOKENS, LayerCache
from engine.worker.kernels.specs import INDEX_BLOCK_TOKENS, NO_WINDOW, AttentionSpec
from engine.worker.model.backends import runs_per_layer
from engine.worker.model.model import Model

# Each group costs the host a page table in every forward pass, so one more group has to save this share of the memory.
_GROUP_COST = 0.02


class LayerGroup(NamedTuple):
    """Attention layers that have the same window, and that share their pages."""

    window: int
    layers: list[AttentionSpec]


class KvLayout(NamedTuple):
    """The size of a page, and the groups of layers from the widest window to the narrowest."""

    page_bytes: int
    groups: list[LayerGroup]

    @classmethod
    def of(cls, model: Model) -> "KvLayout":
        """Returns the model's layout. Where transformers holds the keys and values, pages only count their bytes."""
        if model.native:
            layers = [*model.native.attention, *([model.mtp_head.spec] if model.mtp_head else [])]
            return cls.for_layers(layers, model.settings.max_sequence_length)
        width = sum(map(_key_width, model.config.per_layer_config))  # layers may differ, as Gemma 4's do
        width *= ceil(runs_per_layer(model.config))
        return cls(2 * PAGE_TOKENS * width * model.device.dtype.itemsize, [LayerGroup(NO_WINDOW, [])])

    @classmethod
    def for_layers(cls, layers: Sequence[AttentionSpec], longest_sequence: int) -> "KvLayout":
        """Returns the layout that wastes the fewest bytes on pages that their groups do not fill."""
        by_window: dict[int, list[AttentionSpec]] = {}
        for spec in sorted(layers, key=lambda spec: -spec.window):
            by_window.setdefault(spec.window if spec.window < longest_sequence else NO_WINDOW, []).append(spec)
        if len(by_window) <= 1:
            sizes = {sum(map(_layer_bytes, layers))}
        else:
            sizes = {size for same in by_window.values() for size in accumulate(map(_layer_bytes, same))}
        # Kernels count the distance between pages in heads.
        unit = lcm(*(_head_bytes(spec) for spec in layers))
        largest = max(map(_layer_bytes, layers), default=0)
        layouts = [cls._packed(by_window, -(-size // unit) * unit or 1) for size in sorted(sizes) if size >= largest]

        def cost(layout: KvLayout) -> float:
            # A group with no window counts twice, since it grows with the whole sequence.
            pages = sum(2 if group.window == NO_WINDOW else 1 for group in layout.groups)
            return pages * layout.page_bytes * (1 + _GROUP_COST * len(layout.groups))

        return min(layouts, key=cost)

    @classmethod
    def _packed(cls, by_window: dict[int, list[AttentionSpec]], page_bytes: int) -> "KvLayout":
        groups: list[LayerGroup] = []
        for window, layers in by_window.items():
            room = 0
            for spec in layers:
                if _layer_bytes(spec) > room:
                    groups.append(LayerGroup(window, []))
                    room = page_bytes
                groups[-1].layers.append(spec)
                room -= _layer_bytes(spec)
        return cls(page_bytes, groups or [LayerGroup(NO_WINDOW, [])])

    def layer_caches(self, slab: Tensor) -> list[LayerCache]:
        """Returns each attention layer's views of a slab, which is uint8 [pages, page bytes]."""
        caches = {}
        for number, group in enumerate(self.groups):
            start = 0
            for spec in group.layers:
                own, rest = slab[:, start : start + _layer_bytes(spec)].tensor_split([_kv_bytes(spec)], 1)
                keys, values = own.view(spec.kv_format.dtype).unflatten(1, _layer_shape(spec)).unbind(1)
                indexer = spec.indexer
                index_keys = rest.view(indexer.dtype).unflatten(1, (-1, indexer.head_size)) if indexer else None
                caches[spec.index] = LayerCache(keys, values, number, spec.window, index_keys)
                start += _layer_bytes(spec)
        return [caches[index] for index in sorted(caches)]


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_key_value_heads", 0) or config.num_attention_heads
    return int(heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads))


def _layer_shape(spec: AttentionSpec) -> tuple[int, ...]:
    return 2, PAGE_TOKENS, spec.kv_heads, spec.head_size


def _layer_bytes(spec: AttentionSpec) -> int:
    index_key_bytes = spec.indexer.head_size * spec.indexer.dtype.itemsize if spec.indexer else 0
    return _kv_bytes(spec) + PAGE_TOKENS // INDEX_BLOCK_TOKENS * index_key_bytes


def _kv_bytes(spec: AttentionSpec) -> int:
    return prod(_layer_shape(spec)) * spec.kv_format.dtype.itemsize


def _head_bytes(spec: AttentionSpec) -> int:
    return spec.head_size * spec.kv_format.dtype.itemsize

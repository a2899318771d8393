"""Keeps Qwen4's n-gram tables in the host's memory, from where a GPU's kernels read the few rows that a token needs.

A table is larger than the rest of the quantized model, and is published in shards. transformers would join those and
move the result to the device, so it is given a placeholder instead, and the shards are copied here one by one.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from engine.records.errors import StartupError
from engine.system.heartbeat import heartbeat
from engine.worker.device import empty_on_host
from engine.worker.model.quantized_parameters import placeholder
from engine.worker.model.stored import StoredTensors

_STORED = re.compile(r"(?P<table>.*layers\.(?P<layer>\d+)\..*\.ngram_embedding)\.(shard_(?P<shard>\d+)\.)?weight")
_SUFFIX = ".ngram_embedding"
# Random values are drawn for so many rows at a time.
_DRAWN_ROWS = 1 << 22
# This is transformers' own. With values near 1, the square root in the n-grams' gates would turn bfloat16's rounding
# into an error of several percent in the earlier layers' gradients.
_DRAWN_STD = 0.02


def ngram_tables(module: nn.Module) -> Iterator[nn.Embedding]:
    return (each for name, each in module.named_modules() if name.endswith(_SUFFIX))


def is_in_table(name: str) -> bool:
    """Returns whether a parameter or a stored tensor is a table, or a part of one."""
    return f"{_SUFFIX}." in name


def with_placeholders(
    tensors: dict[str, Any], layers: nn.ModuleList, where: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """Returns a checkpoint's tensors with one placeholder in place of each table's shards and scale."""
    placeholders = {}
    for match in filter(None, map(_STORED.fullmatch, tensors)):
        # A table in a layer that should have none is left for the loading report to name.
        for table in ngram_tables(layers[int(match["layer"]) : int(match["layer"]) + 1]):
            placeholders[match["table"]] = placeholder(table.weight.shape, where, dtype)
    others = {name: each for name, each in tensors.items() if name.partition(_SUFFIX)[0] + _SUFFIX not in placeholders}
    return others | {f"{name}.weight": each for name, each in placeholders.items()}


@torch.no_grad()
def read_tables(layer: nn.Module, index: int, stored: StoredTensors) -> None:
    """Fills the placeholder of any table in a decoder layer. A table in FP8 is dequantized by its one scale."""
    for table in ngram_tables(layer):
        matches = [each for each in map(_STORED.fullmatch, stored.files) if each and int(each["layer"]) == index]
        name, weight = matches[0]["table"], table.weight
        values = empty_on_host(weight.shape, weight.dtype, weight.device)
        scale = stored.read(f"{name}.weight_scale") if f"{name}.weight_scale" in stored.files else None
        filled = 0
        for match in sorted(matches, key=lambda match: int(match["shard"] or 0)):
            shard = stored.read(match[0])
            if not shard.is_floating_point() or (shard.itemsize == 1) != (scale is not None and scale.numel() == 1):
                raise StartupError(f"{match[0]} is in {shard.dtype}, but a table must be plain, or in FP8 with a scale")
            rows = values[filled : filled + len(shard)]
            filled += len(shard)
            if rows.shape != shard.shape:
                filled = -1
                break
            shard = shard.to(weight.device)
            rows.copy_(shard if scale is None else shard.float() * scale.item())
            heartbeat.beat()
        if filled != len(values):
            raise StartupError(
                f"the shards of {name} do not make up the {list(values.shape)} that config.json describes"
            )
        weight.data = values


def set_aside(layer: nn.Module) -> dict[nn.Embedding, torch.Size]:
    """Empties the tables of a layer on the meta device, so that it can be moved, and returns their shapes."""
    shapes = {table: table.weight.shape for table in ngram_tables(layer)}
    for table in shapes:
        table.weight.data = table.weight.new_empty(0, table.embedding_dim)
    return shapes


@torch.no_grad()
def randomize_tables(shapes: dict[nn.Embedding, torch.Size]) -> None:
    """Gives random values to the tables that `set_aside` has emptied."""
    for table, shape in shapes.items():
        table.weight.data = empty_on_host(shape, table.weight.dtype, table.weight.device)
        for rows in table.weight.split(_DRAWN_ROWS):
            rows.normal_(std=_DRAWN_STD)
            heartbeat.beat()

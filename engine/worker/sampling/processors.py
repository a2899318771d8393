"""Logit processors apply penalties, biases and masks. They affect which token is chosen, but never its logprob.

The host only lists what each row needs, and one kernel applies it to the whole batch.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.kernels.interface import LogitProcessors
from engine.worker.sampling.sequences import Sequence


class Processing(NamedTuple):
    """What is to be done to one sequence's next logits, in the formats of `LogitProcessors`."""

    adjustments: Array
    mask: Array | None


def next_adjustments(sequence: Sequence) -> Array:
    """Returns the biases and penalties for the sequence's next token, once its earlier tokens have been read back."""
    group, params = sequence.group, sequence.group.command.params
    if not group.is_penalised:
        return group.first_adjustments
    table = group.first_adjustments.copy() if sequence.adjustments is None else sequence.adjustments
    for token in sequence.tokens[sequence.adjusted_tokens :]:
        at = table[:, 0].searchsorted(np.float32(token))
        if at == len(table) or table[at, 0] != token:
            table = np.concatenate([table[:at], [(token, 0, 1, 0)], table[at:]], dtype=np.float32)
        sequence.token_counts[token] += 1
        subtracted = params.presence_penalty + params.frequency_penalty * sequence.token_counts[token]
        table[at, 2:] = params.repetition_penalty, subtracted
    sequence.adjustments, sequence.adjusted_tokens = table, len(sequence.tokens)
    return table


def processing_by_row(
    sequences: list[Sequence], processing: Mapping[Sequence, list[Processing]]
) -> list[Processing | None]:
    """Returns what is done to each row, given its sequence. A sequence with a draft has several rows."""
    remaining = {sequence: iter(rows) for sequence, rows in processing.items()}
    return [next(remaining[sequence], None) if sequence in remaining else None for sequence in sequences]


def upload_processors(
    by_row: list[Processing | None], words: int, upload: Callable[[Array], Tensor]
) -> LogitProcessors | None:
    """Returns the batch's processors on the device, after one upload, or None if it has none. A mask has `words`."""
    # The first mask serves every processed row that has none of its own.
    rows, adjustments, masks = [], [], [np.full(words, -1, np.int32)]
    end = 0
    for own in by_row:
        if own is None:
            rows.append((-1, 0, 0, 0))
            continue
        rows.append((0 if own.mask is None else len(masks), end, end + len(own.adjustments), 0))
        end += len(own.adjustments)
        adjustments.append(own.adjustments.view(np.int32).ravel())
        if own.mask is not None:
            masks.append(own.mask)
    if not adjustments:
        return None
    # A spare adjustment keeps the table from being empty, which would leave it without an address.
    uploaded = upload(np.concatenate([np.array(rows, np.int32).ravel(), *adjustments, np.zeros(4, np.int32), *masks]))
    table, adjusted, masked = uploaded.split_with_sizes([4 * len(rows), 4 * (end + 1), words * len(masks)])
    return LogitProcessors(table.view(-1, 4), adjusted.view(torch.float32).view(-1, 4), masked.view(-1, words))

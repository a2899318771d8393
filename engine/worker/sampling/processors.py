"""Logit processors apply penalties, biases and masks. They affect which token is chosen, but never its logprob.

The host only lists what each row needs, and one kernel applies it to the whole batch.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.errors import UserError
from engine.worker.kernels.interface import LogitProcessors
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.sequences import Sequence, SequenceGroup


class Processing(NamedTuple):
    """What is to be done to one sequence's next logits, in the formats of `LogitProcessors`."""

    adjustments: Array
    mask: Array | None


def next_processing(
    sequences: list[Sequence], drafts: Mapping[Sequence, list[int]], masks: TokenMasks
) -> tuple[dict[Sequence, list[Processing]], dict[SequenceGroup, UserError]]:
    """Returns what is done to each sequence's next row and to those of its draft, and the requests that cannot go on.

    The sequences' earlier tokens must have been read back.
    """
    processing: dict[Sequence, list[Processing]] = {}
    errors: dict[SequenceGroup, UserError] = {}
    for sequence, mask in masks.next_masks(sequences).items():
        if isinstance(mask, UserError):
            errors.setdefault(sequence.group, mask)
        else:
            processing[sequence] = [Processing(_next_adjustments(sequence), mask)]
    _extend_along_drafts(processing, drafts, masks)
    return processing, errors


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


def _next_adjustments(sequence: Sequence) -> Array:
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


def _extend_along_drafts(
    processing: Mapping[Sequence, list[Processing]], drafts: Mapping[Sequence, list[int]], masks: TokenMasks
) -> None:
    """Adds a row to each sequence's `processing`, which has that of its next token, for each token of its draft.

    A row counts only if the draft tokens up to it are accepted. So it gets what its sequence would get after those
    tokens, which is worked out on a copy of the sequence. The rows end at a token that a mask forbids, or that a
    grammar cannot go on from. If the sequence does draw that token, its next pass meets the same error.
    """
    ahead = {sequence: sequence.lookahead() for sequence in processing if drafts.get(sequence)}
    while ahead:
        for sequence, copy in list(ahead.items()):
            rows, draft = processing[sequence], drafts[sequence]
            if len(rows) > len(draft) or not _allows(rows[-1], draft[len(rows) - 1]):
                del ahead[sequence]
                continue
            copy.tokens.append(draft[len(rows) - 1])
            if copy.adjustments is not None:
                # The penalties are updated in place, and the row before still needs its own.
                copy.adjustments = copy.adjustments.copy()
        next_masks = masks.next_masks(list(ahead.values()))
        for sequence, copy in list(ahead.items()):
            if isinstance(mask := next_masks[copy], UserError):
                del ahead[sequence]
            else:
                processing[sequence].append(Processing(_next_adjustments(copy), mask))


def _allows(row: Processing, token: int) -> bool:
    return row.mask is None or bool(row.mask[token // 32] >> token % 32 & 1)

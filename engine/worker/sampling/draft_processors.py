"""Prepares the penalties and masks for the rows of a draft, while the device runs the pass that verifies it.

A row counts only if the draft tokens up to it are accepted. So it gets what its sequence would get after those tokens,
which is worked out on a copy of the sequence.
"""

from collections.abc import Mapping

from engine.records.errors import UserError
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.processors import Processing, next_adjustments
from engine.worker.sampling.sequences import Sequence


def extend_along_drafts(
    processing: Mapping[Sequence, list[Processing]], drafts: Mapping[Sequence, list[int]], masks: TokenMasks
) -> None:
    """Adds a row to each sequence's `processing`, which has that of its next token, for each token of its draft.

    It stops at a token that a mask forbids, or that a grammar cannot go on from. If the sequence does draw that token,
    its next pass meets the same error.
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
                processing[sequence].append(Processing(next_adjustments(copy), mask))


def _allows(row: Processing, token: int) -> bool:
    return row.mask is None or bool(row.mask[token // 32] >> token % 32 & 1)

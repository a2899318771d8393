"""Logit processors: penalties, biases and masks. They bear on the choice of a token, and never on its logprob."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.sampling.sequences import Sequence

_MASKED = -1e20  # finite, so that top-k can count such tokens, and far below any logit at any temperature


def process(logits: Tensor, sequences: list[Sequence], upload: Callable[[Array], Tensor]) -> Tensor:
    """For one step, once the sequences' earlier tokens have been read. Rows that ask for nothing keep their bits."""
    rows = [row for row, sequence in enumerate(sequences) if sequence.group.is_processed]
    indices = upload(np.array(rows))
    scores = logits[indices].float()
    for own, row in zip(scores, rows, strict=True):
        _penalise(own, sequences[row], upload)
    masks = {place: mask for place, row in enumerate(rows) if (mask := sequences[row].mask) is not None}
    if masks:
        places, bits = upload(np.array(list(masks))), torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_allowed = (upload(np.stack(list(masks.values())))[..., None] >> bits & 1).flatten(1).bool()
        scores[places] = scores[places].where(is_allowed[:, : logits.shape[1]], _MASKED)
    # Back to around zero: bfloat16 cannot tell apart logits that a bias has raised by 100.
    return logits.index_copy(0, indices, (scores - scores.amax(1, keepdim=True)).to(logits.dtype))


def _penalise(scores: Tensor, sequence: Sequence, upload: Callable[[Array], Tensor]) -> None:
    """In vLLM's order. `scores` is float32 [vocabulary]."""
    params = sequence.group.command.params
    if params.logit_bias:
        tokens, biases = sequence.group.logit_bias
        scores[upload(tokens)] += upload(biases)
    if (penalty := params.repetition_penalty) != 1:
        seen = upload(np.unique(sequence.all_tokens()))
        scores[seen] = torch.where((old := scores[seen]) > 0, old / penalty, old * penalty)
    if sequence.tokens and (params.presence_penalty or params.frequency_penalty):
        tokens, counts = np.unique(sequence.tokens, return_counts=True)
        penalties = params.presence_penalty + params.frequency_penalty * counts
        scores[upload(tokens)] -= upload(penalties.astype(np.float32))

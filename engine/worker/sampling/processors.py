"""Logit processors apply penalties, biases and masks. They affect which token is chosen, but never its logprob."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.sampling.sequences import Sequence

# A masked logit is finite, so that top-k can count its token, and far below any other at any temperature.
_MASKED = -1e20


def process(logits: Tensor, sequences: list[Sequence], upload: Callable[[Array], Tensor]) -> Tensor:
    """Returns one step's processed logits. Rows that use no processor keep their bits.

    The sequences' earlier tokens must have been read back from the device.
    """
    rows = [row for row, sequence in enumerate(sequences) if sequence.group.is_processed]
    indices = upload(np.array(rows))
    scores = logits[indices].float()
    for own, row in zip(scores, rows, strict=True):
        _penalise(own, sequences[row], upload)
    masks = {place: mask for place, row in enumerate(rows) if (mask := sequences[row].next_token_mask) is not None}
    if masks:
        places = upload(np.array(list(masks)))
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_allowed = (upload(np.stack(list(masks.values())))[..., None] >> bits & 1).flatten(1).bool()
        scores[places] = scores[places].where(is_allowed[:, : logits.shape[1]], _MASKED)
    # The scores are shifted back to around zero, because bfloat16 cannot tell apart logits that a bias has raised by
    # 100.
    return logits.index_copy(0, indices, (scores - scores.amax(1, keepdim=True)).to(logits.dtype))


def _penalise(scores: Tensor, sequence: Sequence, upload: Callable[[Array], Tensor]) -> None:
    """Applies the bias and the penalties in place, in the same order as vLLM. `scores` is float32 [vocabulary]."""
    params = sequence.group.command.params
    if params.logit_bias:
        tokens, biases = sequence.group.logit_bias
        scores[upload(tokens)] += upload(biases)
    if (penalty := params.repetition_penalty) != 1:
        seen = upload(np.unique(sequence.all_tokens()))
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / penalty, old * penalty)
    if sequence.tokens and (params.presence_penalty or params.frequency_penalty):
        tokens, counts = np.unique(sequence.tokens, return_counts=True)
        penalties = params.presence_penalty + params.frequency_penalty * counts
        scores[upload(tokens)] -= upload(penalties.astype(np.float32))

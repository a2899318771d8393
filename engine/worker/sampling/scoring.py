"""What a request may ask about its prompt: logprobs, top tokens, further targets and fresh draws."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import Candidates, PromptScores, Sample, SamplingParams
from engine.worker import noise
from engine.worker.layers.head import Logits
from engine.worker.model.model import Model
from engine.worker.sampling.choice import Chooser


def score(model: Model, command: Sample, logits: Logits, first: int) -> PromptScores:
    """`logits` are those that predict the prompt's tokens from `first` on."""
    scoring, upload, count = command.scoring, model.device.upload, len(logits.values)
    assert scoring
    logprobs = logits.logprobs(upload(command.prompt[first : first + count, None].astype(np.int64)))[:, 0]
    top = _candidates(logits, logits.values.topk(scoring.top_k).indices) if scoring.top_k else None
    targets = None
    if scoring.targets is not None:
        wanted = upload(scoring.targets[first - scoring.first :][:count].astype(np.int64))
        targets = logits.logprobs(wanted.clamp(min=0)).masked_fill(wanted < 0, 0).cpu().numpy()
    draws = _candidates(logits, _draw(model, command, logits.values, first, scoring.draws)) if scoring.draws else None
    return PromptScores(first, logprobs.cpu().numpy(), top, targets, draws)


def join(command: Sample, parts: Sequence[PromptScores]) -> PromptScores | None:
    scoring = command.scoring
    if scoring is None:
        return None
    targets = None
    if scoring.targets is not None:
        targets = _stack([part.targets for part in parts], scoring.targets.shape[1:], np.float32)
    return PromptScores(
        scoring.first,
        _stack([part.logprobs for part in parts], (), np.float32),
        _join_candidates([part.top for part in parts], scoring.top_k),
        targets,
        _join_candidates([part.draws for part in parts], scoring.draws),
    )


def _draw(model: Model, command: Sample, logits: Tensor, first: int, draws: int) -> Tensor:
    chooser = Chooser(model, [SamplingParams(1, 0, command.params.temperature)] * len(logits))
    positions = torch.arange(first, first + len(logits), device=logits.device)[None]
    keys = (model.device.upload(noise.key_of("draw", command.params.seed, draw)[None]) for draw in range(draws))
    return torch.stack([chooser.choose(logits, chooser.draw_noise(key, positions)[0]) for key in keys], dim=1)


def _candidates(logits: Logits, tokens: Tensor) -> Candidates:
    return Candidates(tokens.int().cpu().numpy(), logits.logprobs(tokens).cpu().numpy())


def _join_candidates(parts: Sequence[Candidates | None], width: int) -> Candidates | None:
    if not width:
        return None
    tokens = _stack([part.tokens for part in parts if part], (width,), np.int32)
    return Candidates(tokens, _stack([part.logprobs for part in parts if part], (width,), np.float32))


def _stack(parts: Sequence[Array | None], row_shape: tuple[int, ...], dtype: type) -> Array:
    """Right also for no rows, which a prompt of one token has."""
    return np.concatenate([np.empty((0, *row_shape), dtype), *(part for part in parts if part is not None)])

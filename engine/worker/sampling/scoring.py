"""Scores the prompts of the requests that ask for it.

For each position, a request may ask for its logprob, the top tokens, the logprobs of further target tokens, and draws,
which are tokens sampled at that position.

A few bytes of a request can ask for minutes of this work. So a prefill only leaves its hidden states with the request,
and they are scored in pieces, up to a budget in each turn.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.errors import UserError, WarmloopError
from engine.records.sampling import Candidates, PromptScores, Sample, SamplingParams
from engine.worker.batch.packed import Segment
from engine.worker.kernels.interface import Noise
from engine.worker.kernels.tables import FreshTables
from engine.worker.layers.head import Logits
from engine.worker.model.model import Model
from engine.worker.request import Account
from engine.worker.sampling.logprobs import top_tokens
from engine.worker.sampling.sequences import DIVERGED, SequenceGroup
from engine.worker.sampling.token_sampler import TokenSampler

# Costs are counted in rows of logits. A row costs one more for each draw, and for so many top tokens and targets.
_CANDIDATES_PER_ROW = 256
# A turn makes at most so many draws, because each takes its own kernel launches however few rows it has.
_DRAWS_PER_TURN = 32


class PromptScorer:
    """Turns the hidden states that prefills have left into scores, taking the requests in rotation."""

    def __init__(self, model: Model, budget_rows: int, fail: Callable[[SequenceGroup, WarmloopError], None]) -> None:
        self._model = model
        self._budget_rows = budget_rows
        self._fail = fail
        # These groups have hidden states to score. The one that has waited longest for a piece is first.
        self.groups: dict[SequenceGroup, None] = {}

    def run(self, users: Collection[str], costs: Counter[Account]) -> None:
        """Scores one turn's pieces of these users' prompts, and adds what each account used to `costs`.

        A preempted request waits, because its weights may have left the device.
        """
        while costs.total() < self._budget_rows:
            group = next((each for each in self.groups if each.running and each.account.user in users), None)
            if group is None:
                return
            costs[group.account] += self._score_piece(group)
            del self.groups[group]
            if group.scores and not _is_finite(group.scores[-1]):
                self._fail(group, UserError(DIVERGED))
            elif group.unscored_hidden:
                self.groups[group] = None

    def _score_piece(self, group: SequenceGroup) -> int:
        """Scores the group's next piece and returns its cost. Rows with many draws take several pieces.

        Their logits are computed again in each piece, so that none are kept between turns.
        """
        model = self._model
        command, weights = group.command, group.weights
        scoring = command.scoring
        assert scoring
        candidates = scoring.top_k + (0 if scoring.targets is None else scoring.targets.shape[1])
        row_cost = 1 + candidates // _CANDIDATES_PER_ROW
        fitting = max(1, self._budget_rows // (row_cost + min(scoring.draws, _DRAWS_PER_TURN)))
        hidden = group.unscored_hidden[0]
        first = scoring.first + group.scored_rows
        rows = min(len(hidden), model.head.chunk_rows, fitting)
        done = len(group.partial_draws) * _DRAWS_PER_TURN
        with model.use_full_weights(weights if weights and weights.is_full else None):
            logits = model.head.logits(hidden[:rows], model.head.adapters([Segment(0, rows, weights)]))
        draws = range(done, min(done + _DRAWS_PER_TURN, scoring.draws))
        drawn = [_candidates(logits, _draw(model, group, logits.values, first, draws))] if draws else []
        if draws.stop < scoring.draws:
            group.partial_draws += drawn
        else:
            group.scores.append(_score(model, command, logits, first, group.partial_draws + drawn))
            group.scored_rows += rows
            group.partial_draws = []
            group.unscored_hidden[0] = hidden[rows:]
            if rows == len(hidden):
                group.unscored_hidden.popleft()
        return rows * row_cost + len(draws) * max(rows, self._budget_rows // _DRAWS_PER_TURN)


def _score(model: Model, command: Sample, logits: Logits, first: int, drawn: Sequence[Candidates]) -> PromptScores:
    """Returns the scores of the prompt's tokens from `first` on, given the logits that predict them."""
    scoring = command.scoring
    upload = model.device.upload
    count = len(logits.values)
    assert scoring
    logprobs = logits.logprobs(upload(command.prompt[first : first + count, None].astype(np.int64)))[:, 0]
    top = _candidates(logits, top_tokens(logits.values, scoring.top_k)) if scoring.top_k else None
    targets = draws = None
    if scoring.targets is not None:
        wanted = upload(scoring.targets[first - scoring.first :][:count].astype(np.int64))
        targets = logits.logprobs(wanted.clamp(min=0)).masked_fill(wanted < 0, 0).cpu().numpy()
    if drawn:
        draws = Candidates(np.hstack([each.tokens for each in drawn]), np.hstack([each.logprobs for each in drawn]))
    return PromptScores(first, logprobs.cpu().numpy(), top, targets, draws)


def _is_finite(scores: PromptScores) -> bool:
    candidates = (each.logprobs for each in (scores.top, scores.draws) if each)
    return all(np.isfinite(each).all() for each in (scores.logprobs, scores.targets, *candidates) if each is not None)


def join(command: Sample, parts: Sequence[PromptScores]) -> PromptScores | None:
    """Returns the scores of a whole prompt from those of its parts, or None if the request asked for none."""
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


def _draw(model: Model, group: SequenceGroup, logits: Tensor, first: int, draws: range) -> Tensor:
    """Samples a token at each position for each of these draws, and returns them as [rows, draws]."""
    params = [SamplingParams(1, 0, group.command.params.temperature)] * len(logits)
    token_sampler = TokenSampler(model.kernels, params, FreshTables(model.device))
    positions = torch.arange(first, first + len(logits), device=logits.device)
    keys = (model.device.upload(np.tile(group.noise_key("draw", draw), (len(logits), 1))) for draw in draws)
    return torch.stack([token_sampler.choose(logits, Noise(key, positions)) for key in keys], dim=1)


def _candidates(logits: Logits, tokens: Tensor) -> Candidates:
    return Candidates(tokens.int().cpu().numpy(), logits.logprobs(tokens).cpu().numpy())


def _join_candidates(parts: Sequence[Candidates | None], width: int) -> Candidates | None:
    if not width:
        return None
    tokens = _stack([part.tokens for part in parts if part], (width,), np.int32)
    return Candidates(tokens, _stack([part.logprobs for part in parts if part], (width,), np.float32))


def _stack(parts: Sequence[Array | None], row_shape: tuple[int, ...], dtype: type) -> Array:
    """Concatenates the parts. It also gives the right shape for no rows, as a prompt of one token has."""
    return np.concatenate([np.empty((0, *row_shape), dtype), *(part for part in parts if part is not None)])

"""The loss functions. Each returns a loss for every target, and a request's loss is the sum of those.

`lp` is the learner's logprobs, and `logprobs` the sampler's. All tensors are [tokens, targets per token].
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from engine.records.base import Array


def cross_entropy(lp: Tensor, weights: Tensor) -> Tensor:
    return -weights * lp


def importance_sampling(lp: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -_ratio(lp, logprobs, advantages != 0) * advantages


def ppo(
    lp: Tensor, logprobs: Tensor, advantages: Tensor, clip_low_threshold: float, clip_high_threshold: float
) -> Tensor:
    ratio = _ratio(lp.detach(), logprobs, advantages != 0)
    clipped = ratio.clamp(clip_low_threshold, clip_high_threshold)
    is_clipped = clipped * advantages < ratio * advantages
    return -torch.where(is_clipped, clipped, _ratio(lp, logprobs, (advantages != 0) & ~is_clipped)) * advantages


def cispo(
    lp: Tensor, logprobs: Tensor, advantages: Tensor, clip_low_threshold: float, clip_high_threshold: float
) -> Tensor:
    return (
        -_ratio(lp.detach(), logprobs, advantages != 0).clamp(clip_low_threshold, clip_high_threshold) * lp * advantages
    )


def dro(lp: Tensor, logprobs: Tensor, advantages: Tensor, beta: float) -> Tensor:
    return -lp * advantages + beta / 2 * (lp - logprobs).square()


def gspo(lp: Tensor, logprobs: Tensor, advantages: Tensor, sequence_ratio_mask: Tensor, **clipping: float) -> Tensor:
    """Returns PPO's loss with one ratio for the whole sequence, the geometric mean over its marked tokens."""
    marked = sequence_ratio_mask != 0
    log_ratio = torch.where(marked, lp.detach() - logprobs, 0).sum() / marked.sum()
    return ppo(lp, lp.detach() - log_ratio, advantages, **clipping)


def stable_reinforce(
    lp: Tensor, logprobs: Tensor, advantages: Tensor, is_sampled: Tensor, kl_coeff: float, kl_estimator: str
) -> Tensor:
    """Returns the loss without the term that centres the scores, which `centering.py` adds."""
    log_ratio = torch.where(is_sampled & (kl_coeff != 0), lp - logprobs, 0)
    kl = -log_ratio if kl_estimator == "k1" else log_ratio.expm1() - log_ratio
    return -lp * advantages + kl_coeff * kl


def has_gradient(loss: str, inputs: Mapping[str, Array], config: Mapping[str, float | str]) -> Array:
    """Returns which targets can have a gradient, whatever their logprobs turn out to be."""
    found: Array = inputs["weights" if loss == "cross_entropy" else "advantages"] != 0
    # These two pull the learner towards the sampler even where there is no advantage.
    if loss == "dro" and config["beta"]:
        found[:] = True
    elif loss == "stable_reinforce" and config["kl_coeff"]:
        found |= inputs["is_sampled"]
    return found


def _ratio(lp: Tensor, logprobs: Tensor, counts: Tensor) -> Tensor:
    """Returns the importance ratio where `counts` is true, and 1 elsewhere.

    Masking afterwards would not do: a placeholder logprob such as -100 overflows, and infinity times zero is NaN.
    """
    return torch.where(counts, lp - logprobs, 0).exp()


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function
    for function in (cross_entropy, importance_sampling, ppo, cispo, dro, gspo, stable_reinforce)
}

# These take one whole sequence at a time. The others take any run of tokens.
BY_SEQUENCE = {"gspo"}

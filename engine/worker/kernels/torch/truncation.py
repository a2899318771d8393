"""Finds where top-k, top-p and min-p cut a row of logits, from its likeliest tokens and without sorting the rest."""

import math

import torch
from torch import Tensor

from engine.worker.kernels.interface import MIN_TEMPERATURE, Cutoffs, SamplingLimits

_FIRST_CANDIDATES = 256


def find_cutoffs(logits: Tensor, truncation: SamplingLimits) -> Cutoffs:
    temperature, top_k, top_p, min_p = (each[:, None] for each in truncation)
    temperature = temperature.clamp(min=MIN_TEMPERATURE)
    vocabulary = logits.shape[1]
    top_k = top_k.long().clamp(max=vocabulary)
    row_max = logits.amax(1, keepdim=True)
    count = min(max(int(top_k.max()), _FIRST_CANDIDATES), vocabulary)
    whole_mass = ((logits - row_max) / temperature).exp().sum(1, keepdim=True)
    while True:
        likeliest = logits.topk(count).values
        masses = ((likeliest - row_max) / temperature).exp().cumsum(1)
        wanted = top_p * torch.where(top_k > 0, masses.gather(1, (top_k - 1).clamp(min=0)), whole_mass)
        short = (masses < wanted).sum(1, keepdim=True)
        if count == vocabulary or not ((short == count) & (top_p < 1)).any():
            break
        count = min(count * 16, vocabulary)
    kept = torch.where(top_p < 1, short + 1, vocabulary).minimum(torch.where(top_k > 0, top_k, vocabulary))
    least = torch.where(kept < vocabulary, likeliest.gather(1, kept.clamp(max=count) - 1), -math.inf)
    kept_ties = kept - (likeliest > least).sum(1, keepdim=True)
    last_token = torch.searchsorted((logits == least).cumsum(1, dtype=torch.int32), kept_ties.int())
    by_min_p = row_max + temperature * min_p.log()
    return Cutoffs(least.maximum(by_min_p)[:, 0], last_token.masked_fill(by_min_p > least, vocabulary)[:, 0].float())


def drop_cut(values: Tensor, tokens: Tensor, cutoffs: Cutoffs) -> Tensor:
    """Returns the logits of these tokens, with minus infinity for those that their row does not keep."""
    least, last_token = (each[:, None] for each in cutoffs)
    return values.masked_fill((values < least) | ((values == least) & (tokens > last_token)), -math.inf)

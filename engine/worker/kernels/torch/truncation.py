"""Where top-k, top-p and min-p cut a row of logits, from its likeliest tokens and without sorting the rest."""

import math

import torch
from torch import Tensor

from engine.worker.kernels.interface import COLDEST, Truncation

_FIRST_CANDIDATES = 256


def thresholds(logits: Tensor, truncation: Truncation) -> Tensor:
    temperature, top_k, top_p, min_p = (each[:, None] for each in truncation)
    temperature, vocabulary = temperature.clamp(min=COLDEST), logits.shape[1]
    top_k = top_k.long().clamp(max=vocabulary)
    count = min(max(int(top_k.max()), _FIRST_CANDIDATES), vocabulary)
    likeliest = logits.topk(count).values
    row_max = likeliest[:, :1]
    by_k = torch.where(top_k > 0, likeliest.gather(1, (top_k - 1).clamp(min=0)), -math.inf)
    wanted = top_p * ((logits - row_max) / temperature).exp().masked_fill(logits < by_k, 0).sum(1, keepdim=True)
    while True:
        short = (((likeliest - row_max) / temperature).exp().cumsum(1) < wanted).sum(1, keepdim=True)
        if count == vocabulary or not ((short == count) & (top_p < 1)).any():
            break
        count = min(count * 16, vocabulary)
        likeliest = logits.topk(count).values
    by_p = torch.where(top_p < 1, likeliest.gather(1, short.clamp(max=count - 1)), -math.inf)
    return by_k.maximum(by_p).maximum(row_max + temperature * min_p.log())[:, 0]

"""The routers, which choose each token's experts and their shares of its output. No adapter changes a router."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.interface import PassContext
from engine.worker.layers.auxiliary import FrozenLinear
from engine.worker.layers.builder import Builder


class SoftmaxRouter:
    """Chooses the experts with the highest logits, and takes their shares from a softmax."""

    def __init__(self, module: Any, builder: Builder) -> None:
        self._module = module
        self._linear = FrozenLinear(module.weight, builder)
        self._bias = getattr(module, "bias", None)
        self._normalizes = getattr(module, "norm_topk_prob", True)

    def __call__(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        logits = self._linear(x, context)
        if self._bias is not None:
            logits = logits + self._bias if context.uses_full_weights else context.kernels.add_bias(logits, self._bias)
        chosen, shares = context.kernels.top_k_softmax(logits, self._module.top_k)
        return chosen, shares if self._normalizes else logits.softmax(1).gather(1, chosen)


class SigmoidRouter:
    """DeepSeek-V3's router. A bias that balances the load counts in the choice, but not in the shares."""

    def __init__(self, module: Any, builder: Builder) -> None:
        self._module = module
        self._linear = FrozenLinear(module.weight, builder)
        self._groups = module.n_group if hasattr(module, "n_group") else module.num_group

    def __call__(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        module = self._module
        logits = self._linear(x, context)
        scores = logits.detach().sigmoid() + module.e_score_correction_bias
        if module.topk_group < self._groups:
            groups = scores.view(len(x), self._groups, -1)
            best = groups.topk(2).values.sum(2).topk(module.topk_group).indices
            is_dropped = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter(1, best, False)
            scores = groups.masked_fill(is_dropped[:, :, None], -math.inf).flatten(1)
        chosen = scores.topk(module.top_k).indices
        own = logits.gather(1, chosen)
        # A softmax divides by the sum here, because its order of adding does not depend on the number of rows.
        shares = functional.logsigmoid(own).softmax(1) if module.norm_topk_prob else own.sigmoid()
        return chosen, shares * module.routed_scaling_factor

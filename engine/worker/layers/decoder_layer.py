"""A decoder layer: a token mixer and a feed-forward block, each after a norm and around a residual connection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from engine.records.heartbeat import heartbeat
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import AttentionSpec, DeltaRuleSpec, Norm, Rotation
from engine.worker.layers.sharding import Shard


class Mixer(Protocol):
    """The only place where tokens meet."""

    kept_width: int  # elements that a backward pass needs for each token
    working_width: int  # and those that it makes meanwhile

    @property
    def spec(self) -> AttentionSpec | DeltaRuleSpec:
        """Declares its state: for each token, or for each sequence."""

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor: ...


class FeedForward(Protocol):
    kept_width: int

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer
    feed_forward: FeedForward
    norms: tuple[Norm, Norm]
    output_norms: tuple[Norm | None, Norm | None]  # Gemma also normalizes what each block adds
    shard: Shard

    def __call__(self, x: Tensor, context: PassContext, rotation: Rotation) -> Tensor:
        heartbeat.beat()
        x = self._block(partial(self.mixer, rotation=rotation), 0, x, context)
        return self._block(self.feed_forward, 1, x, context)

    @property
    def kept_width(self) -> int:
        hidden_copies = 6 if self.output_norms[0] else 4
        return self.mixer.kept_width + self.feed_forward.kept_width + hidden_copies * len(self.norms[0].weight)

    def _block(self, block: Callable[..., Tensor], index: int, x: Tensor, context: PassContext) -> Tensor:
        (normed, x), output_norm = context.kernels.rms_norm(x, self.norms[index]), self.output_norms[index]
        if not output_norm and not self.shard.group:
            return block(normed, context, x)  # its last kernel adds the residual
        y = self.shard.leave(block(self.shard.enter(normed), context, None))
        return x + (context.kernels.rms_norm(y, output_norm)[0] if output_norm else y)

"""A decoder layer: a token mixer, a feed-forward block or both, each after a norm and around a residual connection."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.system.heartbeat import heartbeat
from engine.worker.kernels.autograd import remaking
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import AttentionSpec, Norm, RecurrentSpec, Rotation
from engine.worker.layers.sharding import Shard


class Mixer(Protocol):
    """A token mixer, which is attention or a recurrent layer. Tokens affect each other only here."""

    # A forward pass saves this many elements of each token for the backward pass.
    kept_width: int
    # With `PassContext.keeps_little`, it leaves out this many of those.
    remade_width: int
    # The backward pass makes this many more for each token while it runs.
    working_width: int

    @property
    def spec(self) -> AttentionSpec | RecurrentSpec:
        """The description of its state, which it keeps either for each token or for each sequence."""

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor: ...


class FeedForward(Protocol):
    """An MLP or a mixture of experts. Its widths mean the same as in `Mixer`."""

    kept_width: int
    remade_width: int

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None) -> Tensor: ...


class Norms(NamedTuple):
    """The norm of one block's input, and that of its output in models that have one, such as Gemma 2."""

    before: Norm
    after: Norm | None = None
    # With a norm after it, the sum of a block and its residual may be multiplied by this one number.
    scale: Tensor | None = None


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer | None
    feed_forward: FeedForward | None
    # There is one entry for each block that the layer has.
    norms: tuple[Norms, ...]
    shard: Shard

    def __call__(self, x: Tensor, context: PassContext, rotation: Rotation) -> Tensor:
        heartbeat.beat()
        if self.mixer:
            x = self._block(partial(self.mixer, rotation=rotation), self.norms[0], x, context)
        return self._block(self.feed_forward, self.norms[-1], x, context) if self.feed_forward else x

    @property
    def kept_width(self) -> int:
        """The number of elements that a forward pass saves of each token, for the backward pass."""
        hidden_copies = sum((3 if norms.after else 2) * len(norms.before.weight) for norms in self.norms)
        return hidden_copies + sum(block.kept_width for block in (self.mixer, self.feed_forward) if block)

    @property
    def remade_width(self) -> int:
        """The number of those elements that it leaves out with `PassContext.keeps_little`."""
        normed = sum(len(norms.before.weight) for norms in self.norms)
        return normed + sum(block.remade_width for block in (self.mixer, self.feed_forward) if block)

    @property
    def working_width(self) -> int:
        """The most elements that the backward pass needs for each token beyond `kept_width`.

        The mixer is differentiated after the feed-forward block's activations have been freed.
        """
        freed = self.feed_forward.kept_width if self.feed_forward else 0
        return self.mixer.working_width - freed if self.mixer else freed

    def _block(self, block: Callable[..., Tensor], norms: Norms, x: Tensor, context: PassContext) -> Tensor:
        normed, x = context.kernels.rms_norm(x, norms.before)
        if norms.after and not context.needs_output:
            # That norm's backward pass reads the block's output.
            context = replace(context, needs_output=True)
        kernels = context.kernels
        with remaking(normed, lambda: kernels.rms_norm(x, norms.before)[0]) if context.keeps_little else nullcontext():
            if not norms.after and not self.shard.group:
                # The block's last kernel adds the residual, which saves a kernel.
                return block(normed, context, x)
            y = self.shard.leave(block(self.shard.enter(normed), context, None))
        return kernels.add_normed(x, y, norms.after, norms.scale) if norms.after else x + y

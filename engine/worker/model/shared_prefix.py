"""Computes a prefix once for several packed batches that all begin with it, and that are too large to run as one.

The prefix's forward pass comes first and its backward pass last. Tokens affect each other only in the mixers, so the
batches in between leave the prefix's rows out of everything else. Each mixer borrows what it needs of the prefix's
forward pass, and what it borrows collects a gradient for the prefix's backward pass. Attention borrows its whole input.
A recurrent layer borrows only its last state, and the last few inputs of its convolution. So does the
convolution of n-gram embeddings, and the indexer of sparse attention borrows its whole input without a gradient.

Those inputs have to lie in one tensor with the batch's own. So that this takes no copy of the whole tensor, a few
placeholder rows go through the layers in front of the batch's own. Their results are dropped, and their gradient is 0.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import NO_PARENT, PackedBatch, clip
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.look_back import ConvolutionSpec, LookBack
from engine.worker.kernels.specs import AttentionSpec, IndexerSpec, RecurrentSpec, Rotation
from engine.worker.model.decoder import NativeDecoder
from engine.worker.model.stepwise import KEEP_ALL, Backward, Pausing, Recompute, pausing_every

# The convolution's kernel takes this many tokens at a time, and a span with children must end where such a step does.
_PLACEHOLDER_MULTIPLE = 4


class SharedPrefix:
    """The first `length` rows of some batches of text, which have the same tokens and the same adapter in each."""

    def __init__(self, decoder: NativeDecoder, length: int) -> None:
        self._decoder = decoder
        self._length = length
        reach = max([0, *(spec.taps - 1 for spec in decoder.recurrent), *(ring.reach for ring in decoder.rings)])
        self._placeholders = reach + -reach % _PLACEHOLDER_MULTIPLE
        # These are the leaves that each mixer borrows. The key is its spec.
        self._lent: dict[Hashable, list[Tensor]] = {}

    def forward(self, batch: PackedBatch) -> Pausing[None]:
        """Runs the prefix of one of the batches, which must be one that trains."""
        tokens, segments = batch.tokens[: self._length], clip(batch.segments, 0, self._length)
        prefix = PackedBatch(batch.mode, tokens, np.array([self._length]), np.array([0]), segments, hands_over=True)
        inputs = self._decoder.eager_inputs(prefix)
        attend = partial(self._attend_in_prefix, inputs.context)
        context = _with_mixers(inputs.context, attend, partial(self._recur_in_prefix, inputs.context))
        if own := context.look_back:
            lending = partial(self._convolve_in_prefix, own), partial(self._select_in_prefix, own)
            context = replace(context, look_back=LookBack(own.embed_ngrams, *lending))
        # So many of the prefix's layers are as much work as one of the batch's.
        self._stride = len(batch.tokens) // self._length
        layers = self._decoder.run_stepwise(inputs._replace(context=context), batch.mode, KEEP_ALL)
        self._hidden, self._backward = yield from pausing_every(self._stride, layers)
        self._d_hidden = torch.zeros_like(self._hidden)

    def stepwise(self, batch: PackedBatch, recompute: Recompute) -> Pausing[tuple[Tensor, Backward]]:
        """Does what `NativeDecoder.stepwise` does, but leaves the prefix's share of the gradient to `backward`."""
        whole = self._decoder.eager_inputs(batch)
        rest = self._decoder.eager_inputs(self._without_prefix(batch), recompute)
        context = _with_mixers(
            rest.context, partial(self._attend_after, whole.context), partial(self._recur_after, rest.context)
        )
        if (own := context.look_back) and whole.context.look_back:
            # The placeholders have the prefix's last tokens, so the n-grams need to borrow nothing.
            borrowing = partial(self._convolve_after, own), partial(self._select_after, whole.context.look_back)
            context = replace(context, look_back=LookBack(own.embed_ngrams, *borrowing))
        # The positions cover the whole batch, because only attention reads them.
        inputs = whole._replace(tokens=rest.tokens, context=context)
        hidden, through_layers = yield from self._decoder.run_stepwise(inputs, batch.mode, recompute)

        def backward(d_hidden: Tensor) -> Pausing[Tensor]:
            self._d_hidden += d_hidden[: self._length]
            return through_layers(functional.pad(d_hidden[self._length :], (0, 0, self._placeholders, 0)))

        return torch.cat([self._hidden, hidden[self._placeholders :]]), backward

    def backward(self) -> Pausing[None]:
        """Adds the gradient that all the batches have left for the prefix."""
        yield from pausing_every(self._stride, self._backward(self._d_hidden))

    def _without_prefix(self, batch: PackedBatch) -> PackedBatch:
        """Returns the batch with one span of placeholders in place of the prefix."""
        start, rows = self._length - self._placeholders, len(batch.tokens)
        tokens, segments = batch.tokens[start:], clip(batch.segments, start, rows)
        if not self._placeholders:
            # Without recurrent layers, nothing reads this batch's spans.
            return PackedBatch(batch.mode, tokens, np.array([rows - start]), np.array([0]), segments)
        lengths, firsts = batch.lengths.copy(), batch.firsts
        parents = np.full(len(lengths), NO_PARENT) if batch.parents is None else batch.parents
        if lengths[0] > self._length:
            # The first span goes on after the prefix, so the rest of it becomes a span of its own.
            lengths = np.array([self._length, lengths[0] - self._length, *lengths[1:]])
            firsts = np.array([0, self._length, *firsts[1:]])
            parents = np.array([NO_PARENT, 0, *np.where(parents == NO_PARENT, NO_PARENT, parents + 1)[1:]])
        lengths[0] = self._placeholders
        return PackedBatch(batch.mode, tokens, lengths, firsts, segments, parents=parents, hands_over=True)

    def _attend_in_prefix(
        self, context: PassContext, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, *options: Any
    ) -> Tensor:
        assert context.attention
        return self._lend(spec, context.attention(qkv, spec, rotation, *options), [qkv])

    def _recur_in_prefix(
        self, context: PassContext, projected: Tensor, spec: RecurrentSpec, keeps_scan: bool
    ) -> Tensor:
        assert context.recurrence
        out, state = context.recurrence.hand_over(projected, None, spec, keeps_scan)
        return self._lend(spec, out, [projected[-self._placeholders :], state])

    def _convolve_in_prefix(self, look_back: LookBack, x: Tensor, spec: ConvolutionSpec) -> Tensor:
        return self._lend(spec, look_back.convolve(x, spec), [x[-self._placeholders :]])

    def _select_in_prefix(
        self, look_back: LookBack, projected: Tensor, spec: IndexerSpec, rotation: Rotation
    ) -> Tensor:
        self._lent[spec] = [projected]
        return look_back.select_blocks(projected, spec, rotation)

    def _convolve_after(self, look_back: LookBack, x: Tensor, spec: ConvolutionSpec) -> Tensor:
        return look_back.convolve(_Overwritten.apply(x, *self._lent[spec]), spec)

    def _select_after(self, look_back: LookBack, projected: Tensor, spec: IndexerSpec, rotation: Rotation) -> Tensor:
        """Returns the selection of the whole batch, which is what attention runs on."""
        return look_back.select_blocks(torch.cat([*self._lent[spec], projected[self._placeholders :]]), spec, rotation)

    def _lend(self, spec: Hashable, out: Tensor, lent: list[Tensor]) -> Tensor:
        """Makes leaves of `lent`, and returns the mixer's output, whose backward pass brings in their gradients."""
        self._lent[spec] = leaves = [each.detach().requires_grad_() for each in lent]
        for leaf in leaves:
            # Without a gradient to add to, autograd would keep a view of the first batch's, and so that whole tensor.
            leaf.grad = torch.zeros_like(leaf)
        return _AddGradients.apply(out, [leaf.grad for leaf in leaves], *lent)  # type: ignore[no-any-return]

    def _attend_after(
        self, context: PassContext, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, *options: Any
    ) -> Tensor:
        assert context.attention
        (prefix,) = self._lent[spec]
        out = context.attention(_Joined.apply(prefix, qkv, self._placeholders), spec, rotation, *options)
        return out[self._length - self._placeholders :]

    def _recur_after(self, context: PassContext, projected: Tensor, spec: RecurrentSpec, keeps_scan: bool) -> Tensor:
        assert context.recurrence
        last_inputs, state = self._lent[spec]
        return context.recurrence.hand_over(_Overwritten.apply(projected, last_inputs), state, spec, keeps_scan)[0]


def _with_mixers(context: PassContext, attention: Callable[..., Tensor], recurrence: Any) -> PassContext:
    """Returns a context whose layers call these functions as their mixers. No layer calls `hand_over`."""
    return replace(context, attention=attention, recurrence=recurrence)


class _AddGradients(Function):
    """Passes `out` through, and gives each of the further inputs the gradient that has been collected for it."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, gradients: list[Tensor], *lent: Tensor) -> Tensor:
        ctx.gradients = gradients
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return d_out, None, *ctx.gradients


class _Overwritten(Function):
    """Writes `first_rows` over the placeholders of `x`, in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first_rows: Tensor) -> Tensor:
        ctx.count = len(first_rows)
        ctx.mark_dirty(x)
        x[: ctx.count] = first_rows
        return x

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor]:
        d_first_rows = dx[: ctx.count].clone()
        dx[: ctx.count] = 0
        return dx, d_first_rows


class _Joined(Function):
    """Puts `prefix` in place of the placeholders of `x`. Unlike a slice's, its backward pass copies only the prefix."""

    @staticmethod
    def forward(ctx: Any, prefix: Tensor, x: Tensor, placeholders: int) -> Tensor:
        ctx.length, ctx.placeholders = len(prefix), placeholders
        return torch.cat([prefix, x[placeholders:]])

    @staticmethod
    def backward(ctx: Any, d_joined: Tensor) -> tuple[Tensor, Tensor, None]:
        d_prefix, dx = d_joined[: ctx.length].clone(), d_joined[ctx.length - ctx.placeholders :]
        dx[: ctx.placeholders] = 0
        return d_prefix, dx, None

"""A `ForwardBackward` request on its way through one or more micro-batches. It is answered once, after the last."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import Candidates
from engine.records.training import ForwardBackward, Logprobs
from engine.worker.batch.images import SequenceImages, by_sequence, content_ids
from engine.worker.request import Request
from engine.worker.training.losses import BY_SEQUENCE, FUNCTIONS, has_gradient


class TrainingJob:
    """One request's data, and the logprobs that have been collected for them so far."""

    def __init__(self, request: Request, command: ForwardBackward) -> None:
        self.request = request
        self.command = command
        lengths = command.batch.lengths.tolist()
        ends = np.cumsum(lengths).tolist()
        self.rows = [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        self.content_ids = content_ids(command.batch.tokens, command.images)
        starts = (rows.start for rows in self.rows)
        self.images = dict(zip(starts, by_sequence(command.images, ends, request.user), strict=True))
        # This says for each token whether any of its targets can have a gradient.
        self.has_gradient: Array = np.zeros(len(command.batch.tokens), bool)
        if not command.forward_only:
            has_gradient(command.loss, command.batch.inputs, command.config).any(1, out=self.has_gradient)
        self.logprobs: Array = np.zeros(command.batch.targets.shape, np.float32)
        self.centering_losses: Array | None = None
        if command.batch.sampler_top:
            self.centering_losses = np.zeros(len(command.batch.tokens), np.float32)
            # Only tokens with an advantage have a row in `sampler_top`. This counts those rows before each token.
            self.tops_before = np.concatenate([[0], np.cumsum(command.batch.inputs["advantages"] != 0)])

    @property
    def data(self) -> list["Datum"]:
        return [Datum(self, rows) for rows in self.rows]

    @property
    def objective(self) -> object:
        """A key that is equal for jobs whose tokens can go through one call of the loss function."""
        return self.command.loss, self.command.config

    def finish(self) -> None:
        """Computes the loss from the collected logprobs, on the host, and answers the request."""
        command, batch = self.command, self.command.batch
        lp = torch.from_numpy(self.logprobs).double()
        inputs = {name: torch.from_numpy(values) for name, values in batch.inputs.items()}
        loss = 0.0
        for rows in self.rows if command.loss in BY_SEQUENCE else [slice(None)]:
            own = {name: values[rows] for name, values in inputs.items()}
            loss += float(FUNCTIONS[command.loss](lp[rows], **own, **command.config).sum())
        if self.centering_losses is not None:
            loss += float(self.centering_losses.sum(dtype=np.float64))
        self.request.answer(Logprobs(batch.lengths, batch.widths, self.logprobs, loss))


class Datum(NamedTuple):
    """One sequence of a job."""

    job: TrainingJob
    rows: slice

    @property
    def tokens(self) -> Array:
        return self.job.command.batch.tokens[self.rows]

    @property
    def content_ids(self) -> Array:
        return self.job.content_ids[self.rows]

    @property
    def images(self) -> SequenceImages | None:
        return self.job.images[self.rows.start]

    @property
    def targets(self) -> Array:
        return self.job.command.batch.targets[self.rows]

    @property
    def has_gradient(self) -> Array:
        return self.job.has_gradient[self.rows]

    @property
    def sampler_top(self) -> Candidates | None:
        if (top := self.job.command.batch.sampler_top) is None:
            return None
        own = slice(self.job.tops_before[self.rows.start], self.job.tops_before[self.rows.stop])
        return Candidates(top.tokens[own], top.logprobs[own])

    def record(self, scores: Tensor) -> None:
        """Stores this datum's columns of what `forward_backward` returned in its job."""
        self.job.logprobs[self.rows] = scores[0].numpy().reshape(self.targets.shape)
        if self.job.centering_losses is not None:
            self.job.centering_losses[self.rows] = scores[1].numpy()

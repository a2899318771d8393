"""Carries out sampling requests, one turn at a time: a prefill, some scoring, then a burst of decoding.

On a GPU a burst is read only after the next one is launched, so the device never waits for this bookkeeping. What that
next burst holds for a sequence that turns out to have stopped, or was preempted, is dropped.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import TypeVar

import numpy as np
import structlog
import torch
import xxhash

from engine.records.errors import CANCELLED, Failure, ServerError, UserError, WarmloopError
from engine.records.sampling import Progress, Sample, Samples
from engine.worker.batch.images import content_ids
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.pages import page_keys
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.request import Account, Request
from engine.worker.sampling import scoring
from engine.worker.sampling.batcher import Batcher
from engine.worker.sampling.masks import Masks
from engine.worker.sampling.prefixes import Prefixes
from engine.worker.sampling.runner import Burst, Runner
from engine.worker.sampling.sequences import DIVERGED, Group, Sequence
from engine.worker.sampling.stops import Stops
from engine.worker.schedule import Schedule, Turn
from engine.worker.weights.versions import Versions

T = TypeVar("T")

log = structlog.get_logger()

_BASE_SERIAL = -1
_FEW_SEQUENCES = 16


class Sampler:
    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        schedule: Schedule,
        prefixes: Prefixes,
        versions: Versions,
        images: ImageFeatures,
        stops: Stops,
        masks: Masks,
        free_memory: Callable[[], None],
    ) -> None:
        self._model, self._plan, self._versions, self._stops, self._masks = model, plan, versions, stops, masks
        self._schedule, self._prefixes, self._free_memory = schedule, prefixes, free_memory
        self._images, self.runner = images, Runner(model, prefixes.cache, images)
        self.batcher = Batcher(plan, schedule.weights, prefixes, versions, self._fail)
        self._scorer = scoring.Scorer(model, plan.micro_batch_tokens, self._fail)
        self.groups: dict[int, Group] = {}
        self.sampled_tokens = 0
        self._unread: list[Burst] = []
        self._short_of_memory = self._was_idle = False

    def submit(self, request: Request, command: Sample) -> None:
        stop_tokens = self._stops.tokens_for(command.params)
        if len(command.prompt) > (most := self._plan.longest_prompt):
            raise UserError(f"the prompt has {len(command.prompt)} tokens, but the sampler's memory holds {most}")
        if refusal := self._images.refusal(command.images):
            raise refusal
        held = self._versions.acquire(command.tenant, command.version) if command.version else None
        content = content_ids(command.prompt, command.images)
        keys = page_keys(held.serial if held else _BASE_SERIAL, request.user, content) if self._model.native else []
        prompt_hash = xxhash.xxh3_128_intdigest(content.tobytes())
        group = self.groups[request.id] = Group(request, command, held, keys, prompt_hash, stop_tokens)
        group.sequences = [Sequence(group, index) for index in range(command.num_samples)]
        group.unfinished = command.num_samples
        group.matcher = self._masks.compiled(group)
        self.batcher.add(group)

    def cancel(self, request_id: int) -> None:
        if group := self.groups.get(request_id):
            self._fail(group, UserError(CANCELLED))

    def turn(self, turn: Turn) -> None:
        try:
            self._turn(turn)
            self._short_of_memory = False
            return
        except torch.OutOfMemoryError:
            if self._model.shard.group:
                raise  # the other shards are waiting in a collective
        admitted = list(self.batcher.admitted)
        users = sorted({sequence.group.request.user for sequence in admitted})
        log.warning("out of memory while sampling", sequences=len(admitted), users=users)
        # Pages may be named and not yet written.
        for sequence in reversed(admitted):
            self.batcher.preempt(sequence)
        self._prefixes.forget()
        self._free_memory()
        if self._short_of_memory and admitted:
            self._fail(admitted[-1].group, ServerError("the server ran out of memory for this request"))
        self._short_of_memory = True

    def catch_up(self) -> None:
        """Read what has been launched."""
        unread, self._unread = self._unread, []
        for burst in unread:
            burst.wait()
            self._extend(burst)

    def _turn(self, turn: Turn) -> None:
        # If the turn's users can only wait for memory, those who hold it go on.
        users = turn.users + tuple(sorted(self.batcher.shares.users - {*turn.users})) if self._was_idle else turn.users
        prefilled, scored = self._prefill(turn, users), Counter[Account]()
        if self._scorer.groups:
            with self._schedule.charging("scoring", turn, scored):
                self._scorer.run(users, scored)
        decoded = self._decode(turn, users) + self._decode_host_steps(turn, users)
        self._was_idle = not (prefilled or scored or decoded)

    def _prefill(self, turn: Turn, users: tuple[str, ...]) -> int:
        room, has_sequel = turn.token_budget, True
        while has_sequel:
            tokens = Counter[Account]()
            with self._schedule.charging("scheduling", turn, tokens):
                chunks, followers, has_sequel = self.batcher.take_prefill(room, users)
                for sequence, start, end in chunks:
                    tokens[sequence.group.account] += end - start
            with self._schedule.charging("prefill", turn, tokens):
                for together in _by_pass(chunks, lambda chunk: chunk.sequence):
                    self.runner.prefill(together)
                    self._scorer.groups |= {each.group: None for each, _, _ in together if each.group.hidden}
                self._prefixes.finish_pass(followers)
            room -= tokens.total()
        return turn.token_budget - room

    def _decode(self, turn: Turn, users: tuple[str, ...]) -> int:
        """A step reads all the weights however few rows it has, so every user's sequences ride in it for free.

        But a newcomer's few sequences go alone for a moment, in steps that are several times shorter.
        """
        running, only = dict(self.batcher.shares.running), None
        if turn.is_on_credit:
            own = {account: count for account, count in running.items() if account.user in users}
            if sum(own.values()) <= _FEW_SEQUENCES:
                running, only = own, users
        with self._schedule.charging("scheduling", turn, {}):
            ready, steps = self.batcher.take_decode(only)
            decodes = _by_pass(ready, lambda sequence: sequence)
        with self._schedule.charging("decode", turn, running, owner_pays=True):
            launched = [self.runner.decode(sequences, steps, self._unread) for sequences in decodes]
            self.catch_up()
            self._unread = launched
            for sequence in ready:
                sequence.ahead = steps if sequence in self.batcher.admitted else 0
            if not self._plan.runs_ahead:
                self.catch_up()
        return len(ready)

    def _decode_host_steps(self, turn: Turn, users: tuple[str, ...]) -> int:
        if not (ready := self._mask(turn, self.batcher.take_host_steps(users))):
            return 0
        with self._schedule.charging("decode", turn, Counter(sequence.group.account for sequence in ready)):
            self._unread += [self.runner.decode(sequences, 1, []) for sequences in _by_pass(ready, lambda each: each)]
            for sequence in ready:
                sequence.ahead = 1
            if not self._plan.runs_ahead:
                self.catch_up()
        return len(ready)

    def _mask(self, turn: Turn, sequences: list[Sequence]) -> list[Sequence]:
        """Works out their next masks, and returns those whose requests go on."""
        masked = (sequence for sequence in sequences if sequence.group.is_masked)
        for group, own in groupby(masked, key=lambda sequence: sequence.group):
            with self._schedule.charging("decode", turn, {group.account: 1}):
                try:
                    for sequence in own if group.unfinished else ():
                        sequence.mask = self._masks.next_mask(sequence)
                except UserError as error:
                    self._fail(group, error)
        return [sequence for sequence in sequences if sequence.group.unfinished]

    def _extend(self, burst: Burst) -> None:
        all_tokens, all_logprobs = burst.tokens.numpy(), burst.logprobs.numpy()
        tokens, logprobs = all_tokens[..., 0].tolist(), all_logprobs[..., 0].tolist()
        longest, has_faults = self._plan.longest_prompt + 1, not np.isfinite(all_logprobs).all()
        for row, sequence in enumerate(burst.sequences):
            group = sequence.group
            if not sequence.ahead:
                continue
            had, new = len(sequence.tokens), tokens[row][: min(sequence.remaining, longest - len(sequence))]
            stop = self._stops.first_stop(sequence, new)
            kept, top = stop or len(new), group.command.top_logprobs
            # Steps after its last token, and top tokens that only its batch-mates asked for, do not count.
            if has_faults and not np.isfinite(all_logprobs[row, :kept, : 1 + top]).all():
                self._fail(group, UserError(DIVERGED))
                continue
            sequence.tokens += new[:kept]
            sequence.logprobs += logprobs[row][:kept]
            if top:
                cells = row, slice(kept), slice(1, top + 1)
                sequence.top.append((all_tokens[cells].astype(np.int32), all_logprobs[cells].copy()))
            sequence.cached, sequence.ahead = sequence.cached + kept, 0
            self.sampled_tokens += kept
            if stop or not sequence.remaining or len(sequence) == longest:
                sequence.stop_reason = "stop" if stop else "length"
            if group.command.stream:
                group.request.answer(Progress(sequence.index, sequence.completion(had)))
            if sequence.stop_reason:
                self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        group = sequence.group
        self.batcher.retire(sequence)
        self.batcher.lengths.record(sequence)
        group.unfinished -= 1
        if not group.unfinished:
            completions = tuple(sequence.completion() for sequence in group.sequences)
            scores = scoring.join(group.command, group.scores)
            self._close(group, Samples(completions, scores, group.cached_tokens or 0))

    def _fail(self, group: Group, error: WarmloopError) -> None:
        for sequence in group.sequences:
            if sequence in self.batcher.admitted:
                self.batcher.retire(sequence)
        group.unfinished = 0
        self._close(group, Failure.of(error))

    def _close(self, group: Group, outcome: Samples | Failure) -> None:
        del self.groups[group.request.id]
        self._scorer.groups.pop(group, None)
        group.hidden.clear()
        group.sequences = []  # they point back at it, and a cycle would wait for the collector
        if group.held:
            self._versions.finish(group.held)
        group.request.answer(outcome)


def _by_pass(items: Iterable[T], sequence_of: Callable[[T], Sequence]) -> list[list[T]]:
    """Each version's sequences side by side, in their order. A fully fine-tuned version needs a pass of its own."""

    def place(item: T) -> tuple[int, int]:
        held = sequence_of(item).group.held
        if held is None:
            return _BASE_SERIAL, _BASE_SERIAL
        return (held.serial if held.version.spec.rank == 0 else _BASE_SERIAL), held.serial

    return [list(same) for _, same in groupby(sorted(items, key=place), key=lambda item: place(item)[0])]

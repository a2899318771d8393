"""Carries out sampling requests, one turn at a time.

`submit` makes a group of sequences from a request, and queues it. Each turn then prefills, scores prompts and decodes.
For a prefill or a decode, the scheduler picks the sequences, the cache manager gives them pages, and the model runner
launches the forward passes. `_append_tokens` takes the results, and `_finish` answers the request when its last
sequence has stopped.

On a GPU, a multi-step decode is read back only after the next one is launched, so the device never waits for this
bookkeeping. If a sequence turns out to have stopped, or is preempted, its tokens in flight are dropped.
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
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.model_runner import ModelRunner, MultiStepDecode
from engine.worker.sampling.scheduler import BatchScheduler
from engine.worker.sampling.sequences import DIVERGED, Sequence, SequenceGroup
from engine.worker.sampling.stops import StopChecker
from engine.worker.schedule import Schedule, Turn
from engine.worker.weights.versions import VersionCache

T = TypeVar("T")

log = structlog.get_logger()

# This stands for the base model where a version's serial is expected.
_BASE_SERIAL = -1
_FEW_SEQUENCES = 16


class Sampler:
    """The worker's inference engine. It owns the requests in progress, and gives each exactly one outcome."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        schedule: Schedule,
        cache_manager: CacheManager,
        versions: VersionCache,
        images: ImageFeatures,
        stops: StopChecker,
        masks: TokenMasks,
        free_memory: Callable[[], None],
    ) -> None:
        self._model = model
        self._plan = plan
        self._schedule = schedule
        self._cache_manager = cache_manager
        self._versions = versions
        self._images = images
        self._stops = stops
        self._masks = masks
        self._free_memory = free_memory
        self.scheduler = BatchScheduler(plan, schedule.weights, cache_manager, versions, self._fail)
        self.runner = ModelRunner(model, cache_manager.cache, images)
        self._scorer = scoring.PromptScorer(model, plan.micro_batch_tokens, self._fail)
        self.groups: dict[int, SequenceGroup] = {}
        self.sampled_tokens = 0
        self._in_flight: list[MultiStepDecode] = []
        # These two describe the previous turn.
        self._ran_out_of_memory = False
        self._was_idle = False

    def submit(self, request: Request, command: Sample) -> None:
        stop_tokens = self._stops.tokens_for(command.params)
        if len(command.prompt) > (most := self._plan.longest_prompt):
            raise UserError(f"the prompt has {len(command.prompt)} tokens, but the sampler's memory holds {most}")
        if refusal := self._images.refusal(command.images):
            raise refusal
        cached = self._versions.acquire(command.tenant, command.version) if command.version else None
        content = content_ids(command.prompt, command.images)
        keys = page_keys(cached.serial if cached else _BASE_SERIAL, request.user, content) if self._model.native else []
        prompt_hash = xxhash.xxh3_128_intdigest(content.tobytes())
        group = self.groups[request.id] = SequenceGroup(request, command, cached, keys, prompt_hash, stop_tokens)
        group.sequences = [Sequence(group, index) for index in range(command.num_samples)]
        group.unfinished = command.num_samples
        group.matcher = self._masks.compiled(group)
        self.scheduler.add(group)

    def cancel(self, request_id: int) -> None:
        if group := self.groups.get(request_id):
            self._fail(group, UserError(CANCELLED))

    def turn(self, turn: Turn) -> None:
        """Runs one turn. Out of memory, it preempts every sequence, and the second time in a row it fails a request."""
        try:
            self._turn(turn)
            self._ran_out_of_memory = False
            return
        except torch.OutOfMemoryError:
            if self._model.shard.group:
                # A shard cannot recover alone, because the others are waiting for it in a collective.
                raise
        admitted = list(self.scheduler.admitted)
        users = sorted({sequence.group.request.user for sequence in admitted})
        log.warning("out of memory while sampling", sequences=len(admitted), users=users)
        # The prefix cache is emptied too, because it may list pages that were never written.
        for sequence in reversed(admitted):
            self.scheduler.preempt(sequence)
        self._cache_manager.forget()
        self._free_memory()
        if self._ran_out_of_memory and admitted:
            self._fail(admitted[-1].group, ServerError("the server ran out of memory for this request"))
        self._ran_out_of_memory = True

    def collect_tokens(self) -> None:
        """Waits for the decodes in flight, and appends their tokens to their sequences."""
        in_flight, self._in_flight = self._in_flight, []
        for decode in in_flight:
            decode.wait()
            self._append_tokens(decode)

    def _turn(self, turn: Turn) -> None:
        # After an idle turn, its users may be waiting for memory, so the users who hold that memory run too.
        users = (
            turn.users + tuple(sorted(self.scheduler.shares.users - {*turn.users})) if self._was_idle else turn.users
        )
        prefilled = self._prefill(turn, users)
        scored = Counter[Account]()
        if self._scorer.groups:
            with self._schedule.charging("scoring", turn, scored):
                self._scorer.run(users, scored)
        decoded = self._decode(turn, users) + self._decode_host_steps(turn, users)
        self._was_idle = not (prefilled or scored or decoded)

    def _prefill(self, turn: Turn, users: tuple[str, ...]) -> int:
        """Runs prefills up to the turn's token budget, and returns the number of tokens."""
        token_budget = turn.token_budget
        has_more = True
        while has_more:
            tokens = Counter[Account]()
            with self._schedule.charging("scheduling", turn, tokens):
                chunks, forks, has_more = self.scheduler.schedule_prefill(token_budget, users)
                for sequence, start, end in chunks:
                    tokens[sequence.group.account] += end - start
            with self._schedule.charging("prefill", turn, tokens):
                for together in _by_forward_pass(chunks, lambda chunk: chunk.sequence):
                    self.runner.prefill(together)
                    self._scorer.groups |= {each.group: None for each, _, _ in together if each.group.unscored_hidden}
                self._cache_manager.finish_prefill(forks)
            token_budget -= tokens.total()
        return turn.token_budget - token_budget

    def _decode(self, turn: Turn, users: tuple[str, ...]) -> int:
        """Launches a multi-step decode, and returns the number of sequences in it.

        A step reads all the weights however few rows it has, so every user's sequences join it at no extra cost. But
        the few sequences of a user who has just arrived run alone for a moment, in steps that are several times
        shorter.
        """
        running = dict(self.scheduler.shares.running)
        only = None
        if turn.is_on_credit:
            own = {account: count for account, count in running.items() if account.user in users}
            if sum(own.values()) <= _FEW_SEQUENCES:
                running, only = own, users
        with self._schedule.charging("scheduling", turn, {}):
            ready, steps = self.scheduler.schedule_decode(only)
            decodes = _by_forward_pass(ready, lambda sequence: sequence)
        with self._schedule.charging("decode", turn, running, owner_pays=True):
            launched = [self.runner.decode(sequences, steps, self._in_flight) for sequences in decodes]
            self.collect_tokens()
            self._in_flight = launched
            for sequence in ready:
                sequence.in_flight_tokens = steps if sequence in self.scheduler.admitted else 0
            if not self._plan.async_decode:
                self.collect_tokens()
        return len(ready)

    def _decode_host_steps(self, turn: Turn, users: tuple[str, ...]) -> int:
        """Launches one decode step for the sequences that need the host between tokens, and returns their number."""
        if not (ready := self._mask(turn, self.scheduler.schedule_host_step(users))):
            return 0
        with self._schedule.charging("decode", turn, Counter(sequence.group.account for sequence in ready)):
            self._in_flight += [
                self.runner.decode(sequences, 1, []) for sequences in _by_forward_pass(ready, lambda each: each)
            ]
            for sequence in ready:
                sequence.in_flight_tokens = 1
            if not self._plan.async_decode:
                self.collect_tokens()
        return len(ready)

    def _mask(self, turn: Turn, sequences: list[Sequence]) -> list[Sequence]:
        """Computes the sequences' next token masks, and returns those whose requests have not failed."""
        masked = (sequence for sequence in sequences if sequence.group.is_masked)
        for group, own in groupby(masked, key=lambda sequence: sequence.group):
            with self._schedule.charging("decode", turn, {group.account: 1}):
                try:
                    for sequence in own if group.unfinished else ():
                        sequence.next_token_mask = self._masks.next_mask(sequence)
                except UserError as error:
                    self._fail(group, error)
        return [sequence for sequence in sequences if sequence.group.unfinished]

    def _append_tokens(self, decode: MultiStepDecode) -> None:
        """Appends the decoded tokens to each sequence up to its stop, streams them, and finishes those that stopped."""
        all_tokens, all_logprobs = decode.tokens.numpy(), decode.logprobs.numpy()
        tokens, logprobs = all_tokens[..., 0].tolist(), all_logprobs[..., 0].tolist()
        longest = self._plan.longest_prompt + 1
        has_faults = not np.isfinite(all_logprobs).all()
        for row, sequence in enumerate(decode.sequences):
            group = sequence.group
            if not sequence.in_flight_tokens:
                continue
            streamed = len(sequence.tokens)
            new = tokens[row][: min(sequence.remaining_tokens, longest - len(sequence))]
            stop = self._stops.first_stop(sequence, new)
            kept = stop or len(new)
            top = group.command.top_logprobs
            # A NaN does not count after the last token, or among top tokens that only other rows asked for.
            if has_faults and not np.isfinite(all_logprobs[row, :kept, : 1 + top]).all():
                self._fail(group, UserError(DIVERGED))
                continue
            sequence.tokens += new[:kept]
            sequence.logprobs += logprobs[row][:kept]
            if top:
                wanted = row, slice(kept), slice(1, top + 1)
                sequence.top.append((all_tokens[wanted].astype(np.int32), all_logprobs[wanted].copy()))
            sequence.computed_tokens += kept
            sequence.in_flight_tokens = 0
            self.sampled_tokens += kept
            if stop or not sequence.remaining_tokens or len(sequence) == longest:
                sequence.stop_reason = "stop" if stop else "length"
            if group.command.stream:
                group.request.answer(Progress(sequence.index, sequence.completion(streamed)))
            if sequence.stop_reason:
                self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        group = sequence.group
        self.scheduler.retire(sequence)
        self.scheduler.lengths.record(sequence)
        group.unfinished -= 1
        if not group.unfinished:
            completions = tuple(sequence.completion() for sequence in group.sequences)
            scores = scoring.join(group.command, group.scores)
            self._close(group, Samples(completions, scores, group.cached_tokens or 0))

    def _fail(self, group: SequenceGroup, error: WarmloopError) -> None:
        for sequence in group.sequences:
            if sequence in self.scheduler.admitted:
                self.scheduler.retire(sequence)
        group.unfinished = 0
        self._close(group, Failure.of(error))

    def _close(self, group: SequenceGroup, outcome: Samples | Failure) -> None:
        del self.groups[group.request.id]
        self._scorer.groups.pop(group, None)
        group.unscored_hidden.clear()
        # The sequences point back at the group, and that cycle would wait for the garbage collector.
        group.sequences = []
        if group.version:
            self._versions.finish(group.version)
        group.request.answer(outcome)


def _by_forward_pass(items: Iterable[T], sequence_of: Callable[[T], Sequence]) -> list[list[T]]:
    """Splits the items into forward passes, in which each version's sequences are adjacent and keep their order.

    All adapters share one forward pass with the base model, but a fully fine-tuned version needs its own.
    """

    def sort_key(item: T) -> tuple[int, int]:
        cached = sequence_of(item).group.version
        if cached is None:
            return _BASE_SERIAL, _BASE_SERIAL
        return (cached.serial if cached.version.spec.rank == 0 else _BASE_SERIAL), cached.serial

    return [list(same) for _, same in groupby(sorted(items, key=sort_key), key=lambda item: sort_key(item)[0])]

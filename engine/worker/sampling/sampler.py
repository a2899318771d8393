"""Carries out sampling requests, one turn at a time.

`submit` makes a group of sequences from a request, and queues it. Each turn then prefills and decodes, and scores
prompts. The scheduler picks the spans, the cache manager gives them pages, and the model runner launches the forward
passes. `_append_tokens` takes the results, and `_finish` answers the request when its last sequence has stopped.

On a GPU, a multi-step decode is read back only after the next one is launched, so the device never waits for this
bookkeeping. If a sequence turns out to have stopped, or is preempted, its tokens in flight are dropped. A pass that
verifies drafts is read back at once.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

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
from engine.worker.sampling.cache_manager import CacheManager, Fork
from engine.worker.sampling.drafter import Drafter
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.model_runner import ModelRunner, MultiStepDecode
from engine.worker.sampling.passes import BASE_SERIAL, ForwardPass, forward_passes
from engine.worker.sampling.processors import Processing, next_adjustments, upload_processors
from engine.worker.sampling.scheduler import BatchScheduler
from engine.worker.sampling.sequences import DIVERGED, Sequence, SequenceGroup
from engine.worker.sampling.speculation import Speculator
from engine.worker.sampling.stops import StopChecker
from engine.worker.schedule import Schedule, Turn
from engine.worker.weights.versions import VersionCache

log = structlog.get_logger()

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
        drafters: list[Drafter],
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
        self._upload = model.device.upload
        # Plain torch attends to a mixed batch one span at a time, which is slower than a second forward pass.
        self.mixes_passes = model.has_kernels
        self.speculator = speculator = Speculator(model, plan, cache_manager, drafters)
        self.scheduler = BatchScheduler(plan, schedule.weights, cache_manager, versions, self._fail, speculator.forget)
        self.runner = ModelRunner(model, cache_manager, images, speculator.observe)
        self._scorer = scoring.PromptScorer(model, plan.micro_batch_tokens, self._fail)
        self.groups: dict[int, SequenceGroup] = {}
        self.sampled_tokens = 0
        self._in_flight: list[MultiStepDecode] = []
        # These two describe the previous turn.
        self._ran_out_of_memory = False
        self._was_idle = False
        self._was_prefilling = False

    def submit(self, request: Request, command: Sample) -> None:
        stop_tokens = self._stops.tokens_for(command.params)
        if len(command.prompt) > (most := self._plan.longest_prompt):
            raise UserError(f"the prompt has {len(command.prompt)} tokens, but the sampler's memory holds {most}")
        if refusal := self._images.refusal(command.images):
            raise refusal
        cached = self._versions.acquire(command.tenant, command.version) if command.version else None
        content = content_ids(command.prompt, command.images)
        keys = page_keys(cached.serial if cached else BASE_SERIAL, request.user, content)
        prompt_hash = xxhash.xxh3_128_intdigest(content.tobytes())
        group = self.groups[request.id] = SequenceGroup(request, command, cached, keys, prompt_hash, stop_tokens)
        group.sequences = [Sequence(group, index) for index in range(command.num_samples)]
        group.unfinished = command.num_samples
        group.grammar = self._masks.grammar_for(group)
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
        only = self._running_alone(turn, users)
        token_budget = turn.token_budget
        has_run = False
        while token_budget:
            tokens = Counter[Account]()
            speculates = self._prepare_to_speculate()
            with self._schedule.charging("scheduling", turn, tokens):
                step = self.scheduler.schedule(token_budget, users, only, 1 if speculates else self._plan.decode_steps)
                passes = forward_passes(step.chunks, step.decoding, step.steps, self.mixes_passes)
                for sequence, start, end, _ in step.chunks:
                    tokens[sequence.group.account] += end - start
            self._was_prefilling = bool(step.chunks or step.forks)
            if speculates and not self._was_prefilling:
                passes = [self._with_drafts(turn, scheduled) for scheduled in passes]
            self._run(turn, passes, step.forks)
            has_run |= bool(passes or step.forks)
            token_budget = step.budget_left
        scored = Counter[Account]()
        if self._scorer.groups:
            with self._schedule.charging("scoring", turn, scored):
                self._scorer.run(users, scored)
        self._was_idle = not (has_run or scored)

    def _prepare_to_speculate(self) -> bool:
        """Returns whether the next step is to draft, in which case it has read the tokens in flight."""
        prefills_again = self._was_prefilling and self.scheduler.has_prefill
        if prefills_again or not self.speculator.is_promising(self.scheduler.decoding):
            return False
        self.collect_tokens()
        return True

    def _with_drafts(self, turn: Turn, scheduled: ForwardPass) -> ForwardPass:
        with self._charging("decode", turn, scheduled):
            return self.speculator.with_drafts(scheduled)

    def _running_alone(self, turn: Turn, users: tuple[str, ...]) -> tuple[str, ...] | None:
        """Returns the only users whose sequences decode in this turn, or None for all users.

        A step reads all the weights however few rows it has, so every user's sequences join it at no extra cost. But
        the few sequences of a user who has just arrived run alone for a moment, in steps that are several times
        shorter.
        """
        if not turn.is_on_credit:
            return None
        running = sum(count for account, count in self.scheduler.shares.running.items() if account.user in users)
        return users if running <= _FEW_SEQUENCES else None

    def _run(self, turn: Turn, passes: list[ForwardPass], forks: list[Fork]) -> None:
        """Launches the passes, and reads the previous ones' tokens while the device runs these."""
        launched = []
        for scheduled in passes:
            with self._charging("prefill" if scheduled.has_prefill else "decode", turn, scheduled):
                launched.append(self.runner.forward(scheduled, self._in_flight, is_alone=len(passes) == 1))
            if scheduled.has_prefill:
                groups = (span.sequence.group for span in scheduled.spans)
                self._scorer.groups |= {group: None for group in groups if group.unscored_hidden}
        self._cache_manager.finish_prefill(forks)

        processed = [sequence for each in launched for sequence in each.sequences if sequence.group.is_processed]
        processing = self._prepare_processors(turn, processed) if processed else {}
        decodes = []
        for each in launched:
            if each.sequences:
                with self._charging("decode", turn, each.scheduled):
                    processors = upload_processors(each.sequences, processing, self._masks.words, self._upload)
                    draw = self.runner.verify if each.scheduled.drafts else self.runner.sample
                    decodes.append(draw(each, processors))
        self.collect_tokens()
        self._in_flight = decodes
        for decode in decodes:
            steps = decode.tokens.shape[1]
            for sequence in decode.sequences:
                sequence.in_flight_tokens = steps if sequence in self.scheduler.admitted else 0
            if decode.token_counts:
                self.speculator.record(decode.sequences, decode.token_counts)
        if not self._plan.async_decode or any(scheduled.drafts for scheduled in passes):
            self.collect_tokens()

    def _charging(self, kind: str, turn: Turn, scheduled: ForwardPass) -> AbstractContextManager[None]:
        """Returns a context that charges for a pass. The turn's owner pays for one that the others join for free."""
        is_free = not (scheduled.has_prefill or scheduled.spans[0].sequence.group.has_costly_reports)
        return self._schedule.charging(kind, turn, scheduled.tokens, owner_pays=is_free)

    def _prepare_processors(self, turn: Turn, sequences: list[Sequence]) -> dict[Sequence, Processing]:
        """Returns what is to be done to the next logits of the sequences that still run.

        The device runs the forward pass meanwhile. If it then has to wait, that time is charged to these sequences'
        users by how long each one's work took, so a user with slow grammars takes part in fewer turns.
        """
        self.collect_tokens()
        by_user = defaultdict[str, list[Sequence]](list)
        for sequence in sequences:
            if sequence in self.scheduler.admitted:
                by_user[sequence.group.account.user].append(sequence)
        processing = {}
        spent_s = defaultdict[Account, float](float)
        with self._schedule.charging("decode", turn, spent_s):
            for own in by_user.values():
                started = time.perf_counter()
                for sequence, mask in self._masks.next_masks(own).items():
                    if not isinstance(mask, UserError):
                        processing[sequence] = Processing(next_adjustments(sequence), mask)
                    elif sequence.group.unfinished:
                        self._fail(sequence.group, mask)
                each_s = (time.perf_counter() - started) / len(own)
                for sequence in own:
                    spent_s[sequence.group.account] += each_s
        return processing

    def _append_tokens(self, decode: MultiStepDecode) -> None:
        """Appends the decoded tokens to each sequence up to its stop, streams them, and finishes those that stopped."""
        all_tokens, all_logprobs = decode.tokens.numpy(), decode.logprobs.numpy()
        tokens, logprobs = all_tokens[..., 0].tolist(), all_logprobs[..., 0].tolist()
        overridden = [False] * len(tokens) if decode.overridden is None else decode.overridden.tolist()
        if decode.token_counts:
            tokens = [own[:count] for own, count in zip(tokens, decode.token_counts, strict=True)]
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
            if group.is_masked:
                sequence.overridden.append(overridden[row])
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
            completions = tuple(sequence.final_completion() for sequence in group.sequences)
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

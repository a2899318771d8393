"""Carries out sampling requests, one turn at a time.

`submit` makes a group of sequences from a request, and queues it. Each turn then prefills and decodes, and scores
prompts. The scheduler picks the spans, the cache manager gives them pages, and the model runner launches the forward
passes. `_append_tokens` takes the results, and `_finish` answers the request when its last sequence has stopped.

On a GPU, a multi-step decode is read back only after the next one is launched, so the device never waits for this
bookkeeping. If a sequence turns out to have stopped, or is preempted, its tokens in flight are dropped.

With drafts, a pass's positions depend on the result of the one before. It is scheduled ahead all the same, and only
laying it out waits for that result. The device makes the pass's drafts meanwhile.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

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
from engine.worker.sampling.model_runner import LaunchedPass, ModelRunner, MultiStepDecode, accepted_steps
from engine.worker.sampling.passes import BASE_SERIAL, ForwardPass, fill_cache_first, forward_passes
from engine.worker.sampling.processors import Processing, next_processing, processing_by_row, upload_processors
from engine.worker.sampling.scheduler import BatchScheduler
from engine.worker.sampling.sequences import DIVERGED, Sequence, SequenceGroup
from engine.worker.sampling.speculation import Speculator
from engine.worker.sampling.stops import StopChecker
from engine.worker.schedule import Schedule, Turn
from engine.worker.weights.versions import VersionCache

log = structlog.get_logger()

# A user who has just arrived decodes alone for a moment if they run at most so many sequences.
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
        # Only the MTP head has a use for hidden states.
        self.runner = ModelRunner(model, cache_manager, images, speculator.observe if model.mtp_head else None)
        self._scorer = scoring.PromptScorer(model, plan.micro_batch_tokens, self._fail)
        self.groups: dict[int, SequenceGroup] = {}
        self.sampled_tokens = 0
        self._in_flight: list[MultiStepDecode] = []
        # Each of these waits for a pass that may have drafts, and returns the tokens that count.
        self._verifications: list[Callable[[], MultiStepDecode]] = []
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
        involved = self.scheduler.preempt_all()
        users = sorted({sequence.group.request.user for sequence in involved})
        log.warning("out of memory while sampling", sequences=len(involved), users=users)
        # The prefix cache is emptied too, because it may list pages that were never written.
        self._cache_manager.forget()
        self._free_memory()
        if self._ran_out_of_memory and involved:
            self._fail(involved[-1].group, ServerError("the server ran out of memory for this request"))
        self._ran_out_of_memory = True

    def collect_tokens(self) -> None:
        """Waits for the decodes in flight, and appends their tokens to their sequences."""
        self._read_verifications()
        in_flight, self._in_flight = self._in_flight, []
        for decode in in_flight:
            decode.wait()
            if decode.token_counts:
                self.speculator.record(decode.sequences, decode.token_counts)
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
                if step.chunks and self._model.has_kv_shared_layers:
                    passes = [each for scheduled in passes for each in fill_cache_first(scheduled)]
                for span in step.chunks:
                    tokens[span.sequence.group.account] += span.end - span.start
            self._run(turn, passes, step.forks, speculates)
            has_run |= bool(passes or step.forks)
            token_budget = step.budget_left
        scored = Counter[Account]()
        if self._scorer.groups:
            with self._schedule.charging("scoring", turn, scored):
                self._scorer.run(users, scored)
        self._was_idle = not (has_run or scored)

    def _prepare_to_speculate(self) -> bool:
        """Returns whether the next step is to draft. It appends the tokens in flight if the step needs that."""
        decoding = self.scheduler.decoding
        speculates = self.speculator.is_promising(decoding)
        # If all the sequences may be finishing, another pass would likely be wasted.
        may_end = speculates and all(map(self.speculator.may_finish, decoding))
        if may_end or speculates != bool(self._verifications):
            self.collect_tokens()
        return speculates

    def _read_verifications(self) -> None:
        """Waits for the passes that may have drafts, and tells each sequence only which tokens it has got."""
        verifications, self._verifications = self._verifications, []
        for read in verifications:
            decode = read()
            assert decode.token_counts
            drawn = decode.tokens[..., 0].tolist()
            for sequence, tokens, count in zip(decode.sequences, drawn, decode.token_counts, strict=True):
                if sequence.in_flight_tokens:
                    sequence.in_flight_tokens, sequence.read_tokens = count, tokens[:count]
            self._in_flight.append(decode)
        if verifications:
            self.speculator.settle()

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

    def _run(self, turn: Turn, passes: list[ForwardPass], forks: list[Fork], speculates: bool) -> None:
        """Launches the passes, and reads the previous ones' tokens while the device runs these."""
        launched = []
        for scheduled in passes:
            with self._charging("prefill" if scheduled.has_prefill else "decode", turn, scheduled):
                self._read_verifications()
                drafted = self.speculator.with_drafts(scheduled) if speculates else scheduled
                launched.append(self.runner.forward(drafted, self._in_flight, is_alone=len(passes) == 1))
            if scheduled.has_prefill:
                groups = (span.sequence.group for span in scheduled.spans)
                self._scorer.groups |= {group: None for group in groups if group.unscored_hidden}
        self._cache_manager.finish_prefill(forks)

        drawing = [each for each in launched if each.sequences]
        processing = self._prepare_processors(turn, drawing)
        decodes = []
        for each in drawing:
            with self._charging("decode", turn, each.scheduled):
                by_row = processing_by_row(each.sequences, processing)
                decodes.append(self.runner.sample(each, upload_processors(by_row, self._masks.words, self._upload)))
        self.collect_tokens()
        for decode in decodes:
            steps = decode.tokens.shape[1]
            for sequence in decode.sequences:
                if sequence in self.scheduler.admitted:
                    sequence.in_flight_tokens = steps
                else:
                    # It may have ended between two steps of this pass, and the drafters have seen the later ones.
                    self.speculator.forget(sequence)
        if speculates:
            most_rows = {sequence: len(rows) for sequence, rows in processing.items()}
            pairs = list(zip(drawing, decodes, strict=True))
            self._verifications = [partial(accepted_steps, each, decode, most_rows) for each, decode in pairs]
            for each, decode in pairs:
                with self._charging("decode", turn, each.scheduled):
                    self.speculator.plan(each.unread(decode.last_tokens))
        else:
            self._in_flight = decodes
        if not self._plan.async_decode:
            self.collect_tokens()

    def _charging(self, kind: str, turn: Turn, scheduled: ForwardPass) -> AbstractContextManager[None]:
        """Returns a context that charges for a pass. The turn's owner pays for one that the others join for free."""
        is_free = not (scheduled.has_prefill or scheduled.spans[0].sequence.group.has_costly_reports)
        return self._schedule.charging(kind, turn, scheduled.tokens, owner_pays=is_free)

    def _prepare_processors(self, turn: Turn, launched: list[LaunchedPass]) -> dict[Sequence, list[Processing]]:
        """Returns what is to be done to each row of logits, for the sequences that have processors and still run.

        The device runs the forward pass meanwhile. If it then has to wait, that time is charged to these sequences'
        users by how long each one's work took, so a user with slow grammars takes part in fewer turns.
        """
        sequences = dict.fromkeys(each for own in launched for each in own.sequences if each.group.is_processed)
        if not sequences:
            return {}
        self.collect_tokens()
        drafts = {sequence: draft for each in launched for sequence, draft in each.read_drafts().items()}
        by_user = defaultdict[str, list[Sequence]](list)
        for sequence in sequences:
            if sequence in self.scheduler.admitted:
                by_user[sequence.group.account.user].append(sequence)
        processing: dict[Sequence, list[Processing]] = {}
        spent_s = defaultdict[Account, float](float)
        with self._schedule.charging("decode", turn, spent_s):
            for own in by_user.values():
                started = time.perf_counter()
                prepared, errors = next_processing(own, drafts, self._masks)
                for group, error in errors.items():
                    self._fail(group, error)
                processing |= prepared
                each_s = (time.perf_counter() - started) / len(own)
                for sequence in own:
                    spent_s[sequence.group.account] += each_s
        return processing

    def _append_tokens(self, decode: MultiStepDecode) -> None:
        """Appends the decoded tokens to each sequence up to its stop, streams them, and finishes those that stopped."""
        all_tokens, all_logprobs = decode.tokens.numpy(), decode.logprobs.numpy()
        tokens, logprobs = all_tokens[..., 0].tolist(), all_logprobs[..., 0].tolist()
        overridden = None if decode.overridden is None else decode.overridden.tolist()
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
                sequence.overridden += overridden[row][:kept] if overridden else [False] * kept
            if top:
                wanted = row, slice(kept), slice(1, top + 1)
                sequence.top.append((all_tokens[wanted].astype(np.int32), all_logprobs[wanted].copy()))
            sequence.computed_tokens += kept
            sequence.in_flight_tokens, sequence.read_tokens = 0, []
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

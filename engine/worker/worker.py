"""Builds a worker from its parts, takes its requests, and runs the turns that the schedule gives out.

One thread calls all of this, and no other thread launches computations on the device.
"""

import resource
import shutil
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict

import psutil
import structlog
import torch

from engine.records.errors import Failure, StaleEpochError, WarmloopError
from engine.records.launch import Launch
from engine.records.replicas import CloseGuest, OpenGuest, SendVersion
from engine.records.sampling import Sample
from engine.records.wire import Cancel, CloseTrainer, Inspect, Ok, OpenTrainer, Usage
from engine.worker.device import Device
from engine.worker.distributed.network import Network
from engine.worker.distributed.peers import Peers
from engine.worker.memory.budget import MemoryBudget
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.limit import memory_limit
from engine.worker.memory.plan import GIB
from engine.worker.memory.planner import make_plan
from engine.worker.model.loading import load_tokenizer
from engine.worker.model.model import Model
from engine.worker.model.sizes import weight_bytes
from engine.worker.request import Request
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.drafter import Drafter
from engine.worker.sampling.lookup_drafter import LookupDrafter
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.mtp_drafter import MtpDrafter
from engine.worker.sampling.sampler import Sampler
from engine.worker.sampling.stops import StopChecker
from engine.worker.schedule import Schedule, Turn, WorkKind
from engine.worker.startup.capture import capture_sampling, time_decoding
from engine.worker.startup.self_check import self_check
from engine.worker.training.trainer import Trainer
from engine.worker.weights.slots import SlotCache
from engine.worker.weights.version_copies import VersionCopies
from engine.worker.weights.version_disk import VersionDisk
from engine.worker.weights.versions import VersionCache

log = structlog.get_logger()

# While all work waits for versions to be read from disk, or for other replicas, the worker looks
# for new requests this often.
_READ_POLL_S = 0.002


class Worker:
    """One rank's model, with the trainer and the sampler that share its device and its memory."""

    def __init__(self, launch: Launch) -> None:
        started = time.perf_counter()
        # A worker that does not sample has no use for an MTP head.
        settings = launch.settings if launch.samples else launch.settings.model_copy(update={"speculation": "off"})
        self.epoch = launch.epoch
        self.device = Device(settings, launch.device_index)
        self.peers = peers = Peers(launch, self.device)
        base_bytes = weight_bytes(settings, self.device)
        limit_bytes = min(peers.gather(memory_limit(settings, self.device, base_bytes)))
        self.model = model = Model(settings, self.device, peers.shard)
        self.plan = plan = peers.from_leader(make_plan(settings, model, limit_bytes, base_bytes, launch.samples))
        log.info("memory plan", device=str(self.device.where), exact=model.is_exact, **asdict(plan))
        if model.native and plan.embeddings_on_host:
            self.device.move_to_host(model.native.embed.weight)
        if model.native and model.native.per_layer and plan.per_layer_embeddings_on_host:
            self.device.move_to_host(model.native.per_layer.table.weight)
        if model.tower and plan.tower_on_host:
            model.tower.move_to_host()

        shutil.rmtree(launch.scratch_dir, ignore_errors=True)
        launch.scratch_dir.mkdir(parents=True)
        self.budget = budget = MemoryBudget(plan.shared_bytes)
        self.schedule = schedule = Schedule(self.device, plan.micro_batch_tokens)
        self.cache = KvCache(model, plan, budget)
        disk = VersionDisk(model, launch.versions_dir, int(settings.version_disk_gb * GIB), peers.leads)
        network = Network(launch.host, launch.secret)
        self.versions = VersionCache(model, plan, budget, disk, VersionCopies(model, network))
        slots = SlotCache(model, plan, budget, launch.scratch_dir)
        self.images = images = ImageFeatures(model, plan, budget)
        self.trainer = Trainer(model, plan, peers, network, budget, schedule, slots, self.versions, images)
        cache_manager = CacheManager(model, plan, self.cache)
        tokenizer = load_tokenizer(settings)
        stops = StopChecker(model, tokenizer)
        masks = TokenMasks(model.head.vocabulary, tokenizer, stops.ends)
        drafters: list[Drafter] = []
        # The transformers backend cannot take a rejected draft out of its cache.
        if settings.speculation == "auto" and model.native:
            drafters.append(LookupDrafter(self.device))
        if model.mtp_head:
            output = model.head.in_fp8() if plan.drafts_in_fp8 else model.head
            drafters.append(MtpDrafter(model, model.mtp_head, output, cache_manager, plan.max_sequences))
        self.sampler = Sampler(
            model,
            plan,
            schedule,
            cache_manager,
            self.versions,
            images,
            stops,
            masks,
            drafters,
            self.trainer.free_memory,
        )
        budget.consumers += [self.cache, self.cache.states, images, self.versions, slots, self.sampler.scheduler]
        # A gradient that is being added up, and then the training graphs, leave only after the idle slots have.
        budget.consumers += [self.trainer.splits, self.trainer.passes.graphs]

        loaded = time.perf_counter()
        capture_sampling(model, plan, self.cache)
        self.sampler.runner.capture(plan.max_sequences)
        if drafters:
            self.sampler.speculator.calibrate(peers.from_leader(time_decoding(model, self.cache)))
        self.trainer.passes.graphs.capture_small_sizes()
        captured = time.perf_counter()
        with model.on_trial():
            self_check(model, self.cache)
        durations = {
            "load_s": loaded - started,
            "graphs_s": captured - loaded,
            "check_s": time.perf_counter() - captured,
        }
        log.info("model ready", **{name: round(duration, 1) for name, duration in durations.items()})

    @property
    def has_work(self) -> bool:
        return self.has_turns or bool(self.sampler.scheduler.cold.waiting)

    @property
    def has_turns(self) -> bool:
        """Whether any of its work can run now, without waiting for the disk."""
        return self.trainer.lanes.has_control or bool(self.trainer.lanes.training) or self.sampler.scheduler.has_work

    @property
    def waits_for_replica(self) -> bool:
        """Whether a version is being copied from another replica, whose hang must not be taken for this one's."""
        return any(cached.source for cached in self.sampler.scheduler.cold.waiting)

    def submit(self, request: Request) -> None:
        """Queues a request for the sampler or the trainer, or carries it out at once if it needs no turn."""
        if not self.has_work:
            self.schedule.rest()
        self.schedule.arrive(request)
        match command := request.command:
            case Sample():
                self._sample(request, command)
            case Cancel():
                self.sampler.cancel(command.call)
                self.trainer.cancel(command.call)
            case Inspect():
                request.answer(self._usage())
            case SendVersion():
                self.versions.send(command, request.answer)
            case OpenGuest():
                self.trainer.open_guest(request, command)
            case CloseGuest():
                self.trainer.close_guest(command.tenant)
            case OpenTrainer():
                self.trainer.passes.graphs.capture_small_sizes()
                request.answer(Ok())
            case CloseTrainer():
                for tenant in list(self.trainer.slots.specs):
                    self.trainer.slots.drop(tenant)
                self.trainer.passes.graphs.release()
                torch.cuda.empty_cache()
                request.answer(Ok())
            case _:
                self.trainer.submit(request, command)

    def step(self, arrivals: Iterable[Request] = ()) -> None:
        """Takes in requests and runs one turn, after any control commands that are due."""
        for request in arrivals:
            self.submit(request)
        turn = self._next_turn()
        self.trainer.saves.release_tenants(is_idle=turn is None)
        if turn and turn.kind is WorkKind.CONTROL:
            self.trainer.run_control(turn)
            turn = self._next_turn()
        if turn is None or turn.kind is WorkKind.CONTROL:
            return
        has_samples = self.sampler.scheduler.has_work
        self.trainer.passes.graphs.note_turn(is_training=turn.kind is WorkKind.TRAINING)
        if turn.kind is WorkKind.TRAINING:
            # Samples that have finished are answered first, or they would wait behind the micro-batch.
            self.sampler.collect_tokens()
        started = time.perf_counter()
        if turn.kind is WorkKind.TRAINING:
            self.trainer.run_micro_batch(turn)
            # Optimizer steps are launched right behind the micro-batch, so the device does not idle after the wait.
            self.trainer.run_control(turn)
            if has_samples:
                self.device.wait()
            else:
                self.trainer.passes.wait_until_scored()
        elif has_samples:
            self.sampler.turn(turn)
            # If no sample could be admitted, they may all be waiting for the memory that a long pass holds.
            if self.trainer.long_pass and not self.sampler.scheduler.admitted:
                self.trainer.continue_long_pass(turn)
        self.schedule.took(turn, time.perf_counter() - started)

    def _next_turn(self) -> Turn | None:
        """Returns the leader's choice of turn, and resumes the samples whose versions it has seen read from disk."""
        lanes = self.trainer.lanes
        self.trainer.guests.note_arrivals()
        self.trainer.splits.advance()
        turn = self.schedule.next_turn(lanes.control_users, lanes.training_users, self.sampler.scheduler.shares.users)
        if turn and turn.kind is WorkKind.TRAINING:
            turn = turn._replace(token_budget=min(turn.token_budget, self.trainer.token_budget))
        if turn is None and (self.trainer.splits or self.trainer.guests.arriving):
            time.sleep(_READ_POLL_S)
        finished_reads = self.sampler.scheduler.cold.finished_reads(0 if turn else _READ_POLL_S)
        turn, finished_reads = self.peers.from_leader((turn, finished_reads))
        self.sampler.scheduler.resume(finished_reads)
        return turn

    def _sample(self, request: Request, command: Sample) -> None:
        try:
            if command.epoch != self.epoch:
                raise StaleEpochError(f"the sample was sent to epoch {command.epoch}, but this is epoch {self.epoch}")
            self.sampler.submit(request, command)
            if command.version:
                self.versions.set_source(command.version, command.source)
        except WarmloopError as error:
            request.answer(Failure.of(error))

    def _usage(self) -> Usage:
        gpu = self.device.is_gpu
        resident_bytes = psutil.Process().memory_info().rss
        return Usage(
            device=torch.cuda.get_device_name() if gpu else "cpu",
            memory_bytes=torch.cuda.memory_reserved() if gpu else resident_bytes,
            peak_memory_bytes=torch.cuda.max_memory_reserved() if gpu else max(resident_bytes, _peak_resident_bytes()),
            memory_limit_bytes=self.plan.limit_bytes,
            resident=tuple(tenant for tenant in self.trainer.slots.resident if tenant not in self.trainer.guests),
            paged_out=self.trainer.slots.paged_out,
            versions=tuple(name for name, held in self.versions.held.items() if held.on_device or held.on_host),
            sequences=sum(group.unfinished for group in self.sampler.groups.values()),
            trained_tokens=self.trainer.trained_tokens,
            sampled_tokens=self.sampler.sampled_tokens,
            busy_s=dict(self.device.busy_s),
            longest_sequence=self.plan.longest_context,
            exact=self.model.is_exact,
            drafts=dict(self.sampler.speculator.drafts),
            drafted_tokens=dict(self.sampler.speculator.drafted_tokens),
            accepted_tokens=dict(self.sampler.speculator.accepted_tokens),
            guests=len(self.trainer.guests),
        )


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

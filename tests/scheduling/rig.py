"""A scheduler over a real store, against a scripted worker whose "weights" are the list of what it has applied.

That makes a lost, doubled or reordered request plain to see, and lets a test choose when each command runs.
"""

import json
from collections import deque
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import numpy as np

from engine.records.errors import Failure, StaleEpochError, UserError, WarmloopError, WorkerLostError
from engine.records.launch import ModelInfo
from engine.records.sampling import Completion, Sample, Samples, SamplingParams
from engine.records.training import (
    AdamParams,
    Attach,
    Batch,
    Detach,
    DropGradient,
    ForwardBackward,
    Load,
    Logprobs,
    OptimStep,
    Publish,
    Save,
    Stepped,
)
from engine.records.weights import AdapterSpec
from engine.records.wire import Ok
from engine.scheduling import Scheduler
from engine.scheduling.settings import SchedulingSettings
from engine.store import Store
from engine.system.folders import verify, write_folder

MODEL = ModelInfo(name="tiny", source="tiny", architecture="llama", vocab_size=1000, context_length=1000)
SPEC = AdapterSpec(rank=4, seed=0)
STEP = -1
ONE = np.ones((1, 1), np.float32)


def noise(count):
    """Numbers that take their full size on disk, where the journal compresses what repeats."""
    return np.random.default_rng(0).integers(2**31, size=count).tolist()


def batch(run, mark, tokens=1, forward_only=False):
    ids, targets = np.array([mark, *noise(2 * tokens - 1)], np.int32).reshape(2, tokens)
    data = Batch(
        np.array([tokens], np.int32), np.zeros(1, np.int32), ids, targets[:, None], {"logprobs": ONE, "advantages": ONE}
    )
    return ForwardBackward(run, data, "importance_sampling", {}, forward_only)


def step(run):
    return OptimStep(run, AdamParams())


def sample(mark=0):
    return Sample("", None, np.array([mark], np.int32), SamplingParams(max_tokens=1, seed=0))


def history(outcome):
    """What had been applied to the weights that answered."""
    assert not isinstance(outcome, Failure), outcome
    return (outcome.logprobs if isinstance(outcome, Logprobs) else outcome.completions[0].tokens).tolist()


class Call:
    def __init__(self, command, on_progress):
        self.command, self.on_progress = command, on_progress
        self.cancelled = False
        self.device_s = 0.0
        self.settled = anyio.Event()

    def settle(self, answer):
        self.answer = answer
        self.settled.set()

    @property
    def is_lost(self):
        return self.settled.is_set() and isinstance(self.answer, WorkerLostError)

    async def result(self):
        await self.settled.wait()
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def cancel(self):
        self.cancelled = True


class Worker:
    def __init__(self, epoch):
        self.epoch = epoch
        self.calls = deque()
        self.sent = []  # each command, with its user
        self.slots = {}
        self.versions = {}
        self.failed = set()  # positions of batches
        self.is_dead = False

    def send(self, command, on_progress=None, *, user=""):
        self.sent.append((command, user))
        call = Call(command, on_progress)
        if self.is_dead:
            call.settle(WorkerLostError("gone"))
        elif isinstance(command, Attach):
            self.answer(call)
        else:
            self.calls.append(call)
        return call

    def die(self):
        self.is_dead = True
        while self.calls:
            self.calls.pop().settle(WorkerLostError("gone"))

    def refuse(self, error):
        """Fail the oldest call, which is a batch."""
        call = self.calls.popleft()
        self.failed.add(call.command.position)
        call.settle(error)

    def answer(self, call):
        try:
            call.settle(self.run(call.command))
        except WarmloopError as error:
            call.settle(error)

    def run(self, command):
        slot = self.slots.get(command.tenant)
        match command:
            case Attach(source=source) | Load(source=source):
                self.slots[command.tenant] = read(source.folder, source.checksum) if source else []
            case Detach():
                self.slots.pop(command.tenant, None)
                self.versions = {key: held for key, held in self.versions.items() if held[0] != command.tenant}
            case ForwardBackward():
                if not command.forward_only:
                    slot.append(int(command.batch.tokens[0]))
                return Logprobs(command.batch.lengths, command.batch.widths, np.array(slot, np.int32), 1.0)
            case OptimStep() if self.failed.isdisjoint(command.needs):
                slot.append(STEP)
                return Stepped(slot.count(STEP), 0.0)
            case OptimStep() | DropGradient():
                while slot and slot[-1] != STEP:
                    slot.pop()
            case Publish():
                self.versions[command.version.folder] = (command.tenant, list(slot))
            case Save():
                for folder, (tenant, weights) in self.versions.items():
                    if command.versions != "none" and tenant == command.tenant and not Path(folder).exists():
                        write(folder, weights)
                return write(command.folder, slot)
            case Sample():
                if command.epoch != self.epoch:
                    raise StaleEpochError("stale")
                weights = np.array(self.weights_of(command.version), np.int32)
                return Samples((Completion(weights, weights[::-1], "length"),))
        return Ok()

    def weights_of(self, version):
        if version is None:
            return []
        if version.folder in self.versions:
            return self.versions[version.folder][1]
        if not Path(version.folder).exists():
            raise UserError("that version is gone")
        return read(version.folder, version.checksum)


def write(folder, weights):
    return write_folder(Path(folder), lambda partial: (partial / "weights.json").write_text(json.dumps(weights)))


def read(folder, checksum):
    if checksum:
        verify(Path(folder), checksum)
    return json.loads((Path(folder) / "weights.json").read_text())


class Rig:
    """Stands in for the lifecycle too: `grant` does whatever the tenants ask for."""

    def __init__(self, root):
        self.root = root
        self.model = MODEL
        self.settings = SchedulingSettings(fsync=False)
        self.epoch = 0
        self.numbers = {}

    async def __aenter__(self):
        self._stack = AsyncExitStack()
        self.store = self._stack.enter_context(Store.open(self.root, flush=self.settings.fsync))
        self.scheduler = await self._stack.enter_async_context(Scheduler.open(self.settings, self.store, [self.model]))
        self.lanes = self.scheduler.lanes[self.model.name]
        self.tenants = self.lanes.tenants
        self.start_worker()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def restart(self, **settings):
        """Nothing is saved on the way out, as under `kill -9`."""
        await self.__aexit__()
        self.settings = self.settings.model_copy(update=settings)
        await self.__aenter__()

    def start_worker(self):
        self.epoch += 1
        self.worker = Worker(self.epoch)
        self.tenants.route_samples(self.epoch, self.worker)

    async def crash(self):
        self.worker.die()
        await idle()
        self.tenants.stop_samples()
        await self.tenants.close_all(save=False)
        self.start_worker()

    async def drain(self):
        self.tenants.stop_samples()
        await self.working(self.tenants.close_all, save=True)
        self.start_worker()

    async def working(self, action, *arguments, **options):
        """Await something that needs the worker's answers."""
        done = anyio.Event()

        async def act():
            await action(*arguments, **options)
            done.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(act)
            while not done.is_set():
                if self.worker.calls:
                    self.worker.answer(self.worker.calls.popleft())
                await idle()

    async def grant(self):
        await idle()
        while self.tenants.lifecycle_requests.statistics().current_buffer_used:
            action, tenant_id = self.tenants.lifecycle_requests.receive_nowait()
            if action == "delete":
                await self.delete(tenant_id)
            elif (tenant := self.tenants.find(tenant_id)) and not tenant.is_open:
                try:
                    await self.tenants.attach(tenant_id, self.worker if tenant.training else None)
                except WarmloopError as error:
                    self.tenants.refuse(tenant_id, error)

    async def delete(self, tenant):
        await self.working(self.tenants.detach, tenant, save=False)
        self.tenants.forget(tenant)
        await self.tenants.remove_versions(tenant)

    async def work(self):
        """Run the worker's oldest command, and return it."""
        await self.grant()
        if not self.worker.calls:
            return None
        call = self.worker.calls.popleft()
        self.worker.answer(call)
        await idle()
        return call.command

    async def settle(self):
        while await self.work():
            pass

    async def new_session(self, owner="ada"):
        return (await self.scheduler.open_session(owner)).id

    async def new_run(self, owner="ada", spec=SPEC, source=None):
        request = await self.lanes.training.create(await self.new_session(owner), 0, spec, source=source)
        outcome = await self.outcome(request)
        return outcome if isinstance(outcome, Failure) else outcome.run_id

    def number(self, key):
        self.numbers[key] = self.numbers.get(key, 0) + 1
        return self.numbers[key]

    async def submit(self, run, request, part=None):
        try:
            return await self.lanes.training.submit(run, self.number(run), request, part)
        except WarmloopError:
            self.numbers[run] -= 1  # The next request stands for the SDK's retry, which has the same number.
            raise

    async def ask(self, sampler_id, request=None):
        sampler = self.store.samplers.get(sampler_id)
        return await self.lanes.sampling.submit(sampler, self.number(sampler_id), request or sample())

    async def future(self, request_id):
        return await self.scheduler.futures.wait(request_id, None, 0)

    async def outcome(self, request_id):
        await self.settle()
        outcome = (await self.future(request_id)).outcome
        assert outcome is not None, f"{request_id} never ended"
        return outcome

    async def do(self, run, request, part=None):
        return await self.outcome(await self.submit(run, request, part))

    async def history(self, run):
        return history(await self.do(run, batch(run, 0, forward_only=True)))

    async def snapshot(self, run):
        await self.working(self.tenants.find(run).snapshotter.take)


async def idle():
    """Let every task that is ready run."""
    for _ in range(4):
        await anyio.lowlevel.checkpoint()

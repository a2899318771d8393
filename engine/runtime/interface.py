"""The protocols through which the server uses runtimes, whether the workers are its children or run under Ray."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from engine.records.sampling import Progress
from engine.records.wire import Command, Result

# A runtime calls this to have its trainer started. The call returns once `Runtime.start_trainer` has succeeded.
# It raises `ServerError` if that failed, and `WorkerLostError` if the runtime has stopped serving.
AskForTrainer: TypeAlias = Callable[[], Awaitable[None]]

# A demand maps each device's name to the share of it that a runtime takes.
Demand: TypeAlias = Mapping[str, float]


class Pending(Protocol):
    """A command that has been sent, and whose result can be awaited."""

    @property
    def device_s(self) -> float:
        """The seconds of device time that the command took, once its reply has come."""

    @property
    def is_lost(self) -> bool:
        """Whether the command has ended in `WorkerLostError`."""

    async def result(self) -> Result:
        """Returns the command's result, or raises its own error or `WorkerLostError`."""

    def cancel(self) -> None:
        """Tells the worker to stop the command's work. The command still gets its reply."""


class Link(Protocol):
    """A connection that carries commands to a worker or to the vLLM proxy."""

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        """Sends a command on behalf of `user`. It never waits, so commands arrive in the order of these calls."""


class ReplicaStatus(NamedTuple):
    """What the server knows of a replica without asking it."""

    pids: tuple[int, ...]
    # So many sequences have been sent to it since the runtime started.
    routed_sequences: int
    # It has work, but has stopped answering.
    is_stalled: bool


class Runtime(Protocol):
    """One life of the workers. It owns its placement group and all that runs inside."""

    @property
    def epoch(self) -> int: ...

    @property
    def placement_group(self) -> str: ...

    @property
    def proxy_url(self) -> str: ...

    @property
    def worker_pids(self) -> tuple[int, ...]: ...

    @property
    def sampler(self) -> Link:
        """The link to `proxy_url`. It takes `Sample` and `Detach`."""

    @property
    def inspectable(self) -> Sequence[Link]:
        """The links that answer `Inspect`: one for each replica, or only vLLM's."""

    def replica_status(self, replica: int) -> ReplicaStatus: ...

    async def start_trainer(self) -> Sequence[Link]:
        """Starts the trainer, and returns the link for each replica's runs, or raises `StartupError`.

        A start that fails or is cancelled leaves no trainer behind.
        """

    async def stop_trainer(self) -> None: ...

    async def lost(self) -> str:
        """Waits until a process that belongs to no replica fails, and returns what happened."""

    async def replica_lost(self, replica: int) -> str:
        """Waits until one of the replica's processes fails or they hang, and returns what happened."""

    async def release_replica(self, replica: int) -> None:
        """Ends a lost replica's processes. Call it once its runs' lanes are closed, since it forgets their versions."""

    async def start_replica(self, replica: int) -> None:
        """Starts a released replica again, or raises `StartupError`. If it fails, the replica stays released."""

    async def release(self) -> None:
        """Frees everything. It is safe to repeat, and never fails, because it kills what outlasts a deadline.

        Call it only after any other start has ended.
        """


class Placement(Protocol):
    """Starts one base model's runtimes, on the cluster and with the sampler that its settings choose."""

    @property
    def can_prewarm(self) -> bool:
        """Whether a runtime can sample before any tenant has come."""

    @property
    def replicas(self) -> int:
        """The number of replicas in each runtime."""

    async def demand(self) -> Demand:
        """Returns the shares of devices that the next runtime will take."""

    async def start(self, epoch: int, ask_for_trainer: AskForTrainer) -> Runtime:
        """Returns a runtime that is ready to sample, or raises `StartupError`.

        A start that fails or is cancelled leaves nothing behind. A runtime never starts a process by itself: if a
        sample needs the trainer's workers, it calls `ask_for_trainer`.
        """

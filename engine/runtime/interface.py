"""What the rest of the server knows of placement, whether workers are children or Ray actors."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeAlias

from engine.records.sampling import Progress
from engine.records.wire import Command, Result

# Returns once `Runtime.start_trainer` has succeeded. Raises `ServerError` if that failed, and `WorkerLostError` if the
# runtime has stopped serving.
AskForTrainer: TypeAlias = Callable[[], Awaitable[None]]

# The share that a runtime takes of each device, by the device's name.
Demand: TypeAlias = Mapping[str, float]


class Pending(Protocol):
    @property
    def device_s(self) -> float:
        """As in its `Reply`, once it has one."""

    async def result(self) -> Result:
        """Raises the command's own error, or `WorkerLostError`."""

    def cancel(self) -> None:
        """End its work at the worker, as `Cancel` does. It still gets its reply."""


class Link(Protocol):
    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        """Never waits, so commands arrive in the order of these calls. `user` is whose work it is."""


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
        """The link to `proxy_url`. It takes `Sample`, `Detach` and `Inspect`."""

    async def start_trainer(self) -> Link:
        """Raises `StartupError`. Failed or cancelled, it leaves no trainer behind."""

    async def stop_trainer(self) -> None: ...

    async def lost(self) -> str:
        """Wait until a process or the group is gone unasked, and say what happened."""

    async def release(self) -> None:
        """Free everything. Safe to repeat, and never fails: past a deadline it kills.

        Call it only once any `start_trainer` has ended.
        """


class Placement(Protocol):
    @property
    def can_prewarm(self) -> bool:
        """Whether a runtime can sample before any tenant has come."""

    async def demand(self) -> Demand:
        """Of the next runtime."""

    async def start(self, epoch: int, ask_for_trainer: AskForTrainer) -> Runtime:
        """Raises `StartupError`. Failed or cancelled, it leaves nothing behind.

        A runtime starts no process unasked. If a sample needs the trainer's workers, it calls `ask_for_trainer`.
        """

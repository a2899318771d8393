"""A run's commands all go to its home, which may have other replicas compute parts of a large batch."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from engine.records.sampling import Progress
from engine.records.training import Detach, ForwardBackward, Publish
from engine.records.wire import Command
from engine.runtime.interface import Pending
from engine.runtime.replicas.publishes import Publishes
from engine.runtime.replicas.replica import Replica


class HomeLink:
    """The link for the runs that live on one replica."""

    def __init__(self, home: Replica, replicas: Sequence[Replica], publishes: Publishes) -> None:
        self._home = home
        self._others = [replica for replica in replicas if replica is not home]
        self._publishes = publishes

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if self._others:
            match command:
                case ForwardBackward():
                    return self._send_batch(command, user)
                # A version that is written at once is read from its folder.
                case Publish(write=False):
                    self._publishes.add(command.tenant, command.version, self._home)
                case Detach():
                    self._publishes.forget_run(command.tenant)
        return self._home.link.send(command, on_progress, user=user)

    def _send_batch(self, command: ForwardBackward, user: str) -> Pending:
        home, tokens = self._home, len(command.batch.tokens)
        home.training_tokens += tokens
        # Replicas that are about equally busy would only trade sub-batches, which costs memory and copies.
        free = [
            other for other in self._others if other.takes_work and 2 * other.training_tokens < home.training_tokens
        ]
        free.sort(key=lambda other: (other.training_tokens, other.load))
        helpers = () if command.is_suspect else tuple(other.peer for other in free)
        call = home.link.send(replace(command, helpers=helpers), user=user)

        def note_answered(_: object) -> None:
            home.training_tokens -= tokens

        call.when_settled(note_answered)
        return call

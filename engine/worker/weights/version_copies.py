"""Copies an unnamed version from the replica that published it to one that samples it."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing

import torch
from torch import Tensor

from engine.records.errors import StaleEpochError, WorkerLostError
from engine.records.replicas import NotInMemory, SendVersion
from engine.records.weights import Peer, Version
from engine.records.wire import Ok
from engine.worker.distributed.network import TIMEOUT_S, Network, in_background
from engine.worker.model.model import Model
from engine.worker.request import Answer


class VersionCopies:
    """Both ends of a copy. Each runs in the background, and only on the leading rank."""

    def __init__(self, model: Model, network: Network) -> None:
        self._model = model
        self._network = network

    def pull(
        self, version: Version, source: Peer, read_folder: Callable[[], Future[Tensor | None]]
    ) -> Future[Tensor | None]:
        """Starts fetching the weights to the host. If the source no longer has them in memory, they are read."""

        def pull() -> Tensor | None:
            try:
                transfer = self._network.transfer()
                with closing(self._network.connect(source, "")) as connection:
                    reply = connection.call(SendVersion(version, transfer.rendezvous), TIMEOUT_S)
                    if isinstance(reply.outcome, NotInMemory):
                        return read_folder().result()
                    values = torch.empty(self._model.layout.whole.size(version.spec), dtype=self._model.device.dtype)
                    connection.while_open("receiving a version", lambda: transfer.receive([values]))
            except WorkerLostError as error:
                # This has the server send the samples again, once it knows where the version is.
                raise StaleEpochError(f"the version could not be copied from replica {source.replica}") from error
            return values

        return in_background("copying a version", pull)

    def send(
        self, command: SendVersion, answer: Answer, values: Future[Tensor] | None, written: Future[None] | None
    ) -> None:
        """Sends the `values`. Without them, it says so as soon as any write of the version's folder has ended."""

        def send() -> None:
            if values is None:
                wait([written] if written else [])
                answer(NotInMemory())
            else:
                answer(Ok())
                self._network.transfer(command.rendezvous).send([values.result()])

        in_background("sending a version", send)

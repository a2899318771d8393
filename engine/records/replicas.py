"""The replicas of a runtime send these records to each other, over the same wire as the server's calls.

Tensors are not among them. A call names a `Rendezvous`, where the two sides meet once the call has been answered.
"""

from engine.records.base import Array, Record
from engine.records.weights import AdapterSpec, Version


class Rendezvous(Record, frozen=True):
    """The address at which the caller waits for one transfer of tensors."""

    host: str
    port: int
    # This random number keeps a replica that comes late from joining a later transfer that has the same port.
    token: int


class SendVersion(Record, frozen=True):
    """Asks for a copy of an unnamed version.

    The answer is `Ok` if the copy follows, and `NotInMemory` if the version is in its folder or nowhere.
    """

    version: Version
    rendezvous: Rendezvous


class NotInMemory(Record, frozen=True):
    pass


class OpenGuest(Record, frozen=True):
    """Attaches a guest, which is a copy of the weights of another replica's run. The answer is `Ok`, and comes at once.

    The guest stays until the connection closes.
    """

    tenant: str
    spec: AdapterSpec
    # Each rank holds this many of the weights.
    elements: int
    rendezvous: Rendezvous


class CloseGuest(Record, frozen=True):
    """Cancels a guest's work and drops it. A worker gives itself this command when the guest's connection closes."""

    tenant: str


class UnitShape(Record, frozen=True):
    """Says how consecutive data of a batch form a unit."""

    # These are the numbers of data in its parts. A unit without parts has one number.
    data: tuple[int, ...]
    prefix_tokens: int


class SubBatchOrder(Record, frozen=True):
    """Makes a guest's `ForwardBackward` a sub-batch, whose answer is `SubBatchScores`."""

    units: tuple[UnitShape, ...]
    # The gradient is sent here. This is None if the sub-batch has none.
    rendezvous: Rendezvous | None


class SubBatchScores(Record, frozen=True):
    logprobs: Array  # float32 [tokens, width]
    centering_losses: Array | None  # float32 [tokens]

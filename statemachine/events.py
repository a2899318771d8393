"""Events are the machine's only input. This file has the requests, and `reports.py` has what the runtime reports."""

from dataclasses import dataclass, field

from statemachine.terms import Kind


@dataclass(frozen=True, eq=False)
class Event:
    """Something that happened or was asked for.

    Events compare by identity, so that two equal requests each get a reply of their own.
    """

    # The cause goes into logs and error messages. No guard reads it.
    cause: str = field(default="", kw_only=True)


@dataclass(frozen=True, eq=False)
class RequestEvent(Event):
    """An event that is answered exactly once, and not before the answer is true."""


@dataclass(frozen=True, eq=False)
class Create(RequestEvent):
    """Add a tenant and attach it. For a tenant that exists, this is `Resume`."""

    tenant: str
    kind: Kind


@dataclass(frozen=True, eq=False)
class Resume(RequestEvent):
    """Bring a parked tenant back, with its own state."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Delete(RequestEvent):
    """Take a tenant out of the runtime and forget it."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Prewarm(RequestEvent):
    """Start base inference, and keep it until `Unload`."""


@dataclass(frozen=True, eq=False)
class Unload(RequestEvent):
    """Save and park every tenant, and release the runtime."""


@dataclass(frozen=True, eq=False)
class Shutdown(RequestEvent):
    """Unload, refuse new work, and exit."""


@dataclass(frozen=True, eq=False)
class NeedFallback(RequestEvent):
    """Start the trainer's workers, because this epoch's vLLM has declined a sample that they can take."""

    epoch: int


@dataclass(frozen=True, eq=False)
class Expire(Event):
    """A tenant's client has fallen silent."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Settle(Event):
    """The event that the machine fires itself after every other one, until no row matches."""

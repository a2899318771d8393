"""Events are the machine's only input. Requests and expiry are here, and reports in `reports.py`."""

from dataclasses import dataclass, field

from statemachine.terms import Kind


@dataclass(frozen=True, eq=False)
class Event:
    """Events compare by identity: two alike requests are two requests, and each gets its own reply."""

    cause: str = field(default="", kw_only=True)  # for logs and error messages; no guard reads it


@dataclass(frozen=True, eq=False)
class Request(Event):
    """Answered exactly once, and not before the answer is true."""


@dataclass(frozen=True, eq=False)
class Create(Request):
    """Add a tenant and attach it. For a tenant that exists, this is `Resume`."""

    tenant: str
    kind: Kind


@dataclass(frozen=True, eq=False)
class Resume(Request):
    """Bring a parked tenant back, with its own state."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Delete(Request):
    """Take a tenant out of the runtime and forget it."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Prewarm(Request):
    """Start base inference, and keep it until `Unload`."""


@dataclass(frozen=True, eq=False)
class Unload(Request):
    """Save and park every tenant, and release the runtime."""


@dataclass(frozen=True, eq=False)
class Shutdown(Request):
    """Unload, refuse new work, and exit."""


@dataclass(frozen=True, eq=False)
class NeedFallback(Request):
    """This epoch's sampler has declined a sample, so the trainer's workers must be up to take it."""

    epoch: int


@dataclass(frozen=True, eq=False)
class Expire(Event):
    """A tenant's client has fallen silent."""

    tenant: str


@dataclass(frozen=True, eq=False)
class Settle(Event):
    """Fired by the machine itself after every event, until no row matches."""

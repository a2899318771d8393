"""Presence tracks which client sessions are open, and when each was last heard from."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from engine.records.errors import UserError
from engine.store import Store

_LONGEST_HEARTBEAT_GAP_S = 15
_STORED_EVERY_S = 60


@dataclass(eq=False)
class Client:
    """The in-memory state of one open session."""

    session_id: str
    owner: str
    # These two are wall-clock times, because the store keeps `heard_at` across restarts.
    heard_at: float
    stored_at: float
    # This is on the monotonic clock, and a restart resets it.
    silent_since: float = field(default_factory=time.monotonic)
    # This clock runs only while the client is connected, so that its results are kept while it is away.
    awake_s: float = 0
    # Each fetched result is listed with `awake_s` at the fetch, and its request's id.
    fetched: deque[tuple[float, str]] = field(default_factory=deque)
    # Each of its tenants is listed by its base model and its id.
    tenants: set[tuple[str, str]] = field(default_factory=set)
    # This counts the calls that are waiting for an outcome.
    polls: int = 0
    # Each of these is called once, when the client is next heard.
    on_return: set[Callable[[], None]] = field(default_factory=set)

    def hear(self) -> None:
        now = time.monotonic()
        self.awake_s += min(now - self.silent_since, _LONGEST_HEARTBEAT_GAP_S)
        self.silent_since = now
        self.heard_at = time.time()
        while self.on_return:
            self.on_return.pop()()

    @contextmanager
    def polling(self) -> Iterator[None]:
        """Marks the client as waiting for an answer, during which it does not count as silent."""
        self.polls += 1
        try:
            yield
        finally:
            self.polls -= 1
            self.hear()

    def is_silent(self, timeout_s: float) -> bool:
        return not self.polls and time.monotonic() - self.silent_since > timeout_s

    def is_unheard(self, timeout_s: float) -> bool:
        """Returns whether the client has been silent that long. Unlike `is_silent`, it counts across restarts."""
        return not self.polls and time.time() - self.heard_at > timeout_s


class Presence:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.clients: dict[str, Client] = {}
        for session in store.sessions.unfinished():
            self.add(session.id, session.owner, session.heard_at)

    def add(self, session_id: str, owner: str, heard_at: float) -> Client:
        client = self.clients[session_id] = Client(session_id, owner, heard_at, heard_at)
        return client

    def hear(self, session_id: str) -> Client:
        """Counts a request as a heartbeat, and returns its client. Raises `UserError` unless the session is open."""
        client = self.clients.get(session_id)
        if client is None:
            raise UserError(f"{self._store.sessions.get(session_id).ending}: make a new ServiceClient")
        client.hear()
        return client

    def abandoned(self, timeout_s: float, retention_s: float) -> list[str]:
        """Returns the sessions to finish.

        After a restart each has `timeout_s` to call again, however long the server was down.
        """
        heard_before = time.time() - timeout_s - retention_s
        return [c.session_id for c in self.clients.values() if c.heard_at < heard_before and c.is_silent(timeout_s)]

    def store_heartbeats(self) -> None:
        with self._store.database.transaction():
            for client in self.clients.values():
                if client.heard_at - client.stored_at > _STORED_EVERY_S:
                    self._store.sessions.mark_heard(client.session_id, client.heard_at)
                    client.stored_at = client.heard_at

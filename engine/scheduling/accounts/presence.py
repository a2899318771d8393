"""Which client sessions are open, and when each was last heard from."""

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
    session_id: str
    owner: str
    heard_at: float  # by the wall clock, since it outlives a restart
    stored_at: float
    silent_since: float = field(default_factory=time.monotonic)  # a restart resets this
    awake_s: float = 0  # time connected: it stops while the client is silent
    fetched: deque[tuple[float, str]] = field(default_factory=deque)  # (`awake_s` at the fetch, request id)
    tenants: set[tuple[str, str]] = field(default_factory=set)  # (base model, tenant id)
    polls: int = 0  # calls that are waiting for an outcome now
    on_return: set[Callable[[], None]] = field(default_factory=set)  # each is called once, when it is next heard

    def hear(self) -> None:
        now = time.monotonic()
        self.awake_s += min(now - self.silent_since, _LONGEST_HEARTBEAT_GAP_S)
        self.silent_since = now
        self.heard_at = time.time()
        while self.on_return:
            self.on_return.pop()()

    @contextmanager
    def polling(self) -> Iterator[None]:
        """A client that waits for an answer is not silent."""
        self.polls += 1
        try:
            yield
        finally:
            self.polls -= 1
            self.hear()

    def is_silent(self, timeout_s: float) -> bool:
        return not self.polls and time.monotonic() - self.silent_since > timeout_s

    def is_unheard(self, timeout_s: float) -> bool:
        """Like `is_silent`, but a restart does not reset it."""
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
        """Every request counts as a heartbeat. Raises `UserError` unless the session is open."""
        client = self.clients.get(session_id)
        if client is None:
            raise UserError(f"{self._store.sessions.get(session_id).ending}: make a new ServiceClient")
        client.hear()
        return client

    def abandoned(self, timeout_s: float, retention_s: float) -> list[str]:
        """Sessions to finish. After a restart each has `timeout_s` to call again, however long the server was down."""
        heard_before = time.time() - timeout_s - retention_s
        return [c.session_id for c in self.clients.values() if c.heard_at < heard_before and c.is_silent(timeout_s)]

    def store_heartbeats(self) -> None:
        with self._store.database.transaction():
            for client in self.clients.values():
                if client.heard_at - client.stored_at > _STORED_EVERY_S:
                    self._store.sessions.mark_heard(client.session_id, client.heard_at)
                    client.stored_at = client.heard_at

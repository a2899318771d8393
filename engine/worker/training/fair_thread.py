"""A background thread that serves users in rotation, so that one user's backlog does not hold up another's task."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, TypeVar

from engine.system.fair_queue import RoundRobin

T = TypeVar("T")


class FairThread:
    """Runs tasks one at a time, taking one from each user in turn."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._lock = Lock()
        self._tasks: RoundRobin[str, tuple[Callable[[], Any], Future[Any]]] = RoundRobin()

    def submit(self, user: str, task: Callable[[], T]) -> Future[T]:
        """Queues a task, which runs after the same user's earlier ones."""
        future: Future[T] = Future()
        with self._lock:
            self._tasks.queue_of(user).append((task, future))
        self._thread.submit(self._run_next)
        return future

    def drain(self) -> None:
        """Waits until every task that has been submitted has run."""
        self._thread.submit(lambda: None).result()

    def _run_next(self) -> None:
        with self._lock:
            user = next(iter(self._tasks))
            task, future = self._tasks[user].popleft()
            self._tasks.rotate(user)
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

"""Runs calls that may block for ever in daemon threads, which use up no thread pool and do not delay the exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(blocking: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # After this, a waiter that gives up cannot cancel it.

    def run() -> None:
        try:
            future.set_result(blocking())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

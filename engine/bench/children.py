"""Runs a function in a process of its own, so that its memory, its crash or its hang ends with that process."""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

from engine.records.errors import WarmloopError

T = TypeVar("T")

# Children fork from one process that has already paid for these imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tinker", "peft", "engine.bench.run"])


class BenchError(WarmloopError):
    """One measurement failed. The others go on."""


def start_importing() -> None:
    """Starts the fork server and returns at once, so that the children's imports run beside the caller's own."""
    multiprocessing.forkserver.ensure_running()


@contextmanager
def child(call: Callable[[], T], timeout_s: float, device: str = "cpu") -> Iterator[Callable[[], T]]:
    """Yields a function that waits for the result. The process is killed on the way out."""
    with _streaming(partial(_once, call), timeout_s, device) as results:
        yield partial(next, results)


def in_child(call: Callable[[], T], timeout_s: float, device: str) -> T:
    with child(call, timeout_s, device) as result:
        return result()


def stream_from_child(call: Callable[[], Iterable[T]], timeout_s: float, device: str) -> Iterator[T]:
    """Yields each result as soon as the child has it, so that a later failure loses none."""
    with _streaming(call, timeout_s, device) as results:
        yield from results


def _once(call: Callable[[], T]) -> list[T]:
    return [call()]


@contextmanager
def _streaming(call: Callable[[], Iterable[T]], timeout_s: float, device: str) -> Iterator[Iterator[T]]:
    receiver, sender = CONTEXT.Pipe(duplex=False)
    # The preloaded imports may touch the CUDA driver, which then fails in a fork.
    context = CONTEXT if device == "cpu" else multiprocessing.get_context("spawn")
    process = context.Process(target=_answer, args=(call, sender))
    process.start()
    sender.close()

    def results() -> Iterator[T]:
        while receiver.poll(timeout_s):
            try:
                outcome: T | BenchError | StopIteration = receiver.recv()
            except EOFError:
                raise BenchError("its process died") from None
            if isinstance(outcome, StopIteration):
                return
            if isinstance(outcome, BenchError):
                raise outcome
            yield outcome
        raise BenchError(f"no result after {timeout_s:g} s")

    try:
        yield results()
    finally:
        process.kill()
        process.join()
        receiver.close()


def _answer(call: Callable[[], Iterable[T]], sender: "Connection[T | Exception, None]") -> None:
    # This is imported here, so that `start_importing` does not wait for it.
    from transformers.utils.logging import disable_progress_bar

    os.environ["TINKER_TELEMETRY"] = "0"
    disable_progress_bar()
    # Without this, the first full collection copies every page of the parent's imports, and stalls a timed call.
    gc.freeze()
    try:
        for result in call():
            sender.send(result)
        sender.send(StopIteration())
    except Exception as error:
        traceback.print_exc()
        # The SDK's own errors cannot be unpickled.
        sender.send(BenchError(f"{type(error).__name__}: {error}"))

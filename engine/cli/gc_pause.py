"""Pauses the garbage collector during large imports, to whose time it would add about a fifth."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Runs the block without the collector, and then freezes what it made.

    Imports make many objects and no garbage. Frozen objects cost nothing in later collections or at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

"""Large imports without the garbage collector, which would add about a fifth to their time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Imports make many objects and no garbage. Frozen, they cost nothing in later collections or at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

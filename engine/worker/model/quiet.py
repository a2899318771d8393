"""Holds back transformers' warnings where they would mislead."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def without_warnings() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)

"""warmloop: a self-hosted server for the Tinker API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.config import Config
    from engine.engine import Engine

__all__ = ["Config", "Engine"]
__version__ = "0.2.0"


def __getattr__(name: str) -> type:
    # The exports are imported on first use, because workers and `warmloop --help` import this package and need neither.
    if name not in __all__:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    found: type = getattr(import_module(f"engine.{name.lower()}"), name)
    return found

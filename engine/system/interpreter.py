"""How this package starts another Python process."""

import sys
from pathlib import Path


def python_command() -> list[str]:
    """Returns the command that starts another Python process with this package.

    Without -P, a user's own `engine` folder in the working directory would be imported instead of ours.
    """
    in_source_tree = Path.cwd() == Path(__file__).parents[2]
    return [sys.executable] if in_source_tree else [sys.executable, "-P"]

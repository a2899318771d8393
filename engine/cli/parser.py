"""An argument parser that reports each mistake in one line, with advice on what to do."""

import argparse
import difflib
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

USAGE_ERROR = 2


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args([_with_dashes(word) for word in args or ()], namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(word, self._option_string_actions, n=1)
            self.error(f"unknown argument {word}" + (f": did you mean {close[0]}?" if close else ""))
        return arguments

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: {message} (see `{self.prog} --help`)", file=sys.stderr)
        sys.exit(USAGE_ERROR)


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else word

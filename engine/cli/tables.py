"""Prints tables in a terminal or as CSV, and formats the values in them."""

import csv
import re
import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

_SESSION_ID = re.compile(r"^([0-9a-f]{8})-[0-9a-f-]{27}")
# Output to a pipe is this wide, so that a row stays on one line for grep.
_PIPE_WIDTH = 1000
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_SIGNS = ("=", "+", "-", "@")


def show(header: list[str], rows: Iterable[list[object]]) -> None:
    """Prints a table. Its first column is never folded, since that holds the ids that people copy."""
    table = Table(
        *(Column(name, overflow="fold", no_wrap=name == header[0]) for name in header), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*("-" if cell is None else printable(str(cell)) for cell in row))
    if table.row_count:
        print()
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def write_csv(header: list[str], rows: Iterable[list[object]]) -> None:
    """Prints CSV in which text stays text in a spreadsheet, and numbers stay numbers."""
    csv.writer(sys.stdout, lineterminator="\n").writerow(header)
    # All text is quoted, because some spreadsheets also end a cell at a semicolon.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _inert(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text


def printable(text: str) -> str:
    """Returns text with control characters escaped, so that a user's name cannot steer the terminal."""
    return text if text.isprintable() else repr(text)


def short_id(full: str) -> str:
    """Returns an id with its session's part shortened, in a form that `warmloop stop` accepts."""
    return _SESSION_ID.sub(r"\1", full)


def number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def size(size_bytes: int) -> str:
    return decimal(size_bytes)


def duration(seconds: float) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds:.0f} s"


def device_time(seconds: float) -> str:
    return f"{seconds / 3600:,.2f} h" if seconds >= 3600 else f"{seconds:,.1f} s"


def ago(moment: float) -> str:
    return f"{duration(max(time.time() - moment, 0))} ago"

"""Collects the benchmark's figures, and writes them as a table and as a JSON file."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

RATE = "tokens/s"
SECONDS = "s"


@dataclass(frozen=True)
class Figure:
    workload: str
    name: str
    unit: str
    # There is one value for each lap or try.
    values: Sequence[float]
    # This figure is divided by these others of its workload, if they were measured.
    against: tuple[str, ...] = ()
    # This holds each tenant's median time for a step, or each lap's if there is only one tenant.
    step_ms: Sequence[float] = ()
    peak_memory_bytes: int | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Report:
    """The figures of one run. It rewrites its file at each change, so a run that is cut off keeps them."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.path = path
        self.setup = setup
        self.figures: list[Figure] = []
        self.failures: dict[str, str] = {}
        self._write()

    def add(self, figure: Figure) -> None:
        self.figures.append(figure)
        self._write()

    def fail(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        self._write()

    def ratios(self, figure: Figure) -> dict[str, float]:
        return {
            other.name: figure.median / other.median
            for other in self.figures
            if other.workload == figure.workload and other.name in figure.against and other is not figure
        }

    def line(self, figure: Figure) -> str:
        """Returns a figure as one line, to be printed at once in case the run is cut off before the table."""
        notes = [
            _range(figure.values) if len(figure.values) > 1 else "",
            self._ratios(figure),
            f"a step takes {_range(figure.step_ms)} ms" if figure.step_ms else "",
            f"peak {figure.peak_memory_bytes / 2**30:.1f} GiB" if figure.peak_memory_bytes else "",
        ]
        head = f"{figure.workload}, {figure.name}: {number(figure.median)} {figure.unit}"
        return "; ".join(filter(None, [head, *notes]))

    def _ratios(self, figure: Figure) -> str:
        return ", ".join(f"{ratio:.2f}x {name}" for name, ratio in self.ratios(figure).items())

    def table(self) -> Table:
        table = Table("Workload", "Figure", "Median", "Range", "Ratio", "Tenants' step, ms", "Peak GiB", box=None)
        order = [figure.workload for figure in self.figures]
        for figure in sorted(self.figures, key=lambda figure: order.index(figure.workload)):
            cells = (
                figure.workload,
                figure.name,
                f"{number(figure.median)} {figure.unit}",
                _range(figure.values) if len(figure.values) > 1 else "",
                self._ratios(figure),
                _range(figure.step_ms) if figure.step_ms else "",
                f"{figure.peak_memory_bytes / 2**30:.1f}" if figure.peak_memory_bytes else "",
            )
            table.add_row(*map(Text, cells))
        return table

    def _write(self) -> None:
        figures = [asdict(each) | {"median": each.median, "ratios": self.ratios(each)} for each in self.figures]
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(json.dumps({"setup": self.setup, "figures": figures, "failures": self.failures}, indent=1))
        partial.replace(self.path)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _range(values: Sequence[float]) -> str:
    low, high = number(min(values)), number(max(values))
    return low if low == high else f"{low} to {high}"

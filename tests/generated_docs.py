"""Writes the parts of the docs that the code already knows: `python -m tests.generated_docs`."""

import re
from pathlib import Path

from engine.cli.flags import flag, placeholder, shown_default
from engine.config import GROUPS
from statemachine.table import ANY, NOT_DRAINING, REPORTS, REQUESTS, SETTLING, UP, edges
from statemachine.terms import State
from tests import what_fits

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
PAGES = [REFERENCE / "lifecycle.md", REFERENCE / "configuration.md", REFERENCE.parent / "guides" / "what-fits.md"]

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def diagram():
    arrows = [
        f"    {source.name} --> {dest.name}: {', '.join(row.id for row in rows)}\n"
        for (source, dest), rows in edges().items()
    ]
    return f"```mermaid\nstateDiagram-v2\n    [*] --> COLD\n{''.join(arrows)}```\n"


def states():
    return markdown_table(["State", "Meaning"], [[f"`{state.name}`", state.value] for state in State])


def rows_table(rows):
    def cells(row):
        at = {ANY: "any", UP: "up", NOT_DRAINING: "`COLD`, up"}.get(tuple(row.at))
        guards = [f"`{g.__name__}`" for g in row.when] + [f"not `{g.__name__}`" for g in row.unless]
        return [
            row.id,
            ", ".join(row.triggers),
            at or ", ".join(f"`{state.name}`" for state in row.at),
            ", ".join(guards),
            f"`{row.do.__name__}`",
            f"`{row.to.name}`" if row.to else "",
            row.why,
        ]

    return markdown_table(["Row", "Event", "From", "Guards", "Action", "To", "Why"], map(cells, rows))


def settings():
    def cells(name, field):
        usage = f"{flag(name)} {placeholder(field)}" if placeholder(field) else f"--[no-]{flag(name)[2:]}"
        default = shown_default(field)
        return [f"`{usage}`", f"`{default}`" if default else "unset", field.description]

    return "\n".join(
        f"### {group.__doc__}\n\n"
        + markdown_table(["Flag", "Default", "Meaning"], [cells(*item) for item in group.model_fields.items()])
        for group in GROUPS
    )


BLOCKS = {
    "diagram": diagram,
    "states": states,
    "requests": lambda: rows_table(REQUESTS),
    "reports": lambda: rows_table(REPORTS),
    "settling": lambda: rows_table(SETTLING),
    "settings": settings,
    "fits": lambda: markdown_table(what_fits.HEADER, what_fits.rows()),
}


def regenerated(page):
    text, blocks = _BLOCK.subn(lambda block: block[1] + BLOCKS[block[2]]() + block[3], page.read_text(encoding="utf-8"))
    assert blocks, f"{page} has no generated block"
    return text


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page), encoding="utf-8")

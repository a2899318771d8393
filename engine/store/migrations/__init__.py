"""Migrations bring a database to the current format, which SQLite's `user_version` records.

`to_N.sql` turns format N - 1 into N, and never changes once released. The steps that a database lacks run in order, in
one transaction with the new number, and touch no other file. So a kill at any point leaves the old format or the new.
"""

import sqlite3
from importlib.resources import files

FORMAT_VERSION = 3


def migrate(connection: sqlite3.Connection, found: int) -> None:
    """Brings a database from the format `found`, which is 0 if it is empty, to the current one."""
    steps = [f"migrations/to_{number}.sql" for number in range(found + 1, FORMAT_VERSION + 1)]
    script = "\n".join(map(_read, steps if found else ["schema.sql"]))
    with connection:
        connection.executescript(f"BEGIN IMMEDIATE;\n{script}\nPRAGMA user_version = {FORMAT_VERSION};")


def _read(name: str) -> str:
    return files("engine.store").joinpath(name).read_text(encoding="utf-8")

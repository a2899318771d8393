"""The published address of the live runtime's sampler."""

from engine.store.database import Database

_FIRST_MODEL = "model = ''"


class Proxy:
    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def url(self) -> str | None:
        url: str | None = self._database.value(f"SELECT proxy_url FROM runtimes WHERE {_FIRST_MODEL}")
        return url

    @property
    def epoch(self) -> int:
        """Of the last runtime that was published, before a restart too; 0 if none ever was."""
        return int(self._database.value(f"SELECT epoch FROM runtimes WHERE {_FIRST_MODEL}"))

    def publish(self, epoch: int, url: str) -> None:
        self._database.write(f"UPDATE runtimes SET epoch = ?, proxy_url = ? WHERE {_FIRST_MODEL}", epoch, url)

    def retract(self) -> None:
        self._database.write(f"UPDATE runtimes SET proxy_url = NULL WHERE {_FIRST_MODEL} AND proxy_url NOT NULL")

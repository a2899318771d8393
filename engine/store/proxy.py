"""This module stores each model's proxy URL, which is the published address of its live runtime's sampler."""

from engine.store.database import Database


class Proxy:
    """One model's proxy URL and epoch.

    The server's first model has no name here, so its epochs go on whatever it is called.
    """

    def __init__(self, database: Database, model: str = "") -> None:
        self._database = database
        self._model = model

    @property
    def url(self) -> str | None:
        url: str | None = self._database.value("SELECT max(proxy_url) FROM runtimes WHERE model = ?", self._model)
        return url

    @property
    def epoch(self) -> int:
        """The epoch of the last runtime that was published, even before a restart, or 0 if none ever was."""
        return int(self._database.value("SELECT ifnull(max(epoch), 0) FROM runtimes WHERE model = ?", self._model))

    def publish(self, epoch: int, url: str) -> None:
        self._database.write("INSERT OR REPLACE INTO runtimes VALUES (?, ?, ?)", self._model, epoch, url)

    def retract(self) -> None:
        self._database.write("UPDATE runtimes SET proxy_url = NULL WHERE model = ? AND proxy_url NOT NULL", self._model)

    def retract_all(self) -> None:
        """Retracts the URL of every model, and not only of this one."""
        self._database.write("UPDATE runtimes SET proxy_url = NULL WHERE proxy_url NOT NULL")

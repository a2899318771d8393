"""This module hands over what was stored while the server had no keys file.

Once there is one, no key belongs to that owner, so an admin inherits it.
"""

import structlog

from engine.store.database import Database

KEYLESS_OWNER = "local"

# The tables of usage are a record of who did the work, and keep the name.
_OWNED_TABLES = (
    "folders",
    "sessions",
    "runs",
    "samplers",
    "uploads",
    "images",
    "journal_images",
    "responses",
    "rollouts",
    "rollout_calls",
    "rollout_images",
)

log = structlog.get_logger()


def hand_over(database: Database, heir: str) -> None:
    """Gives `heir` all that the keyless owner has. It runs before anything has read who owns what."""
    tables = ("sessions", "runs", "responses", "rollouts")
    owned = (f"SELECT 1 FROM {table} WHERE owner = ? LIMIT 1" for table in tables)
    if not any(database.value(select, KEYLESS_OWNER) for select in owned):
        return

    def change_owner() -> None:
        # The update may replace a row, because both owners may have sent the same image.
        for table in _OWNED_TABLES:
            database.write(f"UPDATE OR REPLACE {table} SET owner = ? WHERE owner = ?", heir, KEYLESS_OWNER)

    database.freeing(change_owner)
    log.info("what was stored without keys belongs to the first admin", user=heir)

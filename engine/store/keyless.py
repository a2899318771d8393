"""What was stored while the server had no keys file. Once it has one, no key is that owner's, so an admin inherits."""

import structlog

from engine.store.database import Database

KEYLESS_OWNER = "local"

# The tables of usage are a record of who did the work, and keep the name.
_OWNED_TABLES = ("folders", "sessions", "runs", "samplers", "uploads", "images", "journal_images")

log = structlog.get_logger()


def hand_over(database: Database, heir: str) -> None:
    """Gives `heir` all that the keyless owner has. It runs before anything has read who owns what."""
    sessions_or_runs = "SELECT 1 FROM sessions WHERE owner = ?1 UNION ALL SELECT 1 FROM runs WHERE owner = ?1 LIMIT 1"
    if not database.value(sessions_or_runs, KEYLESS_OWNER):
        return

    def change_owner() -> None:
        for table in _OWNED_TABLES:  # REPLACE, because both may have sent the same image
            database.write(f"UPDATE OR REPLACE {table} SET owner = ? WHERE owner = ?", heir, KEYLESS_OWNER)

    database.freeing(change_owner)
    log.info("what was stored without keys belongs to the first admin", user=heir)

"""This module hands over what was stored while the server had no keys file.

Once there is one, no key belongs to that owner, so an admin inherits it.
"""

import structlog

from engine.store.database import Database
from engine.store.sessions import direct_session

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
    keyless_session = direct_session(KEYLESS_OWNER)
    owned = (f"SELECT 1 FROM {table} WHERE owner = ? LIMIT 1" for table in tables)
    # A rollout's sampling records outlive it, and name their owner through a session that has no row.
    has_records = database.value("SELECT 1 FROM sampling_records WHERE session_id = ? LIMIT 1", keyless_session)
    if not (has_records or any(database.value(select, KEYLESS_OWNER) for select in owned)):
        return

    def change_owner() -> None:
        # The update may replace a row, because both owners may have sent the same image.
        for table in _OWNED_TABLES:
            database.write(f"UPDATE OR REPLACE {table} SET owner = ? WHERE owner = ?", heir, KEYLESS_OWNER)
        database.write(
            "UPDATE sampling_records SET session_id = ? WHERE session_id = ?", direct_session(heir), keyless_session
        )

    database.freeing(change_owner)
    log.info("what was stored without keys belongs to the first admin", user=heir)

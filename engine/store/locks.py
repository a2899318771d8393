"""Processes share a data folder by locking these empty files."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from engine.store.permissions import open_private

OPENING_LOCK = "opening.lock"
SERVER_LOCK = "server.lock"
# Guests, which are the commands that use the folder beside a server, share this lock.
GUEST_LOCK = "guest.lock"
# Backups share this lock, and a server holds it alone to check that it may remove folders.
BACKUP_LOCK = "backup.lock"

# This mode takes a lock exclusively, and fails at once if anybody else holds it.
ALONE = fcntl.LOCK_EX | fcntl.LOCK_NB


def lock(stack: ExitStack, path: Path, mode: int) -> bool:
    """Takes a lock until `stack` closes, and returns whether it got it.

    The system drops the lock with the process, however that ends.
    """
    try:
        descriptor = open_private(str(path), os.O_WRONLY | os.O_CREAT)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        return False
    return True

"""The empty files by which processes share a data folder."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from engine.store.permissions import open_private

OPENING_LOCK = "opening.lock"
SERVER_LOCK = "server.lock"
GUEST_LOCK = "guest.lock"  # shared by the commands that use the folder beside a server
BACKUP_LOCK = "backup.lock"  # shared by backups, and held alone while folders are removed

ALONE = fcntl.LOCK_EX | fcntl.LOCK_NB


def lock(stack: ExitStack, path: Path, mode: int) -> bool:
    """The system drops the lock with the process, however that ends."""
    try:
        descriptor = open_private(str(path), os.O_WRONLY | os.O_CREAT)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        return False
    return True

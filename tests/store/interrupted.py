"""`python -m tests.store.interrupted HOW DATA_DIR INTO` opens copies of a data folder, each interrupted a step later.

The copies are `INTO/0`, `INTO/1` and so on, up to the first that opens undisturbed. Prints how each process ended.
"""

import json
import os
import resource
import shutil
import signal
import sqlite3
import sys
from itertools import count
from pathlib import Path

from engine.records.errors import StartupError
from engine.store import Store

REFUSED = 3
_STEP_BYTES = 4000  # under a page, so that no page is passed over and most writes are torn


def kill_before_statement(point):
    statements, connect = count(), sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda _: next(statements) == point and os.kill(os.getpid(), signal.SIGKILL))
        return connection

    sqlite3.connect = traced


def kill_inside_write(point):
    """The system ends a process in the write that passes its limit: in the commit, or while the log is folded in."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    fail_write(point)


def fail_write(point):
    resource.setrlimit(resource.RLIMIT_FSIZE, (point * _STEP_BYTES,) * 2)


def open_interrupted(interrupt, point, data_dir):
    """Returns the exit code of a process that does so."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    interrupt(point)
    try:
        with Store.open(data_dir):
            pass
    except StartupError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(REFUSED)
    os._exit(0)


if __name__ == "__main__":
    how, data_dir, into = sys.argv[1:]
    codes = []
    while not codes or codes[-1] not in (0, 1):  # 1 is a bug
        copy = shutil.copytree(data_dir, Path(into, str(len(codes))))
        codes.append(open_interrupted(globals()[how], len(codes), copy))
    print(json.dumps(codes))

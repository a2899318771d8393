"""Ends a child process with its parent. This is the child's side of `engine.records.launch`."""

import subprocess
import sys
from typing import TypeVar

from pydantic import BaseModel

from engine.records.launch import Launched

Request = TypeVar("Request", bound=BaseModel)

# The watchdog sends SIGTERM first, so that shared memory and temporary files get cleaned up.
_WATCHDOG = "trap '' TERM; cat; kill -s TERM 0; sleep 5; kill -s KILL 0"


def read_request(kind: type[Request]) -> Request:
    """Returns the request on stdin, and arranges for the whole process group to end when stdin closes.

    A separate process sees to that, because Ray kills a dead actor's children outright, but not their children.
    """
    request = kind.model_validate_json(sys.stdin.readline())
    subprocess.Popen(["sh", "-c", _WATCHDOG], stdout=subprocess.DEVNULL)
    return request


def answer(launched: Launched) -> None:
    print(launched.model_dump_json(), flush=True)

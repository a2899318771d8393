"""The entry point of a worker process. `records/launch.py` says how it is started.

Any bug ends the process, and the server recovers by starting another.
"""

import gc
import os
import sys
import threading
from typing import NoReturn

import structlog

from engine.records.errors import StartupError
from engine.records.launch import Launch, Launched
from engine.system.heartbeat import heartbeat
from engine.system.logs import adopt_loggers, configure_logs
from engine.worker.process.environment import configure_libraries

log = structlog.get_logger()


def main() -> NoReturn:
    # Only `Launched` and heartbeats may reach stdout, whatever a library prints.
    stdout = os.dup(1)
    os.dup2(2, 1)
    heartbeat.connect(stdout)
    has_answered = threading.Event()

    def answer(launched: Launched) -> None:
        os.write(stdout, f"{launched.model_dump_json()}\n".encode())
        has_answered.set()

    launch = Launch.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, name="parent", daemon=True).start()
    threading.excepthook = lambda crash: _crash(crash.exc_value)
    configure_logs(launch.logs, epoch=launch.epoch, rank=launch.rank)
    configure_libraries(launch)
    # Garbage collection would take a fifth of the time to import, so it is off until `serve` turns it on.
    gc.disable()
    try:
        # This import comes late because it imports torch, which reads the environment.
        from engine.worker.process.serving import serve

        adopt_loggers("transformers", "huggingface_hub")
        serve(launch, lambda url: answer(Launched(url=url)))
    except BaseException as error:
        if has_answered.is_set():
            _crash(error)
        if not isinstance(error, StartupError | OSError):
            log.exception("the worker could not start")
        reason = " ".join(str(error).split())
        if not isinstance(error, StartupError):
            reason = f"{launch.settings.base_model} could not be loaded: {type(error).__name__}: {reason}"
        answer(Launched(error=reason))
        os._exit(1)


def _exit_with_parent() -> NoReturn:
    """Ends the process when its standard input closes, which happens when its parent ends."""
    while os.read(0, 4096):
        pass
    os._exit(0)


def _crash(error: BaseException | None) -> NoReturn:
    log.error("the worker crashed", exc_info=error)
    # Unlike `sys.exit`, this does not wait for other threads.
    os._exit(1)


main()

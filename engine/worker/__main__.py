"""The worker process: `records/launch.py` says how it is started. Any bug ends it, and the server recovers."""

import gc
import os
import sys
import threading
import traceback
from typing import NoReturn, TextIO

import structlog
from platformdirs import user_cache_path

from engine.records.errors import StartupError
from engine.records.launch import Launch, Launched


def main() -> NoReturn:
    # Only `Launched` may reach stdout, whatever a library prints.
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    launch = Launch.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, name="parent", daemon=True).start()
    threading.excepthook = lambda crash: _crash(crash.exc_value)
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    structlog.contextvars.bind_contextvars(epoch=launch.epoch, rank=launch.rank)
    _configure_libraries(launch)
    gc.disable()  # until `serve`: collecting takes a fifth of the time to import
    try:
        from engine.worker.process.serving import serve  # imports torch, which reads the environment

        serve(launch, lambda url: _say(report, Launched(url=url)))
    except BaseException as error:
        if report.closed:
            _crash(error)
        if not isinstance(error, StartupError | OSError):
            traceback.print_exception(error)
        reason = " ".join(str(error).split())
        if not isinstance(error, StartupError):
            reason = f"{launch.settings.base_model} could not be loaded: {type(error).__name__}: {reason}"
        _say(report, Launched(error=reason))
        os._exit(1)


def _configure_libraries(launch: Launch) -> None:
    cache = launch.settings.compile_cache_dir or user_cache_path("warmloop")
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # On a CPU that the server and clients share, threads that spin for long make every small operation crawl.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Slots and passes of all sizes would fragment fixed segments.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _say(report: TextIO, launched: Launched) -> None:
    with report:
        print(launched.model_dump_json(), file=report)


def _exit_with_parent() -> NoReturn:
    while os.read(0, 4096):
        pass
    os._exit(0)


def _crash(error: BaseException | None) -> NoReturn:
    traceback.print_exception(error)
    os._exit(1)  # without waiting for other threads


main()

"""Sets up logging, so that lines look the same from the server, its workers and the libraries that they use."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
from structlog.typing import EventDict, Processor

from engine.records.launch import LogStyle


class _StandardError:
    """A stream to stderr that drops what it cannot write, so that a full disk or closed terminal stops nothing."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            # Each line is one write, because several processes share the stream.
            os.write(2, line.encode(errors="backslashreplace"))

    def flush(self) -> None:
        pass


def configure_logs(style: LogStyle, **context: object) -> None:
    """Sends this process's logs and warnings to stderr in the given style, with `context` on every line."""
    processors = _configure_structlog(style, context)
    structlog.configure(cache_logger_on_first_use=True)
    libraries = logging.StreamHandler(_StandardError())
    formatter = structlog.stdlib.ProcessorFormatter
    libraries.setFormatter(
        formatter(processors=[structlog.stdlib.add_logger_name, formatter.remove_processors_meta, *processors])
    )
    logging.basicConfig(level=logging.WARNING, handlers=[libraries], force=True)
    warnings.formatwarning = lambda message, category, *_, **__: f"{category.__name__}: {message}"
    logging.captureWarnings(True)


@contextmanager
def embedded_logs(style: LogStyle) -> Iterator[None]:
    """Sends our logs to stderr during the block, in somebody else's program, unless that has set structlog up itself.

    By default structlog would print every level on standard output, among the program's own results.
    """
    if structlog.is_configured():
        yield
        return
    _configure_structlog(style, {})
    try:
        yield
    finally:
        structlog.reset_defaults()


def adopt_loggers(*libraries: str) -> None:
    """Routes these libraries' logs through ours. Call it after importing them, when they add their own handlers."""
    for name in libraries:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True


def _configure_structlog(style: LogStyle, context: dict[str, object]) -> list[Processor]:
    """Sends structlog's lines to stderr, and returns the processors that render them."""

    def add_context(_logger: object, _method: str, line: EventDict) -> EventDict:
        return {**line, **context}

    text = style.format == "text"
    processors: list[Processor] = [
        add_context,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if text else "iso", utc=not text),
        # Tracebacks are rendered here, because the console's own show local variables, which can hold keys.
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            sort_keys=False,
            pad_event_to=18,
            pad_level=False,
            exception_formatter=structlog.dev.plain_traceback,
        )
        if text
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(style.level),
        logger_factory=structlog.WriteLoggerFactory(_StandardError()),  # type: ignore[arg-type]
    )
    return processors

"""How log lines look: the same from the server, from its workers and from the libraries that they use."""

import logging
import os
import sys
import warnings
from contextlib import suppress

import structlog
from structlog.typing import EventDict, Processor

from engine.records.launch import LogStyle


class _StandardError:
    """A line that cannot be written, to a full disk or a closed terminal, is dropped, and the work goes on."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, line.encode(errors="backslashreplace"))  # whole, since several processes share the stream

    def flush(self) -> None:
        pass


def configure_logs(style: LogStyle, **context: object) -> None:
    """`context` goes on every line of this process."""

    def add_context(_logger: object, _method: str, line: EventDict) -> EventDict:
        return {**line, **context}

    text, stream = style.format == "text", _StandardError()
    processors: list[Processor] = [
        add_context,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if text else "iso", utc=not text),
        # Rendered here, since the console's own tracebacks show local variables, and those can hold keys.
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
        logger_factory=structlog.WriteLoggerFactory(stream),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler(stream)
    formatter = structlog.stdlib.ProcessorFormatter
    libraries.setFormatter(
        formatter(processors=[structlog.stdlib.add_logger_name, formatter.remove_processors_meta, *processors])
    )
    logging.basicConfig(level=logging.WARNING, handlers=[libraries], force=True)
    warnings.formatwarning = lambda message, category, *_, **__: f"{category.__name__}: {message}"
    logging.captureWarnings(True)


def adopt_loggers(*libraries: str) -> None:
    """For those that, once imported, write through handlers of their own."""
    for name in libraries:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True

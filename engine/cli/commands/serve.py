"""`warmloop serve` runs the service behind an HTTP server, and turns signals into lifecycle events."""

import argparse
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from uvicorn.loops.auto import auto_loop_factory

from engine.api.app import create_app
from engine.api.common.keys import Keys
from engine.api.common.local_only import LocalOnly
from engine.api.common.services import Services
from engine.cli.flags import add_settings, config_from
from engine.cli.http_server import HttpServer, listen, url_of
from engine.cli.welcome import welcome
from engine.config import Config
from engine.service import Service, open_service, ungrouped
from engine.system.logs import configure_logs
from statemachine import Shutdown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A flag wins over a variable such as WARMLOOP_BASE_MODEL, which wins over the --config file."
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    configure_logs(config.logs)
    keys = Keys(config.api_keys_file)
    # Threads render templates and check large batches. By default, the event loop would wait up to 5 ms for the
    # interpreter lock after each of its system calls.
    sys.setswitchinterval(0.0005)
    with listen(config) as listener, ungrouped():
        anyio.run(_serve, config, keys, listener, backend_options={"loop_factory": auto_loop_factory()})


async def _serve(config: Config, keys: Keys, listener: socket.socket) -> None:
    async with _following_edits(keys), open_service(config, keys.allowance, keys.heir) as service:
        services = Services(
            settings=config,
            session_timeout_s=config.session_timeout,
            store=service.store,
            scheduler=service.scheduler,
            models=service.models,
        )
        app = create_app(services, keys)
        server = HttpServer(app if config.api_keys_file else LocalOnly(app, config.host))
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with anyio.create_task_group() as serving:
                serving.start_soon(server.serve, [listener])
                try:
                    async with anyio.create_task_group() as greeting:
                        greeting.start_soon(welcome, config, service, url_of(listener))
                        received = await anext(signals)
                        greeting.cancel_scope.cancel()
                    await _drain(service, received, signals)
                finally:
                    await server.hang_up()


@asynccontextmanager
async def _following_edits(keys: Keys) -> AsyncIterator[None]:
    """Keeps the keys up to date while the block runs, after each edit of the file and at each SIGHUP."""

    async def reload_at_each(hangups: AsyncIterator[signal.Signals]) -> None:
        async for _ in hangups:
            await keys.reload()

    with anyio.open_signal_receiver(signal.SIGHUP) as hangups:
        async with anyio.create_task_group() as following:
            following.start_soon(keys.watch)
            following.start_soon(reload_at_each, hangups)
            yield
            following.cancel_scope.cancel()


async def _drain(service: Service, received: signal.Signals, signals: AsyncIterator[signal.Signals]) -> None:
    """Shuts the models down in order, unless a second signal ends the process first."""

    async def leave_at_the_next_signal() -> None:
        again = await anext(signals)
        print("Stopping at once. The journal keeps what was not saved.", file=sys.stderr)
        signal.signal(again, signal.SIG_DFL)
        signal.raise_signal(again)

    async with anyio.create_task_group() as impatience:
        impatience.start_soon(leave_at_the_next_signal)
        await service.models.submit_to_all(Shutdown(cause=received.name))
        impatience.cancel_scope.cancel()

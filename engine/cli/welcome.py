"""Tells the person who started `warmloop serve` how loading is going, and then how to connect."""

import shlex
import time
from contextlib import suppress

import anyio
import structlog

from engine.config import Config
from engine.lifecycle.models import ServedModel
from engine.records.errors import ConflictError, ServerError, StartupError
from engine.service import Service
from statemachine import Prewarm

_PROGRESS_EVERY_S = 5

log = structlog.get_logger()


async def welcome(config: Config, service: Service, url: str) -> None:
    """Waits for the prewarmed models, and prints how to connect. Raises `StartupError` if one cannot load."""
    prewarmed = [model for model in service.models if model.lifecycle.prewarms_at_start]
    async with anyio.create_task_group() as loading:
        for model in prewarmed:
            loading.start_soon(_wait_until_warm, model)
    names = [model.info.name for model in service.models]
    article = "the" if len(names) == 1 else "a"
    note = f" (the first request loads {article} model)" if len(prewarmed) < len(names) else ""
    key = "YOUR_KEY" if config.api_keys_file else "tml-local"
    print(
        f"\nwarmloop is serving {', '.join(names)} at {url}{note}\n\n"
        f"  export TINKER_BASE_URL={shlex.quote(url)}\n"
        f"  export TINKER_API_KEY={key}\n\n"
        f"  tinker.ServiceClient().create_lora_training_client(base_model={names[0]!r})\n",
        flush=True,
    )


async def _wait_until_warm(model: ServedModel) -> None:
    async with anyio.create_task_group() as progress:
        progress.start_soon(_show_progress, model.info.source)
        try:
            # An admin may unload the model in the meantime.
            with suppress(ConflictError):
                await model.lifecycle.submit(Prewarm(cause="the welcome waits for the model"))
        except ServerError as error:
            raise StartupError(str(error)) from None
        progress.cancel_scope.cancel()


async def _show_progress(source: str) -> None:
    """Logs progress in whole lines, since the worker draws the download's own bars on the same terminal."""
    started = time.monotonic()
    log.info("loading; a model that is not cached is downloaded first", model=source)
    while True:
        await anyio.sleep(_PROGRESS_EVERY_S)
        log.info("still loading", so_far_s=round(time.monotonic() - started))

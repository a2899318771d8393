"""Checks that vLLM applies adapters. If it knows a model's modules by other names, it silently ignores them."""

from pathlib import Path

import numpy as np
import structlog

from engine.records.errors import ServerError, StartupError
from engine.records.sampling import Sample, SamplingParams
from engine.records.weights import AdapterSpec, Version
from engine.runtime.vllm.client import VllmClient
from engine.runtime.vllm.command import BASE_MODEL_NAME
from engine.runtime.vllm.registry import Registry
from engine.runtime.vllm.staging import write_adapter

log = structlog.get_logger()

_NAME = "probe"
# The probe's adapter must change some logprob by this much.
_LEAST_CHANGE = 0.01


async def check_adapters_apply(client: VllmClient, registry: Registry, folder: Path) -> None:
    """Registers an adapter as a tenant's would be, and raises `StartupError` if it has no effect."""
    write_adapter(folder, value=50)
    params = SamplingParams(max_tokens=4, seed=0, temperature=0, stop_at_eos=False)
    sample = Sample(_NAME, None, np.arange(10, 18, dtype=np.int32), params)

    async def logprobs(model: str) -> np.ndarray:
        return (await client.complete(sample, model, "", lambda _: None)).completions[0].logprobs

    try:
        async with registry.use(Version(_NAME, AdapterSpec(1, 0), str(folder)), _NAME) as name:
            change = np.abs(await logprobs(name) - await logprobs(BASE_MODEL_NAME)).max()
    except ServerError as error:  # A model may have no such module. A vLLM that says so is not ignoring it.
        log.warning("it could not be checked that vLLM applies adapters", reason=str(error))
        return
    finally:
        await registry.detach(_NAME)
    if change < _LEAST_CHANGE:
        raise StartupError(
            "this vLLM loads adapters for this model but does not apply them, so every sample would come from the "
            "base model: upgrade vLLM, or pass --sampler builtin"
        )

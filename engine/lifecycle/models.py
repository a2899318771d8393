"""The base models of one server, each with its own lanes and state machine, and the look-up of them by name."""

import asyncio
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from engine.lifecycle.lifecycle import Lifecycle
from engine.records.errors import UserError
from engine.records.launch import ModelInfo
from engine.scheduling import ClosedTenant, ModelLanes
from engine.scheduling.intake.compatibility import by_stored_name
from statemachine import Delete, Shutdown, Unload

# Hosted Tinker adds this suffix to a model's name for a longer context.
_CONTEXT_SUFFIX = re.compile(r":peft:\d+$")

_quote = reprlib.Repr()
_quote.maxstring = 300


@dataclass(frozen=True)
class ServedModel:
    info: ModelInfo
    lanes: ModelLanes
    lifecycle: Lifecycle
    max_lora_rank: int


class ServedModels:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self.first = models[0]
        self._by_stored_name = by_stored_name([(model.info, model) for model in models])
        self._by_name = self._by_stored_name | {name: model for model in models for name in model.info.further_names}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def named(self, name: str | None) -> ServedModel:
        """Returns the model that a client means by this name, or the first model for None. Raises `UserError`."""
        if name is None:
            return self.first
        if model := self._by_name.get(name) or self._by_name.get(_CONTEXT_SUFFIX.sub("", name)):
            return model
        names = ", ".join(repr(model.info.name) for model in self)
        served = f"base models are {names}" if len(self) > 1 else f"base model is {names}"
        raise UserError(f"the model {_quote.repr(name)} is not served here; this server's {served}")

    def of(self, base_model: str) -> ServedModel:
        """Returns the model of a stored run, sampler or checkpoint.

        If that model is not served, it returns the first one, whose lanes then refuse the request.
        """
        return self._by_stored_name.get(base_model, self.first)

    async def delete(self, tenants: Iterable[ClosedTenant], cause: str = "") -> None:
        for tenant in tenants:
            await self.of(tenant.base_model).lifecycle.submit(Delete(tenant.id, cause=cause))

    async def submit_to_all(self, request: Unload | Shutdown) -> None:
        """Submits a request to all models at once, so that none waits for another's drain or takes its room."""
        await asyncio.gather(*(model.lifecycle.submit(request) for model in self))

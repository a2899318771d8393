"""Derives a `Config` for each base model.

An extra model inherits the server's settings, except for those that identify a model and those in its own table.
"""

from collections import Counter
from typing import Any

from pydantic import ValidationError

from engine.config import Config, suggest
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.settings import PlacementSettings

_IDENTITY: dict[str, Any] = {"served_model_name": None, "alias": [], "revision": None, "fingerprint": None}
_OF_THE_LIFECYCLE = {"prewarm_inference", "keep_runtime_warm_on_last_unload", "idle_timeout"}
_OF_THE_SERVER = {"placement", "ray_address", "version_disk_gb"}
_OWN = {*WorkerSettings.model_fields, *PlacementSettings.model_fields, *_IDENTITY, *_OF_THE_LIFECYCLE} - _OF_THE_SERVER


def model_configs(config: Config) -> list[Config]:
    """Returns the first model's settings, and then each extra model's. Raises `StartupError`."""
    configs = [config, *(_of_extra(config, extra) for extra in config.extra_model)]
    for name, count in Counter(name for each in configs for name in {each.served_name, *each.alias}).items():
        if count > 1:
            raise StartupError(f"{count} models are named {name!r}: give each its own served_model_name and aliases")
    return configs


def config_named(config: Config, name: str) -> Config:
    """Returns the settings of the model with this name or alias. Raises `StartupError`."""
    configs = model_configs(config)
    for each in configs:
        if name in (each.served_name, *each.alias):
            return each
    raise StartupError(f"these settings have no model {name!r}, only {', '.join(repr(c.served_name) for c in configs)}")


def _of_extra(config: Config, extra: str | dict[str, Any]) -> Config:
    table: dict[str, Any] = {"base_model": extra} if isinstance(extra, str) else extra
    own = {key.replace("-", "_"): value for key, value in table.items()}
    if "base_model" not in own:
        raise StartupError('an [[extra_model]] table names no model: add base_model = "..."')
    place = f"the extra model {own['base_model']!r}"
    if len(own) < len(table):
        raise StartupError(f"{place} has a setting twice: remove one spelling")
    for name in own.keys() - _OWN:
        if name in Config.model_fields:
            raise StartupError(f"{place} sets {name}, which is the whole server's: move it above the first table")
        raise StartupError(f"{place} has an unknown key {name!r}: {suggest(name, _OWN)}")
    inherited = config.model_dump(exclude_unset=True) | _IDENTITY
    inherited.update(config=None, extra_model=[])
    try:
        return Config(**inherited | own)
    except ValidationError as error:
        fault = error.errors()[0]
        raise StartupError(f"{fault['loc'][0]} of {place} is {fault['input']!r}: {fault['msg']}") from None

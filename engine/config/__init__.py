"""Joins all settings into `Config`. A flag or argument wins over a `WARMLOOP_*` variable, which wins over the file."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from engine.api.common.settings import ApiSettings
from engine.config.service import ServerSettings
from engine.lifecycle.settings import LifecycleSettings
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.settings import PlacementSettings
from engine.scheduling.settings import SchedulingSettings

ENV_PREFIX = "WARMLOOP_"

_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|“([^”]*)”)\s*""")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})")
# Each of these settings is text that holds either a name or a path.
_TEXT_PATHS = ("base_model", "vllm_executable")


class Config(
    BaseSettings, ServerSettings, WorkerSettings, LifecycleSettings, PlacementSettings, SchedulingSettings, ApiSettings
):
    """The settings of `warmloop serve` and `Engine`, each named as its flag is, with underscores."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _add_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not (path := given.get("config")):
            return given
        return _read_file(Path(_expand_path(_unquoted(str(path)))).expanduser()) | given

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Unquotes, splits and expands a value as a shell would have.

        No shell has seen a value that comes from a config file, a unit file or `docker --env-file`.
        """
        name = info.field_name or ""
        annotation = cls.model_fields[name].annotation
        kinds = get_args(annotation) or (annotation,)
        if get_origin(annotation) is list:
            return [item for each in (value if isinstance(value, list | tuple) else [value]) for item in _items(each)]
        if not isinstance(value, str):
            return value
        value = _unquoted(value)
        # Flags, variables and TOML have no null, so the word `none` stands for it.
        if type(None) in kinds and value.lower() == "none":
            return None
        return _expand_path(value) if Path in kinds or name in _TEXT_PATHS else value

    @field_validator("*")
    @classmethod
    def _absolute(cls, value: Any) -> Any:
        """Makes a path absolute, because workers may run in another directory."""
        return value.expanduser().absolute() if isinstance(value, Path) else value

    @property
    def served_name(self) -> str:
        """The name that clients give the model."""
        return self.served_model_name or self.base_model

    @property
    def given_sequence_length(self) -> int | None:
        """`max_sequence_length` if the operator set it, and otherwise None."""
        return self.max_sequence_length if "max_sequence_length" in self.model_fields_set else None


GROUPS: tuple[type[BaseModel], ...] = Config.__bases__[1:]


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a hint for a misspelt setting."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"did you mean {close[0]}?" if close else "`warmloop serve --help` lists the settings"


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex or 0] if quoted else text


def _items(value: Any) -> list[Any]:
    """Returns the items of a list setting's value.

    A variable cannot be repeated, so text may separate several items with commas. A path that exists is never split.
    """
    if not isinstance(value, str) or os.path.exists(value):
        return [value]
    listed = value.strip() if re.search(r"""["'”]\s*,""", value) else _unquoted(value).strip()
    listed = listed[1:-1] if listed.startswith("[") and listed.endswith("]") else listed
    items = [_unquoted(item).strip() for item in listed.split(",")]
    return [item for item in items if item and item.lower() != "none"]


def _expand_path(text: str) -> str:
    """Returns a path with its environment variables expanded, unless it exists just as it is written."""
    text = text.strip()
    if os.path.exists(text):
        return text
    for variable in _VARIABLE.finditer(text):
        if not os.environ.get(variable[1] or variable[2]):
            raise ValueError(f"{variable[0]} is not set in the server's environment")
    if not text or text[0] in "\"'“" or text[-1] in "\"'”":
        raise ValueError("it has a stray quote" if text else "it is empty")
    return os.path.expandvars(text)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"the config file {path} cannot be read ({error.strerror}): check --config") from None
    except UnicodeDecodeError:
        raise StartupError(f"the config file {path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f'the config file {path} is not valid TOML: {error}; write name = "value"') from None

    known = Config.model_fields.keys() - {"config"}
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            way_out = f"write [[{key}]] above each model" if name == "extra_model" else "put settings at the top level"
            raise StartupError(f"the config file {path} has a table [{key}]: {way_out}")
        if name not in known:
            raise StartupError(f"the config file {path} has an unknown key {key!r}: {suggest(name, known)}")
        if name in settings:
            raise StartupError(f"the config file {path} sets {name} twice: remove one spelling")
        settings[name] = value
    return settings

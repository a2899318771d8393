"""Turns settings into flags, and the flags that were given into a `Config`."""

import argparse
import difflib
import os
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from engine.config import ENV_PREFIX, GROUPS, Config
from engine.records.errors import StartupError

_PLACEHOLDERS = {"int": "N", "float": "NUMBER", "Path": "PATH", "str": "TEXT"}


def add_settings(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Adds a flag for every setting, or for those in `only` and `--config`."""
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for name, field in group.model_fields.items():
            if only is not None and name not in (*only, "config"):
                continue
            default = shown_default(field)
            text = f"{field.description} [{default}]" if default else field.description or ""
            action = "append" if get_origin(field.annotation) is list else "store"
            argument = section.add_argument(
                flag(name),
                action=argparse.BooleanOptionalAction if field.annotation is bool else action,
                default=argparse.SUPPRESS,
                help=text.replace("%", "%%"),
            )
            argument.metavar = placeholder(field)


def config_from(arguments: argparse.Namespace) -> Config:
    """Returns the settings from flags, variables and the config file. An error names where the wrong value is from."""
    _refuse_misspelt_variables()
    given = {name: value for name, value in vars(arguments).items() if name in Config.model_fields}
    try:
        return Config(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise StartupError(fault["msg"].removeprefix("Value error, ")) from None
        name = str(fault["loc"][0])
        origin = variable(name) if os.environ.get(variable(name)) else f"{name} in the config file"
        raise StartupError(f"{flag(name) if name in given else origin} is {fault['input']!r}: {fault['msg']}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def placeholder(field: FieldInfo) -> str | None:
    """Returns the word that stands for a setting's value in `--help`."""
    kind: Any = (*get_args(field.annotation), field.annotation)[0]
    if get_origin(field.annotation) is list:
        return "N,..." if kind is int else "TEXT"
    for choices in (field.annotation, kind):
        if get_origin(choices) is Literal:
            return "|".join(get_args(choices))
    return _PLACEHOLDERS.get(kind.__name__)


def shown_default(field: FieldInfo) -> str:
    if field.annotation is bool:
        return "on" if field.default else "off"
    return "" if field.default_factory or field.default is None else str(field.default)


def _refuse_misspelt_variables() -> None:
    """Refuses variables that are close to a setting's name. Scripts may keep others of their own under the prefix."""
    for name in os.environ:
        setting = name.removeprefix(ENV_PREFIX).lower()
        if name.startswith(ENV_PREFIX) and setting not in Config.model_fields:
            for close in difflib.get_close_matches(setting, Config.model_fields, n=1, cutoff=0.88):
                raise StartupError(f"{name} is not a setting: did you mean {variable(close)}?")

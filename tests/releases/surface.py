"""Prints the public surface of the warmloop that it imports, one line for each thing that a program may rely on."""

import inspect
import re
from importlib import import_module
from keyword import iskeyword
from types import SimpleNamespace

from fastapi.routing import iter_route_contexts

import statemachine
from engine import Config, Engine
from engine.api.app import create_app
from engine.api.common.keys import Keys
from engine.api.common.settings import ApiSettings
from engine.bench.presets import MEASUREMENT_NAMES
from engine.cli import COMMANDS
from engine.cli.parser import Parser
from engine.records import errors


def describe_calls(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        print("argument", name, parameter.name, place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "")


for route in iter_route_contexts(create_app(SimpleNamespace(settings=ApiSettings()), Keys(None)).routes):
    for method in route.methods:
        print("route", method, re.sub(r"\{.*?\}", "{}", route.path))

for command in COMMANDS:
    parser = Parser()
    import_module(f"engine.cli.{command}{'_' * iskeyword(command)}").add_arguments(parser)
    for flag, action in parser._option_string_actions.items():
        for choice in ("", *(MEASUREMENT_NAMES if flag == "--only" else action.choices or ())):
            print("flag", command, flag, choice)

for name in Config.model_fields:
    print("setting", name)

for name, member in inspect.getmembers(Engine):
    if not name.startswith("_"):
        print("member", name)
        if inspect.isfunction(member):
            describe_calls(name, member)

for name in statemachine.__all__:
    exported = getattr(statemachine, name)
    if hasattr(exported, "__members__"):
        print(*(f"value {name} {member}" for member in exported.__members__), sep="\n")
    else:
        describe_calls(name, exported)

for name, error in inspect.getmembers(errors, inspect.isclass):
    for base in error.__mro__ if issubclass(error, Exception) else ():
        print("error", name, base.__name__)

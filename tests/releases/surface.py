"""Prints the public surface of the warmloop that it imports, one line for each thing that a program may rely on."""

import inspect
import re
from importlib import import_module
from keyword import iskeyword
from pathlib import Path
from types import SimpleNamespace

from fastapi.routing import iter_route_contexts

import engine
import statemachine
from engine import Config, Engine
from engine.api.app import Keys, create_app
from engine.bench.presets import MEASUREMENT_NAMES
from engine.cli import COMMANDS
from engine.cli.parser import Parser
from engine.records import errors
from statemachine.table import TABLE


def describe_calls(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        print("argument", name, parameter.name, place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "")


def describe_command(command, parser):
    print("command", command)
    for flag, action in parser._option_string_actions.items():
        for choice in ("", *(MEASUREMENT_NAMES if flag == "--only" else action.choices or ())):
            print("flag", command, flag, choice)
    for place, action in enumerate(parser._get_positional_actions()):
        for choice in ("", *(action.choices or ())):
            print("operand", command, place, choice)
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                describe_command(f"{command} {name}", subparser)


for route in iter_route_contexts(create_app(SimpleNamespace(settings=Config()), Keys(None)).routes):
    for method in route.methods:
        print("route", method, re.sub(r"\{.*?\}", "{}", route.path))

# Up to 0.2, the commands' modules lie in `engine.cli` itself.
package = "engine.cli.commands" if (Path(engine.__file__).parent / "cli" / "commands").is_dir() else "engine.cli"
for command in COMMANDS:
    parser = Parser()
    import_module(f"{package}.{command}{'_' * iskeyword(command)}").add_arguments(parser)
    describe_command(command, parser)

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

# The status and the log name each transition's event.
for row in TABLE:
    print(*(f"event {trigger}" for trigger in row.triggers), sep="\n")

for name, error in inspect.getmembers(errors, inspect.isclass):
    for base in error.__mro__ if issubclass(error, Exception) else ():
        print("error", name, base.__name__)

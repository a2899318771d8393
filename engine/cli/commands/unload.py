"""`warmloop unload` has a running server free its workers, and returns once the runtime is released."""

import argparse
import json

from engine.cli import remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_model_arguments(parser, "all")


def run(arguments: argparse.Namespace) -> None:
    runtime = remote.ask(arguments, "POST", "runtime/unload", params=remote.given(model=arguments.model))
    print(json.dumps(runtime) if arguments.json else remote.describe_models(runtime))

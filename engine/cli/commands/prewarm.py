"""`warmloop prewarm` has a running server load a model, and returns once its runtime is up."""

import argparse
import json

from engine.cli import remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_model_arguments(parser, "the first")


def run(arguments: argparse.Namespace) -> None:
    runtime = remote.ask(arguments, "POST", "runtime/prewarm", params=remote.given(model=arguments.model))
    print(json.dumps(runtime) if arguments.json else remote.describe_models(runtime))

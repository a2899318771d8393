"""The `warmloop` command, with simulated workers in place of the real ones and with one more flag."""

import argparse
import os
import runpy
import sys

from engine.bench.simulation import LINK_SPEED_VARIABLE
from engine.runtime import runtime


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--link-speed", type=float)
    own, sys.argv[1:] = parser.parse_known_args()
    if own.link_speed is not None and not own.link_speed > 0:
        parser.error(f"--link-speed is {own.link_speed}, but must be a positive number of GB a second")
    os.environ[LINK_SPEED_VARIABLE] = str(own.link_speed or "")
    runtime.WORKER_MODULE = "engine.bench.simulation.worker"
    runpy.run_module("engine.cli", run_name="__main__")


if __name__ == "__main__":
    main()

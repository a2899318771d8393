"""The `warmloop` command. After a SIGUSR1, it kills itself between storing a rollout's next call and answering it."""

import runpy
import signal

from engine.api.rollouts.recording import Recorder

run = Recorder.run


async def run_and_die(*arguments):
    await run(*arguments)
    signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: setattr(Recorder, "run", run_and_die))
    runpy.run_module("engine.cli", run_name="__main__")

"""The entry point of a simulated worker: it puts the stand-ins in place, and then starts the real worker."""

import os
import runpy
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from engine.bench.simulation import LINK_SPEED_VARIABLE, passes
from engine.bench.simulation.device import SimulatedDevice
from engine.bench.simulation.link import SimulatedLink
from engine.bench.simulation.model import SimulatedModel
from engine.records.launch import Launch
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.planner import MOST_SEQUENCES, make_plan
from engine.worker.worker import Worker


class SimulatedWorker(Worker):
    model: SimulatedModel

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.sampler.mixes_passes = True
        gb_a_second = os.environ.get(LINK_SPEED_VARIABLE)
        SimulatedLink(self.model, 1e9 * float(gb_a_second) if gb_a_second else None).install()


def _plan_as_on_an_h100(*arguments: Any) -> MemoryPlan:
    return replace(make_plan(*arguments), max_sequences=MOST_SEQUENCES, decode_steps=2, async_decode=True)


_STAND_INS = {
    "engine.worker.process.serving.Worker": SimulatedWorker,
    "engine.worker.worker.Device": SimulatedDevice,
    "engine.worker.worker.Model": SimulatedModel,
    "engine.worker.worker.make_plan": _plan_as_on_an_h100,
    "engine.worker.sampling.model_runner.EagerHead": passes.SimulatedHead,
    "engine.worker.training.passes.forward_backward": passes.forward_backward,
    "engine.worker.training.passes.forward_backward_by_parts": passes.forward_backward_by_parts,
    "engine.worker.training.lanes.least_tokens": SimulatedModel.least_tokens,
    # Made-up results would fail the check, and there are no kernels to warm up.
    "engine.worker.worker.self_check": lambda *_: None,
    "engine.worker.process.serving.warm_up": lambda _: None,
    # A worker on a GPU does not watch the machine's cores.
    "engine.worker.process.serving._shares_cores": lambda _: False,
}


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    for target, stand_in in _STAND_INS.items():
        patch(target, stand_in).start()
    runpy.run_module("engine.worker")


if __name__ == "__main__":
    main()

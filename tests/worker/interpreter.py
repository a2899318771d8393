"""The GPU's path on a CPU: kernels in Triton's interpreter, and a stand-in for CUDA graphs.

Like a graph, the stand-in runs what it was given at capture, so it learns of a batch only through the static tables.
"""

import pytest
import torch

from engine.worker import device, worker
from engine.worker.model import graphs
from tests.worker.harness import Rig

ON_GPU = torch.cuda.is_available()


class _Interpreted(device.Device):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.has_kernels = self.has_graphs = True


def _record(run, d_hidden, pool, warms):
    outputs = []

    def forward():
        outputs[:] = [run()]
        return outputs[0].detach()

    return graphs.Recorded(forward, lambda: outputs.pop().backward(d_hidden))


def kernel_rig(model, folder, checks=False, **settings):
    """On a GPU if there is one. The start-up check takes the interpreter several seconds, so it is a choice."""
    if ON_GPU:
        rig = Rig(model, folder, device="cuda", memory_fraction=0.05, **settings)
        torch.cuda.set_per_process_memory_fraction(1.0)  # the oracle shares this process
        return rig
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Device", _Interpreted)
        patch.setattr(graphs, "record", _record)
        patch.setattr(graphs, "new_pool", lambda: None)
        if not checks:
            patch.setattr(worker, "self_check", lambda *_: None)
        return Rig(model, folder, memory_fraction=0.002, **settings)

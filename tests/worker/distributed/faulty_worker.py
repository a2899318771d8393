"""A worker that fails where a test tells it to: `faulty_worker.py FILE`, or a process that calls `prepare`.

The file holds a place and a fault, such as `send SIGKILL`, and is removed when the fault happens. Training passes are
slowed down, or else the home of a tiny model would be done before a helper had begun.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from engine.records.errors import WorkerLostError
from engine.worker import worker
from engine.worker.distributed import network
from engine.worker.distributed.network import Transfer
from engine.worker.process import serving
from engine.worker.training import sub_batches
from engine.worker.training.passes import PassResult, PassRunner
from engine.worker.weights import parcel, transfers

PASS_S = 0.03
PIECE_BYTES = 1 << 13


def fault_at(orders, place):
    """Sends this process the signal that is ordered for the place, and returns whether another fault is."""
    ordered, fault = orders.read_text().split() if orders.exists() else ("", "")
    if ordered != place:
        return False
    orders.unlink()
    if fault.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[fault])
        return False
    return True


def add_faults(orders):
    def run(self, units, *arguments, run=PassRunner.run):
        time.sleep(PASS_S)
        if fault_at(orders, "pass"):
            return [PassResult([index], None) for index in range(len(units))]
        return (yield from run(self, units, *arguments))

    def faulty(method):
        def move(self, tensors):
            if fault_at(orders, method.__name__):
                self._meet()
                del self._group
                raise WorkerLostError("the transfer broke off")
            method(self, tensors)

        return move

    PassRunner.run = run
    Transfer.send, Transfer.receive = faulty(Transfer.send), faulty(Transfer.receive)
    # Even a tiny adapter is to travel in several pieces, between replicas and between a replica's ranks.
    network.PIECE_BYTES = transfers.PIECE_BYTES = PIECE_BYTES
    parcel._PIECE_ELEMENTS = 1000
    # On a GPU, the batches of so small a model would not be worth cutting.
    sub_batches._TOKENS_ON_A_GPU = sub_batches._TOKENS_ON_A_CPU


def prepare(orders):
    """Adds the faults to a forked worker, and leaves out the start-up's trial runs, which other tests cover."""
    add_faults(orders)
    worker.self_check = serving.warm_up = lambda *_: None


if __name__ == "__main__":
    add_faults(Path(sys.argv[1]))
    runpy.run_module("engine.worker", run_name="__main__")

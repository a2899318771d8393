"""A worker that fails where a test tells it to: `faulty_worker.py FILE`.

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
from engine.worker.distributed import network
from engine.worker.distributed.network import Transfer
from engine.worker.training import sub_batches
from engine.worker.training.passes import PassResult, PassRunner
from engine.worker.weights import parcel, transfers

ORDERS = Path(sys.argv[1])
PASS_S = 0.03


def fault_at(place):
    """Sends this process the signal that is ordered for the place, and returns whether another fault is."""
    ordered, fault = ORDERS.read_text().split() if ORDERS.exists() else ("", "")
    if ordered != place:
        return False
    ORDERS.unlink()
    if fault.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[fault])
        return False
    return True


def run(self, units, *arguments, run=PassRunner.run):
    time.sleep(PASS_S)
    if fault_at("pass"):
        return [PassResult([index], None) for index in range(len(units))]
    return (yield from run(self, units, *arguments))


def faulty(method):
    def move(self, tensors):
        if fault_at(method.__name__):
            self._meet()
            del self._group
            raise WorkerLostError("the transfer broke off")
        method(self, tensors)

    return move


# Even a tiny adapter then moves between a replica's ranks in several pieces.
parcel._PIECE_ELEMENTS = 1000
PassRunner.run = run
# Even a tiny adapter is to travel in several pieces.
network.PIECE_BYTES = transfers.PIECE_BYTES = 1 << 13
# On a GPU, the batches of so small a model would not be worth cutting.
sub_batches._TOKENS_ON_A_GPU = sub_batches._TOKENS_ON_A_CPU
Transfer.send, Transfer.receive = faulty(Transfer.send), faulty(Transfer.receive)
runpy.run_module("engine.worker", run_name="__main__")

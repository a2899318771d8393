"""The worker's main loop. The leader takes calls, and hands each batch of them to the other ranks."""

import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn

import torch

from engine.records.launch import Launch
from engine.records.wire import Command
from engine.system.heartbeat import heartbeat
from engine.worker.process.connections import Listener
from engine.worker.process.cores import Cores
from engine.worker.process.warm_up import warm_up
from engine.worker.request import Request
from engine.worker.worker import Worker


def serve(launch: Launch, ready: Callable[[str | None], None]) -> NoReturn:
    """Starts the worker and serves for ever. `ready` is called with the leader's URL, or with None on other ranks."""
    gc.freeze()
    gc.enable()
    sharing = Cores().sharing if _shares_cores(launch) else nullcontext
    with sharing():
        worker = Worker(launch)
        warm_up(worker)
    # A full collection would otherwise walk torch and transformers, and stall the device for 100 ms or more.
    gc.freeze()
    # Other threads send the answers, and by default they would wait up to 5 ms for the interpreter lock.
    sys.setswitchinterval(0.0005)
    if not worker.peers.leads:
        ready(None)
        _follow(worker)
    listener = Listener(launch.host, launch.secret, worker.schedule.take_device_s)
    ready(listener.url)
    while True:
        arrivals = listener.take(wait=not worker.has_work)
        worker.peers.from_leader([(each.id, each.user, each.command) for each in arrivals])
        with sharing():
            worker.step(arrivals)
        if worker.has_turns or worker.waits_for_replica:
            heartbeat.beat()


def _shares_cores(launch: Launch) -> bool:
    """Returns whether the worker may change its number of threads as other processes take cores.

    A runtime of several ranks may not, because they must all round alike.
    """
    on_cpu = launch.settings.device == "cpu" or not torch.cuda.device_count()
    return on_cpu and sys.platform == "linux" and launch.rendezvous is None


def _follow(worker: Worker) -> NoReturn:
    """Runs the leader's commands on another rank, and drops the answers."""
    while True:
        calls: list[tuple[int, str, Command]] = worker.peers.from_leader([])
        worker.step([Request(*call, lambda _: None) for call in calls])

"""The worker's main loop. The leader takes calls, and hands each batch of them to the other ranks."""

import gc
import sys
from collections.abc import Callable
from typing import NoReturn

from engine.records.heartbeat import heartbeat
from engine.records.launch import Launch
from engine.records.wire import Command
from engine.worker.process.connections import Listener
from engine.worker.process.warm_up import warm_up
from engine.worker.request import Request
from engine.worker.worker import Worker


def serve(launch: Launch, ready: Callable[[str | None], None]) -> NoReturn:
    gc.freeze()
    gc.enable()
    worker = Worker(launch)
    warm_up(worker)
    # A full collection would otherwise walk torch and transformers, and stall the device for 100 ms or more.
    gc.freeze()
    # Answers are sent by other threads, which by default wait 5 ms for their turn.
    sys.setswitchinterval(0.0005)
    if not worker.peers.leads:
        ready(None)
        _follow(worker)
    listener = Listener(launch.host, launch.secret, worker.schedule.take_device_s)
    ready(listener.url)
    while True:
        arrivals = listener.take(wait=not worker.has_work)
        worker.peers.from_leader([(each.id, each.user, each.command) for each in arrivals])
        worker.step(arrivals)
        if worker.has_work:
            heartbeat.beat()


def _follow(worker: Worker) -> NoReturn:
    while True:
        calls: list[tuple[int, str, Command]] = worker.peers.from_leader([])
        worker.step([Request(*call, lambda _: None) for call in calls])

"""Transfers between two networks in this process: where they listen, whom they admit, and what they leave behind."""

import psutil
import pytest
import torch

from engine.records.errors import WorkerLostError
from engine.worker.distributed.network import Network, in_background
from tests.server import wait_until

HOST = "127.0.0.1"
VALUES = torch.arange(1.0, 1000.0)


def move(found, secret="secret", caller_sends=True):
    """Returns both sides of a transfer into `found`, and their errors. The called side has the given secret."""
    caller = Network(HOST, "secret").transfer()
    called = Network(HOST, secret).transfer(caller.rendezvous)
    sender, receiver = (caller, called) if caller_sends else (called, caller)
    tasks = [lambda: sender.send([VALUES]), lambda: receiver.receive([found])]
    return (caller, called), [each.exception() for each in [in_background("a test", task) for task in tasks]]


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_a_transfer_listens_only_on_the_workers_address_and_only_while_it_lasts():
    before, found = listening(), torch.zeros_like(VALUES)
    sides, errors = move(found)

    assert errors == [None, None] and found.equal(VALUES)
    assert {address.ip for address in listening() - before} == {HOST}
    del sides
    wait_until(lambda: listening() <= before, timeout_s=10)


@pytest.mark.parametrize("caller_sends", [True, False])
def test_nothing_moves_between_sides_with_different_secrets(caller_sends):
    found = torch.zeros_like(VALUES)
    _, errors = move(found, "another", caller_sends)

    assert all(isinstance(error, WorkerLostError) for error in errors) and not found.any()


def test_transfers_leave_no_threads_or_files():
    process = psutil.Process()
    move(torch.empty_like(VALUES))
    threads, files = process.num_threads(), process.num_fds()
    for _ in range(12):
        move(torch.empty_like(VALUES))

    wait_until(lambda: process.num_threads() <= threads and process.num_fds() <= files, timeout_s=10)

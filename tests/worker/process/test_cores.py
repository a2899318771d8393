"""How many threads a worker on a CPU computes with."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from engine.worker.process import cores
from engine.worker.process.cores import Cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the process's affinity")


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


class Machine:
    """Six cores, of which the worker may use the first four."""

    def __init__(self, monkeypatch):
        self.now_s, self.own_s, self.busy_s = 0.0, 0.0, [0.0] * 6
        clock = SimpleNamespace(monotonic=lambda: self.now_s, process_time=lambda: self.own_s)
        monkeypatch.setattr(cores, "time", clock)
        monkeypatch.setattr(cores, "os", SimpleNamespace(sched_getaffinity=lambda _: {0, 1, 2, 3}))
        monkeypatch.setattr(cores, "psutil", self)

    def cpu_times(self, percpu):
        return [SimpleNamespace(user=busy_s, nice=0, system=0) for busy_s in self.busy_s]

    def run(self, seconds, others=(), own=()):
        self.now_s += seconds
        self.own_s += seconds * len(own)
        for core in (*others, *own):
            self.busy_s[core] += seconds


def test_it_leaves_the_cores_that_others_use_while_it_works_and_takes_them_back(monkeypatch):
    machine, watched = Machine(monkeypatch), Cores()

    def threads_after(seconds, **users):
        with watched.sharing():
            machine.run(seconds, **users)
        return torch.get_num_threads()

    assert threads_after(1, own=[0, 1, 2], others=[4, 5]) == 4
    machine.run(60, others=range(6))
    assert threads_after(1, own=range(4)) == 4
    assert [threads_after(0.2, own=[0, 1], others=[2, 3]) for _ in range(3)] == [4, 4, 2]
    assert threads_after(1, others=range(4)) == 1
    assert threads_after(1, own=[0]) == 4


def test_it_takes_no_more_threads_than_it_was_given(monkeypatch):
    torch.set_num_threads(2)
    machine = Machine(monkeypatch)
    with Cores().sharing():
        machine.run(1, own=[0, 1])
    assert torch.get_num_threads() == 2


def test_it_sees_a_real_program_on_its_core():
    watched = Cores()
    program = "import time\nwhile time.process_time() < 0.3: pass"
    before_s = watched._used_by_others_s()
    subprocess.run([sys.executable, "-c", program], check=True)
    assert watched._used_by_others_s() - before_s > 0.15
    assert torch.get_num_threads() == max(1, min(4, len(os.sched_getaffinity(0)) - 1))

"""Tensor parallelism, on real processes, gives the numbers of one process."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

from engine.records.base import decode
from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.weights import Version
from engine.records.wire import LENGTH, Call, Reply, frame
from tests.worker.families import save_family
from tests.worker.harness import Rig, branching, launch_for, sample, train, with_tokens

# This worker keeps one version on its device, and takes far longer to write a version than to look for one.
SLOW_TO_WRITE = """
import runpy, time
from engine.worker.memory import plan
from engine.worker.weights import checkpoints
plan.VERSION_SHARE, write = 0, checkpoints.write
checkpoints.write = lambda *arguments: time.sleep(0.5) or write(*arguments)
runpy.run_module("engine.worker", run_name="__main__")
"""


class Remote(Rig):
    def __init__(self, folder, stream):
        self.folder, self._stream = folder, stream

    def run(self, *commands, user=""):
        self._stream.write(b"".join(frame(Call(index, command, user)) for index, command in enumerate(commands)))
        self._stream.flush()
        replies = [decode(self._stream.read(*LENGTH.unpack(self._stream.read(LENGTH.size))), Reply) for _ in commands]
        return [reply.outcome for reply in sorted(replies, key=lambda reply: reply.id)]


@contextmanager
def ranks(model, folder, shards, program=("-m", "engine.worker"), **settings):
    launch = launch_for(model, folder, tensor_parallel_size=shards, micro_batch_tokens=48, **settings)
    with ExitStack() as stack:
        processes = []
        for rank in range(shards):
            command = [sys.executable, *program]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            own = {"rank": rank, "rendezvous": folder / "rendezvous", "scratch_dir": folder / f"scratch-{rank}"}
            process.stdin.write(launch.model_copy(update=own).model_dump_json().encode() + b"\n")
            process.stdin.flush()
            processes.append(process)
        launched = next(json.loads(line) for line in processes[0].stdout if line.startswith(b"{"))
        assert launched["error"] is None
        peer = stack.enter_context(socket.create_connection(("127.0.0.1", launched["url"].rpartition(":")[2])))
        stream = stack.enter_context(peer.makefile("rwb"))
        stream.write(frame(launch.secret.encode()))
        yield Remote(folder, stream)


def life(rig):
    """Uneven batches, shared prefixes, a single sequence, a snapshot with an unstepped gradient, and a cold version."""
    first, spec = rig.tenant(rank=3, expert_layout="shared_outer")
    second, _ = rig.tenant(rank=6, seed=1, train_attn=False)
    sequences = branching(np.random.default_rng(0))
    rig.do(with_tokens(train(first, list(map(len, sequences))), sequences))
    adam = AdamParams(1e-3, eps=1e-4, grad_clip_norm=0.5)
    scored, *_ = rig.run(train(first, [40, 3, 9, 60]), train(second, [5], loss="ppo"), OptimStep(second, adam))
    rig.do(Attach("restored", spec, rig.save(first)))
    names = [first, "restored"]
    rig.do(*(train(name, [7]) for name in names))
    norms = [rig.do(OptimStep(name, adam)).grad_norm for name in names]
    stored = rig.save(first, "weights")
    versions = Version("cold", spec, stored.folder, stored.checksum), rig.publish(first, spec)
    sampled = [each.completions[1].logprobs for each in rig.run(*(sample(one, 40, num_samples=2) for one in versions))]
    states = [rig.state(name) for name in [*names, second]]
    return scored.logprobs, np.array(norms), sampled, states


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_several_processes_match_one(tmp_path, monkeypatch, family):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = save_family(tmp_path / "model", family)
    with ranks(model, tmp_path, 2) as remote:
        found = life(remote)
    torch.testing.assert_close(found, life(Rig(model, tmp_path)), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
def test_shards_agree_on_a_version_that_is_still_being_written_and_on_one_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = save_family(tmp_path / "model", "gpt_oss")
    with ranks(model, tmp_path, 2, ("-c", SLOW_TO_WRITE), host_cache_gb=0) as remote:
        name, spec = remote.tenant()
        remote.do(train(name, [9]), OptimStep(name, AdamParams(1e-2)))
        evicted = remote.publish(name, spec)
        request = sample(evicted, 20)
        expected = remote.do(request).completions[0].logprobs
        remote.publish(name, spec)

        found, gone = remote.run(request, sample(Version("gone", spec, str(tmp_path / "gone")), 5))

        np.testing.assert_allclose(found.completions[0].logprobs, expected, atol=1e-5)
        assert "weights are gone" in gone.message

"""A replica of real worker processes, with the methods of a `Rig` that need only the wire."""

import itertools
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

from engine.records.weights import Peer
from engine.records.wire import Call, Reply, frame, read_record
from tests.worker.harness import Rig, launch_for


class Remote(Rig):
    """It starts when it is made, so that several can start at once, and is ready inside its `with` block."""

    def __init__(self, model, folder, program=("-m", "engine.worker"), replica=0, **settings):
        self.base, self.folder, self.replica = model, folder, replica
        self._launch, self._stack = launch_for(model, folder, **settings), ExitStack()
        self._ids, self._replies, self.processes = itertools.count(), {}, []
        shards = self._launch.settings.tensor_parallel_size
        for rank in range(shards):
            own = {
                "replica": replica,
                "rank": rank,
                "rendezvous": folder / f"rendezvous-{replica}" if shards > 1 else None,
                "scratch_dir": folder / f"scratch-{replica}-{rank}",
            }
            self.processes.append(self._start(program, self._launch.model_copy(update=own)))
            self._stack.callback(self.processes[-1].kill)

    def _start(self, program, launch):
        # With one thread, a result's bits do not depend on how busy the machine is.
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen([sys.executable, *program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        self._stack.enter_context(process).stdin.write(launch.model_dump_json().encode() + b"\n")
        process.stdin.flush()
        return process

    def _wait_for_url(self):
        launched = next(json.loads(line) for line in self.processes[0].stdout if line.startswith(b"{"))
        assert launched["error"] is None
        return launched["url"]

    def __enter__(self):
        self.peer = Peer(self.replica, self._wait_for_url())
        address = "127.0.0.1", self.peer.url.rpartition(":")[2]
        connection = self._stack.enter_context(socket.create_connection(address, timeout=120))
        self._stream = self._stack.enter_context(connection.makefile("rwb"))
        self._stream.write(frame(self._launch.secret.encode()))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def send(self, *commands, user=""):
        """Returns the ids of the calls."""
        calls = [Call(next(self._ids), command, user) for command in commands]
        self._stream.write(b"".join(map(frame, calls)))
        self._stream.flush()
        return [call.id for call in calls]

    def reply_to(self, call):
        while call not in self._replies:
            reply = read_record(self._stream, Reply)
            self._replies[reply.id] = reply
        return self._replies.pop(call)

    def run(self, *commands, user=""):
        return [self.reply_to(call).outcome for call in self.send(*commands, user=user)]

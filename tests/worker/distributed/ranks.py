"""A split model's ranks as real processes. On a CPU they are forked from one that has imported torch already."""

import itertools
import multiprocessing
import os
import socket
from contextlib import ExitStack, contextmanager

import torch

from engine.records.base import decode
from engine.records.training import Attach
from engine.records.wire import LENGTH, Call, Reply, frame
from engine.worker import worker
from engine.worker.model.decoder import NativeDecoder
from engine.worker.process import serving
from tests.worker import bits
from tests.worker.harness import Rig, backpropagate, gradient_error, launch_for, sample

_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload([__name__, "transformers.modeling_utils"])
_starts = itertools.count()


class Leader(Rig):
    def __init__(self, model, folder, stream):
        self.base, self.folder, self._stream = model, folder, stream

    def run(self, *commands, user=""):
        self._stream.write(b"".join(frame(Call(index, command, user)) for index, command in enumerate(commands)))
        self._stream.flush()
        replies = [decode(self._stream.read(*LENGTH.unpack(self._stream.read(LENGTH.size))), Reply) for _ in commands]
        return [reply.outcome for reply in sorted(replies, key=lambda reply: reply.id)]


def _serve(launch, prepare, urls):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if prepare:
        prepare()
    serving.serve(launch, urls.send)


@contextmanager
def ranks(model, folder, count, prepare=None, **settings):
    """Yields a `Rig` for the leader. Each rank calls `prepare` before it starts its worker."""
    launch, start = launch_for(model, folder, tensor_parallel_size=count, **settings), next(_starts)
    with ExitStack() as stack:
        urls = []
        for rank in range(count):
            own = {"rank": rank, "rendezvous": folder / f"meet-{start}", "scratch_dir": folder / f"scratch-{rank}"}
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(target=_serve, args=(launch.model_copy(update=own), prepare, sender))
            process.start()
            sender.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            urls.append(receiver)
        address = "127.0.0.1", urls[0].recv().rpartition(":")[2]
        stream = stack.enter_context(stack.enter_context(socket.create_connection(address, 200)).makefile("rwb"))
        stream.write(frame(launch.secret.encode()))
        yield Leader(model, folder, stream)


def only_in_graphs():
    """A forward pass that takes no graph ends the rank. The start-up's trial runs, which are slow, are left out."""
    worker.self_check = serving.warm_up = lambda *_: None
    del NativeDecoder.forward


def check_bits_and_gradient(split, prompt, max_tokens, tolerance):
    """What is sampled beside another request has the trainer's bits, and its gradient is near to PEFT's."""
    unsplit = Rig(split.base, split.folder / "unsplit")
    name, spec = unsplit.tenant(rank=5, expert_layout="shared_outer")
    split.do(Attach(name, spec, unsplit.save(name)))
    request = sample(split.publish(name, spec), prompt, max_tokens=max_tokens)
    samples = split.do(sample(None, 3, max_tokens=2), request)
    command, _ = bits.learning_from(name, request, samples)
    bits.same_bits(split.do(command).logprobs[-max_tokens:, 0], samples.completions[0].logprobs)
    oracle = unsplit.oracle(name, spec)
    backpropagate(oracle, command)
    assert gradient_error(split.gradients(name), oracle) < tolerance

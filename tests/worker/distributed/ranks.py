"""A split model's ranks as real processes. On a CPU they are forked from one that has imported torch already."""

import multiprocessing
import os
import threading

import torch
import transformers

from engine.records.training import Attach
from engine.worker import worker
from engine.worker.model.decoder import NativeDecoder
from engine.worker.process import serving
from tests.worker import bits
from tests.worker.harness import Rig, backpropagate, gradient_error, sample
from tests.worker.remote import Remote

_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload([__name__, "transformers.modeling_utils"])


class Ranks(Remote):
    """A replica of so many ranks, each of which calls `prepare` before it starts its worker."""

    def __init__(self, model, folder, count, prepare=None, replica=0, **settings):
        self._urls = []
        super().__init__(model, folder, prepare, replica, tensor_parallel_size=count, **settings)

    def _start(self, prepare, launch):
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        self._urls.append(self._stack.enter_context(receiver))
        process = _CONTEXT.Process(target=_serve, args=(launch, prepare, sender))
        with sender:
            process.start()
        self._stack.callback(process.join)
        return process

    def _wait_for_url(self):
        try:
            return self._urls[0].recv()
        except EOFError:
            self._stack.close()
            raise


def _serve(launch, prepare, urls):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # As in a real worker, an error on any thread ends the process.
    threading.excepthook = lambda crash: threading.__excepthook__(crash) or os._exit(1)
    # A progress bar takes a semaphore, which a killed process would leave behind.
    transformers.logging.disable_progress_bar()
    if prepare:
        prepare()
    serving.serve(launch, urls.send)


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

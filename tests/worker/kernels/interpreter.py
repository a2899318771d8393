"""The GPU's path on a CPU: kernels in Triton's interpreter, and a stand-in for CUDA graphs.

Like a graph, the stand-in runs what it was given at capture, so it learns of a batch only through the static tables.
"""

from functools import partial

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.language import semantic
from triton.runtime import interpreter

from engine.worker import device, worker
from engine.worker.kernels.base_weight import FP8, FP8_MAX
from engine.worker.kernels.triton import lora, lora_tables, matmul
from engine.worker.model import graphs
from tests.worker.harness import Rig

ON_GPU = torch.cuda.is_available()


def _hurry_the_interpreter():
    """It pays by the program and by the call, so launches are sized for a very small GPU."""
    matmul.MULTIPROCESSORS, matmul._BAND = 1, tl.constexpr(2)
    lora._ENOUGH_PROGRAMS, lora._BUSY_ROWS, lora_tables._SPARE_TILES = 8, 32, 1
    graphs._SPACING = dict.fromkeys(graphs._SPACING, (8, 2))  # each padding row costs programs too
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_without_patching_again(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call_without_patching_again


def _remember(function, key):
    known = {}

    def remembered(*arguments):
        if (own := key(*arguments)) not in known:
            known[own] = function(*arguments)
        return known[own]

    return remembered


def _work_types_out_once():
    """The interpreter spends most of its time on building the same few types and shapes, for every operation."""
    broadcast, initialize = semantic.TritonSemantic.broadcast_impl_value, tl.tensor.__init__

    one_for_each_shape = _remember(lambda shape: shape, str)

    @partial(_remember, key=lambda kind: kind.name)
    def fields_of(kind):
        initialize(blank := object.__new__(tl.tensor), None, kind)
        return vars(blank) | {"shape": one_for_each_shape(blank.shape)}

    def initialize_from_fields(tensor, handle, kind):
        vars(tensor).update(fields_of(kind), handle=handle)

    def broadcast_unless_alike(rules, left, right):
        return (left, right) if left.shape is right.shape else broadcast(rules, left, right)

    tl.tensor.__init__, semantic.TritonSemantic.broadcast_impl_value = initialize_from_fields, broadcast_unless_alike
    interpreter._get_np_dtype = _remember(interpreter._get_np_dtype, str)
    tl.block_type.to_ir = _remember(tl.block_type.to_ir, lambda kind, _: kind.name)
    tl.block_type.with_element_ty = _remember(tl.block_type.with_element_ty, lambda kind, of: (kind.name, of.name))


def _dot_like_a_tensor_core(builder, left, right, total, *_):
    """Adds sixteen products at a time, in order. numpy's sums depend on a tile's shape, and on a row's place in it."""
    left, right, result = left.data.astype(np.float64), right.data.astype(np.float64), total.data
    for at in range(0, len(right), 16):
        result = (result + left[:, at : at + 16] @ right[at : at + 16]).astype(result.dtype)
    return interpreter.TensorHandle(result, total.dtype.scalar)


def _convert_like_a_gpu(builder, source, kind, rounding, convert=interpreter.InterpreterBuilder.create_fp_to_fp):
    """The interpreter's own rounding to FP8 loses the carry into the exponent, which halves some values."""
    if not kind.scalar.is_fp8e4nv():
        return convert(builder, source, kind, rounding)
    rounded = torch.from_numpy(source.data).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), kind.scalar)


if not ON_GPU:
    interpreter.InterpreterBuilder.create_fp_to_fp = _convert_like_a_gpu
    _hurry_the_interpreter()
    _work_types_out_once()
    interpreter.InterpreterBuilder.create_dot = _dot_like_a_tensor_core


class InterpretedDevice(device.Device):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.has_kernels = self.has_graphs = True


def _record(run, backward, pool, warm_up):
    return graphs.Recorded(run, backward)


if not ON_GPU:
    # Training graphs are also captured long after the start.
    graphs.record, graphs.new_pool = _record, lambda **_: None


def kernel_rig(model, folder, checks=False, record=_record, **settings):
    """On a GPU if there is one. The start-up check takes the interpreter several seconds, so it is a choice."""
    if ON_GPU:
        rig = Rig(model, folder, device="cuda", memory_fraction=0.05, **settings)
        torch.cuda.set_per_process_memory_fraction(1.0)  # the oracle shares this process
        return rig
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Device", InterpretedDevice)
        patch.setattr(graphs, "record", record)
        if not checks:
            patch.setattr(worker, "self_check", lambda *_: None)
        return Rig(model, folder, memory_fraction=0.002, **settings)

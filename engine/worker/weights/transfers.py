"""Copies large device tensors to host memory and back, while the device goes on computing."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from engine.worker.device import PIECE_BYTES


class HostCopy:
    """A copy in host memory of a flat tensor, as it is once the work launched so far is done.

    The original may be freed at once, but must not be changed.
    """

    def __init__(self, flat: Tensor) -> None:
        self.size_bytes = flat.nbytes
        self._written = None
        if not flat.is_cuda:
            self._pieces = [flat]
            return
        outward = _stream("to the host")
        outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(outward):
            self._pieces = [piece.to("cpu", non_blocking=True) for piece in flat.split(PIECE_BYTES // flat.itemsize)]
        flat.record_stream(outward)
        self._written = outward.record_event()

    @classmethod
    def empty(cls, elements: int, dtype: torch.dtype, device: torch.device) -> "HostCopy":
        """Returns host memory for a flat tensor of the device, to be filled through `pieces`."""
        copy = cls(torch.empty(elements, dtype=dtype))
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Any thread may call this, and a new one starts on GPU 0.
            pieces = copy._pieces[0].split(PIECE_BYTES // dtype.itemsize)
            copy._pieces = [torch.empty(len(piece), dtype=dtype, pin_memory=True) for piece in pieces]
        return copy

    def tensor(self) -> Tensor:
        return torch.cat(self.pieces())

    def pieces(self) -> list[Tensor]:
        """Returns its memory, once the copy has reached it."""
        if self._written:
            torch.cuda.set_device(self._written.device)  # Any thread may call this, and a new one starts on GPU 0.
            self._written.synchronize()
        return self._pieces

    def copy_to(self, flat: Tensor) -> None:
        if self._written:
            self._written.wait()
        for piece, place in zip(self._pieces, flat.split([len(piece) for piece in self._pieces]), strict=True):
            place.copy_(piece, non_blocking=True)

    def copy_later(self, flat: Tensor) -> Callable[[], None]:
        """Starts copying into `flat`, and returns a function to call before launching work that uses it."""
        if not flat.is_cuda:
            self.copy_to(flat)
            return lambda: None
        inward = _stream("to the device")
        inward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(inward):
            self.copy_to(flat)
        flat.record_stream(inward)
        wait: Callable[[], None] = inward.record_event().wait
        return wait


@cache
def _stream(direction: str) -> torch.cuda.Stream:
    """Returns the one CUDA stream for copies in this direction."""
    return torch.cuda.Stream()

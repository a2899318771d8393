"""Copies large device tensors to host memory and back, while the device goes on computing."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from engine.worker.device import PIECE_BYTES

# An update on the device passes through this many buffers of this many elements for each copy. While one is computed
# on, the next is filled and the last is emptied.
_STAGES = 3
_STAGE_ELEMENTS = 1 << 22


class HostCopy:
    """A copy in host memory of a flat tensor, as it is once the work launched so far is done.

    The original may be freed at once, but must not be changed before `await_copy`.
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

    def pinned(self, device: torch.device) -> "HostCopy":
        """Returns the same values in memory that the device can copy without the host's help."""
        if device.type != "cuda" or self._pieces[0].is_pinned():
            return self
        (flat,) = self._pieces
        copy = self.empty(len(flat), flat.dtype, device)
        for place, piece in zip(copy._pieces, flat.split(len(copy._pieces[0])), strict=True):
            place.copy_(piece)
        return copy

    def await_copy(self) -> None:
        """Makes the work that is launched from now on wait until the copy is complete."""
        if self._written:
            self._written.wait()

    def tensor(self) -> Tensor:
        return torch.cat(self.pieces())

    def pieces(self) -> list[Tensor]:
        """Returns its memory, once the copy has reached it."""
        if self._written:
            torch.cuda.set_device(self._written.device)  # Any thread may call this, and a new one starts on GPU 0.
            self._written.synchronize()
        return self._pieces

    def copy_to(self, flat: Tensor) -> None:
        self.await_copy()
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


def update_on_device(
    copies: Sequence[HostCopy], device: torch.device, update: Callable[[slice, list[Tensor]], object]
) -> None:
    """Changes float32 copies of one length in place, without ever having more than a little of them on the device.

    `update` gets a range of indices, and each copy's values there. Both directions of the bus are busy at once.
    """
    rows = [[part for piece in copy._pieces for part in piece.split(_STAGE_ELEMENTS)] for copy in copies]
    parts = zip(*rows, strict=True)
    start = 0
    if device.type != "cuda":
        for on_host in parts:
            update(slice(start, start := start + len(on_host[0])), list(on_host))
        return
    main, inward, outward = torch.cuda.current_stream(), _stream("to the device"), _stream("to the host")
    stages = torch.empty(_STAGES, len(copies), _STAGE_ELEMENTS, device=device)
    # The other streams have finished with a stage once its event has passed.
    emptied = [main.record_event()] * _STAGES
    inward.wait_stream(outward)
    for index, on_host in enumerate(parts):
        on_device = list(stages[index % _STAGES, :, : len(on_host[0])])
        inward.wait_event(emptied[index % _STAGES])
        _copy_all(inward, on_host, on_device)
        main.wait_stream(inward)
        update(slice(start, start := start + len(on_host[0])), on_device)
        outward.wait_stream(main)
        _copy_all(outward, on_device, on_host)
        emptied[index % _STAGES] = outward.record_event()
    stages.record_stream(outward)
    for copy in copies:
        copy._written = outward.record_event()


def _copy_all(stream: torch.cuda.Stream, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    with torch.cuda.stream(stream):
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source, non_blocking=True)


@cache
def _stream(direction: str) -> torch.cuda.Stream:
    """Returns the one CUDA stream for copies in this direction."""
    return torch.cuda.Stream()

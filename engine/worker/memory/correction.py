"""Corrects the memory budget for training passes, after one has run out of memory although the budget had room.

Either the device has less than the budget counts, which the allocator can tell, or the pass needs more than its
estimate, which only failing shows. Until a pass has failed, nothing is measured and nothing is corrected. The
correction does not lower the budget's capacity, so the plan's limits and the sampler's memory stay as they are.
"""

from engine.worker.device import Device
from engine.worker.memory.plan import MemoryPlan

# After each failure, passes get this share of the room that they had, but never less than the second share of it all.
_BACK_OFF = 7 / 8
_LEAST_SHARE = 1 / 2
# The shortage may have passed, so after this many micro-batches without a failure the correction is eased.
_CALM_MICRO_BATCHES = 128


class BudgetCorrection:
    """How much of the memory budget's room training passes, with or without a graph, must leave unused."""

    def __init__(self, device: Device, plan: MemoryPlan) -> None:
        self._device = device
        self._plan = plan
        self.missing_bytes = 0
        self.trusted_share = 1.0
        self._calm_micro_batches = 0

    def usable_bytes(self, room_bytes: int) -> int:
        """Returns the estimated size of the largest pass that really fits in so much of the budget's room."""
        return int((room_bytes - self.missing_bytes) * self.trusted_share)

    def needed_bytes(self, size_bytes: int) -> int:
        """Returns the room that the budget must have for a pass of this estimated size."""
        return int(size_bytes / self.trusted_share) + self.missing_bytes

    def note_failure(self, free_bytes: int) -> None:
        """Tightens the correction. The failed pass's tensors must be gone, and the budget has `free_bytes`."""
        self.missing_bytes = max(self.missing_bytes, self._measure(free_bytes))
        self.trusted_share = max(self.trusted_share * _BACK_OFF, _LEAST_SHARE)
        self._calm_micro_batches = 0

    def note_micro_batch(self, free_bytes: int) -> None:
        """Eases the correction if nothing has failed for long. Memory that is still missing stays out of use."""
        self._calm_micro_batches += 1
        if self._calm_micro_batches % _CALM_MICRO_BATCHES == 0:
            self.trusted_share = min(self.trusted_share / _BACK_OFF, 1.0)
            if self.missing_bytes:
                self.missing_bytes = min(self.missing_bytes, self._measure(free_bytes))

    def _measure(self, free_bytes: int) -> int:
        """Returns how much less the allocator has than the budget and the plan count on. It waits for the device."""
        return max(free_bytes + self._plan.idle_workspace_bytes - self._device.unreserved_bytes(), 0)

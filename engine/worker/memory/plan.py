"""The memory plan says what is set aside on a device for good, and which limits follow from that.

`planner.py` makes it.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.memory.pages import first_kept_page, pages_for

GIB = 1 << 30


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes and limits that a worker fixes at its start. All ranks use the leader's."""

    limit_bytes: int
    # This counts only the weights that stay on the device.
    base_bytes: int
    embeddings_on_host: bool
    per_layer_embeddings_on_host: bool
    tower_on_host: bool
    # The MTP head draws its drafts from a copy of the output layer in FP8.
    drafts_in_fp8: bool
    # This is the capacity of the memory budget, which the caches, the tenants, activations and training graphs share.
    shared_bytes: int
    # A training micro-batch can always count on this much of the workspace.
    training_floor_bytes: int
    # The tenants of one micro-batch may take this much together.
    slot_bytes: int
    # A tenant whose pass needs the room keeps its optimizer's state on the host.
    offloads_optimizer: bool
    version_bytes: int
    image_cache_bytes: int
    # The vision tower has room to encode an image of so many tokens.
    largest_image: int
    # Paged-out tenants may take this much host memory, and so may versions.
    host_bytes: int
    # A turn takes on no more work once it has paged out this much of tenants.
    paging_bytes: int
    # The KV cache grows by slabs of this size.
    slab_pages: int
    slab_bytes: int
    max_slabs: int
    # Each group of layers has this window, and takes one page for every 16 tokens that it keeps.
    windows: tuple[int, ...]
    micro_batch_tokens: int
    # Training graphs of up to so many tokens are captured at the start, and take so much of the memory budget.
    graph_tokens: int
    graph_bytes: int
    # Larger ones, up to this size, are captured when they are needed.
    most_graph_tokens: int
    # A tenant's slot and its pass can have this much together. With as much recomputation as there can be, each token
    # needs so much.
    training_bytes: int
    least_token_bytes: int
    # The context leaves room for the slot of a run with this rank, which then takes so much.
    context_rank: int
    context_slot_bytes: int
    max_sequences: int
    # A multi-step decode has at most so many steps.
    decode_steps: int
    # This says whether a multi-step decode is launched before the previous one has been read back.
    async_decode: bool

    def pages_held(self, tokens: int, shared_tokens: int = 0) -> int:
        """Returns the pages of a decoding sequence of so many tokens, less those of a prefix that it shares."""
        pages, shared = pages_for(tokens), shared_tokens // PAGE_TOKENS
        if self.windows == (NO_WINDOW,):
            # The scheduler asks this of every sequence at every step.
            return pages - shared
        return sum(pages - max(shared, first_kept_page(tokens, window)) for window in self.windows)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds at its largest, if no sequence is longer than a sliding window."""
        return (self.slab_pages * self.max_slabs - 1) // len(self.windows) * PAGE_TOKENS

    @cached_property
    def longest_prompt(self) -> int:
        """The length of a sequence that, alone in the KV cache, still has room for two multi-step decodes."""
        # Beside its window, a group holds the tokens that are being computed.
        ahead = max(self.micro_batch_tokens, 2 * self.decode_steps) + PAGE_TOKENS

        def most_held(pages: int) -> int:
            return sum(pages - first_kept_page(pages * PAGE_TOKENS - ahead, window) for window in self.windows)

        lengths = range(1, NO_WINDOW // PAGE_TOKENS)
        pages = bisect_right(lengths, self.slab_pages * self.max_slabs - 1, key=most_held)
        return pages * PAGE_TOKENS - 2 * self.decode_steps

    @property
    def idle_workspace_bytes(self) -> int:
        """The part of the workspace that should be free between passes."""
        return max(self.training_bytes - (self.shared_bytes - self.slab_bytes), self.training_floor_bytes)

    def longest_beside(self, slot_bytes: int) -> int:
        """Returns the tokens of the longest sequence that can be trained on beside a slot of this size."""
        return max(self.training_bytes - slot_bytes, 0) // self.least_token_bytes

    @property
    def longest_sequence(self) -> int:
        """The tokens of the longest sequence that any run up to the `context_rank` can train on."""
        return self.longest_beside(self.context_slot_bytes)

    @property
    def longest_context(self) -> int:
        """The tokens of the longest sequence that can be both trained on and sampled from."""
        return min(self.longest_sequence, self.longest_prompt)

"""KV space, shared between running sequences and the prefix cache.

A sequence's tokens are its own until a whole prompt block is computed and published. A published block is
stored once, however many sequences hold it. When the last one lets go it turns idle: it can still be hit,
but its space counts as free, and it is evicted, least recently used first, when that space is taken.

An offload tier keeps a copy of the most recently used blocks in host memory. A hit there must be loaded.
"""

from collections import OrderedDict

from backends.simulated.engine.sequence import Sequence


class KvCache:
    def __init__(self, capacity_tokens: int, block_tokens: int, offload_tokens: int = 0) -> None:
        self.free_tokens = capacity_tokens
        self._block_tokens = block_tokens
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._offloaded: OrderedDict[int, None] = OrderedDict()
        self._max_offloaded_blocks = offload_tokens // block_tokens

    def admit(self, sequence: Sequence, tokens: int, spare_tokens: int) -> tuple[int, int] | None:
        """Reserve `tokens`, unless `spare_tokens` would not be left.

        Returns how many were cached, and how many of those must be loaded from the offload tier.
        """
        block_tokens = self._block_tokens
        # The last token is always computed, because its logits are needed.
        usable_blocks = min(sequence.prompt_tokens, tokens - 1) // block_tokens
        hits = shared = loads = 0
        for block in sequence.block_hashes[:usable_blocks]:
            if block in self._holders:
                shared += 1
            elif block not in self._idle:
                if block not in self._offloaded:
                    break
                loads += 1
            hits += 1
        if tokens - shared * block_tokens + spare_tokens > self.free_tokens:
            return None
        self.free_tokens -= tokens
        if hits:
            self.publish(sequence, hits * block_tokens)
        self.grow(0)
        return hits * block_tokens, loads * block_tokens

    def publish(self, sequence: Sequence, computed_tokens: int) -> None:
        """Offer the sequence's computed prompt blocks to others."""
        holders = self._holders
        whole_blocks = min(computed_tokens, sequence.prompt_tokens) // self._block_tokens
        blocks = sequence.block_hashes[sequence.held_blocks : whole_blocks]
        for block in blocks:
            if block in holders:
                holders[block] += 1
                self.free_tokens += self._block_tokens
            else:
                holders[block] = 1
                self._idle.pop(block, None)
        sequence.held_blocks += len(blocks)

    def grow(self, tokens: int) -> None:
        self.free_tokens -= tokens
        idle = self._idle
        while idle and len(idle) * self._block_tokens > self.free_tokens:
            idle.popitem(last=False)

    def release(self, sequence: Sequence, tokens: int) -> None:
        """Give back a sequence's `tokens`, its blocks among them."""
        holders = self._holders
        self.free_tokens += tokens
        if not sequence.held_blocks:
            return
        # Tail first, so that eviction shortens a prefix and does not cut off its start.
        for block in reversed(sequence.block_hashes[: sequence.held_blocks]):
            if holders[block] > 1:
                holders[block] -= 1
                self.free_tokens -= self._block_tokens
            else:
                del holders[block]
                self._idle[block] = None
        if self._max_offloaded_blocks:
            self._offload(sequence)
        sequence.held_blocks = 0

    def _offload(self, sequence: Sequence) -> None:
        offloaded = self._offloaded
        for block in reversed(sequence.block_hashes[: sequence.held_blocks]):
            offloaded[block] = None
            offloaded.move_to_end(block)
        for _ in range(len(offloaded) - self._max_offloaded_blocks):
            offloaded.popitem(last=False)

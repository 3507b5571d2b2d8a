"""A hash table over one batch of voxel keys, filled all at once with no sorting."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from lidarverse_jax.rendering.loops import take, while_pending

Keys = tuple[UInt32[Array, "*n"], UInt32[Array, "*n"]]

# A batch waits for its longest probe, so the table is sparse. Even if all keys differ, only one in 10^14 then finds
# no slot in this many attempts.
_SLOTS_PER_KEY = 8
_ATTEMPTS = 14


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def key_of(x: Int[Array, "*n"], y: Int[Array, "*n"], z: Int[Array, "*n"]) -> Keys:
    """Two words that tell apart any voxels within two million of each other, scrambled to serve as hashes too."""

    def mix(h: Array) -> Array:
        h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
        return h ^ (h >> 16)

    low, high = (x + (z << 21)).astype(jnp.uint32), (y + (z >> 11 << 21)).astype(jnp.uint32)
    first = mix(low + mix(high))
    return first, mix(high + first)


def _slot(keys: Keys, attempt: Int[Array, ""], slots: int) -> Int[Array, "*n"]:
    return ((keys[0] + attempt.astype(jnp.uint32) * (keys[1] | 1)) & (slots - 1)).astype(jnp.int32)


def _holds(table: Keys, item: Int[Array, "*n"], keys: Keys) -> Bool[Array, "*n"]:
    return (take(table[0], item) == keys[0]) & (take(table[1], item) == keys[1])


class HashTable(NamedTuple):
    """Maps a key to the last item that has it. The number of items stands for none."""

    slots: Int[Array, " slots"]  # an item, or -1
    keys: Keys

    @classmethod
    def build(cls, keys: Keys, live: Bool[Array, " items"]) -> tuple[Self, Int[Array, " items"]]:
        """The table of the live items, and what `find` gives for each of them."""
        count, size = len(live), power_of_two(_SLOTS_PER_KEY * len(live))

        def claim(attempt: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Equal keys always try the same slot, so they are settled together, on the turn when the last wins it.
            slots, last = carry
            slot = jnp.where(last < 0, _slot(keys, attempt, size), 0)
            free = slots.at[jnp.where((last < 0) & (take(slots, slot) < 0), slot, size)]
            slots = free.max(jnp.arange(count), mode="drop", wrap_negative_indices=False)
            winner = take(slots, slot)
            return slots, jnp.where((last < 0) & _holds(keys, winner, keys), winner, last)

        start = jnp.full(size, -1, jnp.int32), jnp.where(live, -1, jnp.int32(count))
        slots, last = while_pending(lambda carry: carry[1].min() < 0, claim, start, at_most=_ATTEMPTS)
        return cls(slots, keys), jnp.where(last < 0, count, last)

    def find(self, keys: Keys, live: Bool[Array, "*n"]) -> Int[Array, "*n"]:
        def probe(attempt: Array, found: Array) -> Array:
            item = take(self.slots, jnp.where(found < 0, _slot(keys, attempt, len(self.slots)), 0))
            answer = jnp.where(item < 0, absent, jnp.where(_holds(self.keys, item, keys), item, -1))
            return jnp.where(found < 0, answer, found)

        absent = jnp.int32(len(self.keys[0]))
        found = while_pending(lambda found: found.min() < 0, probe, jnp.where(live, -1, absent), at_most=_ATTEMPTS)
        return jnp.where(found < 0, absent, found)

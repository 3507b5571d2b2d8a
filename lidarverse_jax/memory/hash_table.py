"""A hash table from voxel keys to entry numbers, filled by many keys at once with no sorting.

Entries are numbered densely in the order of arrival, and a sparse index with double hashing points at them. Values
live in the caller's arrays, under the entry number.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from lidarverse_jax.rendering.loops import append_positions, batch_max

Keys = Int[Array, "n 3"]

_SLOTS_PER_ENTRY = 4  # a batch waits for its longest probe, so the index stays sparse


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _slot(keys: Keys, attempt: Int[Array, "*#n"], slots: int) -> Int[Array, " n"]:
    """The stride is odd and `slots` a power of two, so a key's attempts visit every slot."""

    def mix(h: Array) -> Array:
        h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
        return h ^ (h >> 16)

    x, y, z = (keys[:, axis].astype(jnp.uint32) for axis in range(3))
    first = mix(mix(mix(x) + y) + z)
    stride = mix(first + x) | 1
    return ((first + attempt.astype(jnp.uint32) * stride) & (slots - 1)).astype(jnp.int32)


def _same(a: Keys, b: Keys) -> Bool[Array, " n"]:
    return (a[:, 0] == b[:, 0]) & (a[:, 1] == b[:, 1]) & (a[:, 2] == b[:, 2])


def last_with_same_key(keys: Keys, live: Bool[Array, " n"]) -> Int[Array, " n"]:
    """For each live item, the highest index of a live item with its key; `n` for the rest."""
    count = len(keys)
    slots = power_of_two(2 * count)

    def settle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Equal keys always share a slot, so they are settled together, on the turn when one of them wins it.
        attempt, last = carry
        pending = live & (last == count)
        slot = jnp.where(pending, _slot(keys, attempt, slots), 0)
        winner = jnp.zeros(slots, jnp.int32).at[slot].max(jnp.where(pending, jnp.arange(count), 0))[slot]
        return attempt + 1, jnp.where(pending & _same(keys, keys[winner]), winner, last)

    start = jnp.int32(0), jnp.full(count, count, jnp.int32)
    return jax.lax.while_loop(lambda carry: batch_max((live & (carry[1] == count)).any()), settle, start)[1]


class HashTable(NamedTuple):
    slots: Int[Array, " slots"]  # an entry number, or -1
    keys: Int[Array, "capacity 3"]
    size: Int[Array, ""]

    @classmethod
    def empty(cls, capacity: int) -> Self:
        index = jnp.full(power_of_two(_SLOTS_PER_ENTRY * capacity), -1, jnp.int32)
        return cls(index, jnp.zeros((capacity, 3), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return self.keys.shape[-2]

    def find(self, keys: Keys, live: Bool[Array, " n"]) -> Int[Array, " n"]:
        """Each live key's entry number; `capacity` for a key that is absent or not live."""

        def probe(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            attempt, pending, found = carry
            entry = self.slots[jnp.where(pending, _slot(keys, attempt, len(self.slots)), 0)]
            pending &= entry >= 0
            match = pending & _same(keys, self.keys[jnp.maximum(entry, 0)])
            return attempt + 1, pending & ~match, jnp.where(match, entry, found)

        start = jnp.int32(0), live, jnp.full(len(keys), self.capacity, jnp.int32)
        return jax.lax.while_loop(lambda carry: batch_max(carry[1].any()), probe, start)[2]

    def add(self, keys: Keys, new: Bool[Array, " n"]) -> tuple[Self, Int[Array, " n"]]:
        """Add distinct, absent keys. Also returns their entry numbers, with `capacity` for those that do not fit."""
        entry, slots = append_positions(self.size, new, self.capacity), len(self.slots)
        fits = entry < self.capacity

        def claim(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            attempt, pending, index = carry
            slot = jnp.where(pending, _slot(keys, attempt, slots), 0)
            index = index.at[slot].max(jnp.where(pending & (index[slot] < 0), entry, -1))
            return attempt + 1, pending & (index[slot] != entry), index

        index = jax.lax.while_loop(lambda carry: batch_max(carry[1].any()), claim, (jnp.int32(0), fits, self.slots))[2]
        stored = self.keys.at[entry].set(keys, mode="drop")
        return self._replace(slots=index, keys=stored, size=self.size + fits.sum()), entry

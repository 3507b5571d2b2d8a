"""The attention keys and values of recent frames, in a fixed ring of slots."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Ring(NamedTuple):
    """Keys carry their own position or none, so the order of the slots does not matter and nothing is ever shifted."""

    frames: Int[Array, " slots"]  # the frame in each slot, or -1. Slots fill from the first on
    entries: Any  # a pytree of arrays (..., slots or more, tokens, channels)

    @classmethod
    def empty(cls, slots: int, like: Any) -> Self:
        """A ring for entries shaped as `like`, whatever number of frames those hold."""
        entries = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-3], slots, *x.shape[-2:]), x.dtype), like)
        return cls(jnp.full(slots, -1, jnp.int32), entries)

    @property
    def held(self) -> Int[Array, ""]:
        return (self.frames >= 0).sum()

    def append(self, frames: Int[Array, " t"], valid: Bool[Array, " t"], entries: Any, sink: int = 0) -> Self:
        """Store the valid frames over the oldest. The first `sink` frames of the stream stay for good."""
        slots = len(self.frames)
        if slots == 0:
            return self
        turning = slots - sink
        kept = valid & ((frames < sink) | (frames > jnp.where(valid, frames, -1).max() - turning))
        slot = jnp.where(frames < sink, frames, sink + (frames - sink) % turning)

        def write(old: Array, new: Array) -> Array:
            # One scatter of whole (tokens, channels) rows, which XLA does in place whatever the leading axes are.
            rows = old.reshape(-1, *old.shape[-2:])
            row = jnp.where(kept, jnp.arange(0, len(rows), old.shape[-3])[:, None] + slot, len(rows)).ravel()
            return rows.at[row].set(new.reshape(-1, *old.shape[-2:]), mode="drop").reshape(old.shape)

        held = self.frames.at[jnp.where(kept, slot, slots)].set(frames, mode="drop")
        return self._replace(frames=held, entries=jax.tree.map(write, self.entries, entries))

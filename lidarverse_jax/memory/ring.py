"""The attention keys and values of recent frames, in a fixed ring of slots."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Ring(NamedTuple):
    """Keys carry their own position or none, so the order of the slots does not matter and nothing is ever shifted."""

    frames: Int[Array, " slots"]  # the frame in each slot, or -1
    entries: Any  # a pytree of arrays (layers, batch, slots, ...)

    @classmethod
    def empty(cls, slots: int, like: Any) -> Self:
        """A ring for entries shaped as `like`, whatever number of frames those hold."""
        entries = jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], slots, *x.shape[3:]), x.dtype), like)
        return cls(jnp.full(slots, -1, jnp.int32), entries)

    def append(self, frames: Int[Array, " t"], valid: Bool[Array, " t"], entries: Any, sink: int = 0) -> Self:
        """Store the valid frames over the oldest. The first `sink` frames of the stream stay for good."""
        slots = len(self.frames)
        if slots == 0:
            return self
        turning = slots - sink
        kept = valid & ((frames < sink) | (frames > jnp.where(valid, frames, -1).max() - turning))
        slot = jnp.where(kept, jnp.where(frames < sink, frames, sink + (frames - sink) % turning), slots)
        written = jax.tree.map(lambda old, new: old.at[:, :, slot].set(new, mode="drop"), self.entries, entries)
        return self._replace(frames=self.frames.at[slot].set(frames, mode="drop"), entries=written)

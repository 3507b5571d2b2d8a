"""Which frames see which. All tokens of a frame share one visibility, and blocks are 0:1, 1:5, 5:9 and so on."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.models.dit_blocks import Heads, KeysValues
from lidarverse_jax.models.layers import attend

BLOCK_FRAMES = 4

Visibility = Bool[np.ndarray | Array, "queries keys"]


def block_of(frames: int) -> np.ndarray:
    return (np.arange(frames) + BLOCK_FRAMES - 1) // BLOCK_FRAMES


def bidirectional(frames: int) -> Visibility:
    return np.ones((frames, frames), bool)


def block_causal(frames: int) -> Visibility:
    return block_of(frames)[:, None] >= block_of(frames)


def teacher_forcing(frames: int, history: Literal["frame", "block"] = "frame") -> Visibility:
    """For a clean clip followed by its noisy copy. Noisy blocks see themselves and the clean blocks before them.

    The authors' clean half is causal by frame. Causal by block is what a rollout's commits compute.
    """
    block = block_of(frames)
    clean = np.tri(frames, dtype=bool) if history == "frame" else np.asarray(block_causal(frames))
    return np.block([[clean, np.zeros_like(clean)], [block[:, None] > block, block[:, None] == block]])


def cached(ring: Ring, valid: Bool[Array, " t"]) -> Visibility:
    """A block sees the ring's frames and its own valid ones."""
    return jnp.concatenate([ring.frames >= 0, valid])[None]


def attend_to_frames(visible: Visibility, q: Heads, k: Heads, v: Heads, past: KeysValues | None) -> Heads:
    """Self-attention over the past frames and these. A visibility known at compile time costs only what is seen."""
    if past is not None:
        k, v = jnp.concatenate([past[0], k], axis=1), jnp.concatenate([past[1], v], axis=1)
    frames, tokens = q.shape[1:3]

    def flat(x: Heads) -> Array:
        return jax.lax.collapse(x, 1, 3)

    if not isinstance(visible, np.ndarray):
        mask = jnp.repeat(visible, tokens, axis=1)
        return attend(flat(q), flat(k), flat(v), mask if len(mask) == 1 else jnp.repeat(mask, tokens, 0)).reshape(
            q.shape
        )

    def seen(x: Heads, row: np.ndarray) -> Array:
        runs = np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2)
        return flat(jnp.concatenate([x[:, start:stop] for start, stop in runs], axis=1))

    starts = [0, *(np.flatnonzero((visible[1:] != visible[:-1]).any(axis=1)) + 1)]
    groups = [
        attend(flat(q[:, start:stop]), seen(k, visible[start]), seen(v, visible[start]))
        for start, stop in zip(starts, [*starts[1:], frames], strict=True)
    ]
    return jnp.concatenate(groups, axis=1).reshape(q.shape)

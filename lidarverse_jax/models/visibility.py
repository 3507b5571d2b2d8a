"""Which frames see which. All tokens of a frame share one visibility, and blocks are 0:1, 1:5, 5:9 and so on."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from lidarverse_jax.models.dit_blocks import Heads
from lidarverse_kernels import dense_attention

BLOCK_FRAMES = 4

Visibility = Bool[np.ndarray, "queries keys"]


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
    clean = np.tri(frames, dtype=bool) if history == "frame" else block_causal(frames)
    return np.block([[clean, np.zeros_like(clean)], [block[:, None] > block, block[:, None] == block]])


def attend_to_frames(visible: Visibility, q: Heads, k: Heads, v: Heads) -> Heads:
    """Self-attention that costs only what is seen: one unmasked call for each run of frames that see the same."""

    def flat(x: Heads) -> Array:
        return jax.lax.collapse(x, 2, 4)

    def seen(x: Heads, row: np.ndarray) -> Array:
        runs = np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2)
        return flat(jnp.concatenate([x[:, :, start:stop] for start, stop in runs], axis=2))

    starts = [0, *(np.flatnonzero((visible[1:] != visible[:-1]).any(axis=1)) + 1)]
    groups = [
        dense_attention(flat(q[:, :, start:stop]), seen(k, visible[start]), seen(v, visible[start]))
        for start, stop in zip(starts, [*starts[1:], len(visible)], strict=True)
    ]
    return jnp.concatenate(groups, axis=2).reshape(q.shape)

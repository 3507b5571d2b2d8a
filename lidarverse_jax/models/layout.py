"""LiDARCrafter's layouts (arXiv 2508.03692): a flow model from a scene graph to boxes, trajectories and shapes."""

import dataclasses
from typing import NamedTuple, Self

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.scene import CLASSES, SHAPE_SLICES

MOTIONS = ("any", "stop", "go straight", "turn left", "turn right")
RELATIONS = (
    *("front", "behind", "left", "right", "bigger", "smaller", "taller", "shorter"),  # in pairs of opposites
    *("close by", "far from", "in line", "oncoming"),
)
SLOTS = 13  # the ego vehicle is the first
STEPS, STEP_S = 6, 0.5

# About the mean and the deviation of each of an object's numbers.
_MEAN = np.array([0, 1, 0, 1.1, 0.4, 0.6, 0, 0, *[1.5, 0] * STEPS, *[0.85] * 2 * SHAPE_SLICES], np.float32)
_SCALE = np.array([12, 5, 0.2, 0.7, 0.5, 0.25, 0.5, 0.8, *[2, 0.8] * STEPS, *[0.3] * 2 * SHAPE_SLICES], np.float32)
NUMBERS = len(_MEAN)


@dataclasses.dataclass(frozen=True)
class LayoutConfig:
    width: int = 96
    depth: int = 4
    heads: int = 4
    pair_width: int = 32
    sampling_steps: int = 16


class Graph(NamedTuple):
    kind: Int[Array, "*b m"]  # in `CLASSES`
    motion: Int[Array, "*b m"]  # in `MOTIONS`
    edges: Bool[Array, "*b m m relations"]  # subject, object, relation
    valid: Bool[Array, "*b m"]


class Layout(NamedTuple):
    """In the frame of the ground under the ego vehicle: x ahead and y to the left."""

    foot_m: Float[Array, "*b m 3"]  # the middle of a box's floor
    size_m: Float[Array, "*b m 3"]
    yaw_rad: Float[Array, "*b m"]
    steps_m: Float[Array, "*b m steps 2"]  # its way in each half second, in its own first frame
    shape: Float[Array, "*b m slices 2"]  # see `Boxes.shape`

    def numbers(self) -> Float[Array, "*b m numbers"]:
        turn = jnp.stack([jnp.sin(self.yaw_rad), jnp.cos(self.yaw_rad)], axis=-1)
        flat = (x.reshape(*self.yaw_rad.shape, -1) for x in (self.steps_m, self.shape))
        return (jnp.concatenate([self.foot_m, jnp.log(self.size_m), turn, *flat], axis=-1) - _MEAN) / _SCALE

    @classmethod
    def from_numbers(cls, numbers: Float[Array, "*b m numbers"]) -> Self:
        foot_m, size, turn, steps_m, shape = jnp.split(numbers * _SCALE + _MEAN, [3, 6, 8, 8 + 2 * STEPS], axis=-1)
        steps_m, shape = (x.reshape(*x.shape[:-1], -1, 2) for x in (steps_m, jnp.clip(shape, 0.1, 1)))
        return cls(foot_m, jnp.exp(size), jnp.arctan2(turn[..., 0], turn[..., 1]), steps_m, shape)


class LayoutFlow(nn.Module):
    """A transformer over object slots. Each pair's edges and offset bias its attention, and add to its message."""

    config: LayoutConfig

    @nn.compact
    def __call__(self, x: Float[Array, "b m numbers"], sigma: Float[Array, " b"], graph: Graph) -> Array:
        """The velocity, for `x = (1 - sigma) clean + sigma noise`."""
        c, is_ego = self.config, jnp.arange(x.shape[1]) == 0
        phase = sigma[:, None, None] * np.pi * 2.0 ** np.arange(5)
        time = nn.silu(nn.Dense(c.width)(jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], axis=-1)))
        tokens = nn.Dense(c.width)(x) + nn.Embed(len(MOTIONS), c.width)(graph.motion)
        tokens += nn.Embed(len(CLASSES) + 1, c.width)(jnp.where(is_ego, len(CLASSES), graph.kind))

        edges = jnp.concatenate([graph.edges, graph.edges.swapaxes(1, 2)], axis=-1).astype(x.dtype)
        tokens += nn.Dense(c.width)(edges[:, :, 0])  # most sentences place things against the ego vehicle
        offset = x[:, :, None, :8] - x[:, None, :, :8]
        pairs = nn.Dense(2 * c.pair_width)(jnp.concatenate([edges, offset], axis=-1))
        pairs = nn.silu(nn.Dense(c.pair_width)(nn.silu(pairs + nn.Dense(2 * c.pair_width)(time)[:, None])))

        def norm(tokens: Array) -> Array:
            shift, scale = jnp.split(nn.Dense(2 * c.width, kernel_init=nn.initializers.zeros)(time), 2, axis=-1)
            return nn.LayerNorm(use_bias=False, use_scale=False)(tokens) * (1 + scale) + shift

        for layer in range(c.depth):
            qkv = nn.Dense(3 * c.width, name=f"qkv{layer}")(norm(tokens))
            q, k, v = einops.rearrange(qkv, "b m (part heads d) -> part b m heads d", part=3, heads=c.heads)
            logits = jnp.einsum("bihd,bjhd->bijh", q, k) / np.sqrt(q.shape[-1]) + nn.Dense(c.heads)(pairs)
            weights = nn.softmax(logits, axis=2, where=graph.valid[:, None, :, None])
            heard = jnp.einsum("bijh,bjhd->bihd", weights, v), jnp.einsum("bijh,bijd->bihd", weights, pairs)
            tokens += nn.Dense(c.width, name=f"out{layer}")(jnp.concatenate(heard, -1).reshape(*x.shape[:2], -1))
            hidden = nn.silu(nn.Dense(2 * c.width, name=f"mlp_up{layer}")(norm(tokens)))
            tokens += nn.Dense(c.width, name=f"mlp_down{layer}")(hidden)
        return nn.Dense(NUMBERS, kernel_init=nn.initializers.zeros)(norm(tokens))

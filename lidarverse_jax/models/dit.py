"""The diffusion transformer. Teacher, causal model and student are this one network under different visibilities."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax import sharding
from lidarverse_jax.models import token_grid
from lidarverse_jax.models.dit_blocks import Block, Context, Heads, Linear, Modulation, Timing, Tokens, modulated_norm
from lidarverse_jax.models.visibility import Visibility, attend_to_frames, bidirectional
from lidarverse_kernels.dense import attention_saveable

Latents = Float[Array, "b t h w z"]

# What a block keeps for the backward pass, besides its input. It computes the rest again.
Saved = Literal["everything", "products", "attention", "nothing"]

_LAP = 1024  # frames
_POLICIES = {
    "products": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, attention_saveable
    ),
    "attention": attention_saveable,
    "nothing": None,
}


@dataclasses.dataclass(frozen=True)
class DiTConfig:
    """The defaults are the released size."""

    width: int = 2048
    depth: int = 28
    heads: int = 16
    mlp_ratio: int = 4
    modulation_rank: int = 256
    latent_channels: int = 64
    patch: tuple[int, int] = (1, 2)
    text_width: int = 1024  # 0 builds no cross-attention
    sensors: int = 3
    ego_state: bool = False
    # Rotary positions count the cells of a latent grid of this size, so a ray keeps its position on any other grid.
    rope_grid: tuple[int, int] | None = None
    rope_extrapolation: tuple[float, float, float] = (1.0, 3.0, 3.0)  # time, rows, columns
    time_scale: float = 0.001  # the sinusoids see 1000 sigma times this
    predicts: Literal["velocity", "clean"] = "velocity"
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    saved: Saved = "nothing"
    float8: bool = False  # a rollout's attention and MLP projections multiply in float8
    # Three helps for a small network.
    attention_groups: int = 1  # a head attends within one of so many parts of the scans, at that share of the cost
    directions: bool = False  # each token is told where it looks
    detail_width: int = 0  # see `Detail`

    def tokens(self, latent_shape: tuple[int, ...]) -> tuple[int, int]:
        """Their rows and columns."""
        return latent_shape[0] // self.patch[0], latent_shape[1] // self.patch[1]

    def groups(self, latent_shape: tuple[int, ...]) -> token_grid.Groups | None:
        count = self.attention_groups
        return token_grid.attention_groups(self.heads, count, *self.tokens(latent_shape)) if count > 1 else None

    def key_shape(self, frames: int, latent_shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """Of one layer's keys or values: heads, frames, tokens and a head's size."""
        tokens, count = math.prod(self.tokens(latent_shape)), self.attention_groups
        return self.heads * count, frames, tokens // count, self.width // self.heads


class Conditions(NamedTuple):
    """What a call is told besides its noisy latents. A dropped layout or geometry is a latent of zeros."""

    layout: Latents  # the map and boxes
    geometry: Latents  # the spatial memory
    known: Bool[Array, "b t"]  # observed frames, which come clean
    sensor: Int[Array, " b"]
    text: Float[Array, "b words text_width"] | None = None
    ego: Float[Array, "b t features"] | None = None

    def without(self, name: Literal["layout", "geometry", "text"]) -> Self:
        return self._replace(**{name: jnp.zeros_like(getattr(self, name))})

    def frames(self, index: Int[Array, " t"] | np.ndarray) -> Self:
        each = {name: getattr(self, name) for name in ("layout", "geometry", "known", "ego")}
        return self._replace(**jax.tree.map(lambda x: x[:, index], each))


def rotary_angles(config: DiTConfig, frames: Int[Array, " t"], rows: int, columns: int) -> Float[Array, "t n half"]:
    """For the tokens of a grid of latents. Row and column positions count latent cells, not tokens."""
    head = config.width // config.heads
    sizes = head - 4 * (head // 6), 2 * (head // 6), 2 * (head // 6)
    grid = zip((rows, columns), config.patch, config.rope_grid or (rows, columns), strict=True)
    places = (jnp.arange(0, side, patch) * (counted / side) for side, patch, counted in grid)
    positions = jnp.meshgrid(frames, *places, indexing="ij")
    parts = []
    for size, ratio, position in zip(sizes, config.rope_extrapolation, positions, strict=True):
        # The released weights were trained with these exponents rounded to bfloat16.
        exponent = (np.arange(0, size, 2) / size).astype(jnp.bfloat16).astype(np.float32)
        frequency = 1 / np.float32(10_000 * ratio ** (size / (size - 2))) ** exponent
        # Whole laps turn in fixed point, which wraps exactly, so a drive of any length keeps float32's precision.
        laps, rest = jnp.divmod(position.reshape(len(frames), -1, 1), _LAP)
        per_lap = (frequency.astype(np.float64) * _LAP / (2 * np.pi) % 1 * 2**32).astype(np.uint32)
        parts.append(rest * frequency + (laps.astype(jnp.uint32) * per_lap).astype(jnp.float32) * (2 * np.pi / 2**32))
    return jnp.concatenate(parts, axis=-1)


def _rounded(x: Float[Array, "*shape"], dtype: str) -> Float[Array, "*shape"]:
    """A cast to that type and back would do, but on a GPU, XLA leaves it out."""
    return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def time_input(config: DiTConfig, sigma: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """What the sinusoids see, rounded at each step as in the authors' bfloat16 runs."""
    return _rounded(config.time_scale * _rounded(1000 * sigma, config.dtype), config.dtype)


class Detail(nn.Module):
    """A head for each latent cell, which sees the cell's inputs and can pass them on. It starts as the geometry.

    A narrow token has no room to carry all that is known through the blocks, and so would blur what it only copies.
    """

    @nn.compact
    def __call__(self, features: Float[Array, "b t h w detail_width"], inputs: tuple[Latents, ...]) -> Latents:
        width, channels = features.shape[-1], inputs[0].shape[-1]
        features += Linear(width, name="inputs")(jnp.concatenate(inputs, axis=-1))
        value, gate = jnp.split(Linear(2 * width, name="up")(features), 2, axis=-1)
        out = Linear((1 + len(inputs)) * channels, zero=True, name="parts")(features + value * nn.silu(gate))
        own, *shares = jnp.split(out, 1 + len(inputs), axis=-1)
        return own + inputs[-1] + sum(share * x for share, x in zip(shares, inputs, strict=True))


class DiT(nn.Module):
    config: DiTConfig

    def setup(self) -> None:
        c = self.config
        self.embed = Linear(c.width)
        self.sensor_embedding = self.param("sensor_embedding", nn.initializers.zeros, (c.sensors, c.width))
        self.time_norm, self.time_in, self.time_out = nn.RMSNorm(), Linear(c.width), Linear(3 * c.width)
        self.ego_in, self.ego_out = Linear(c.modulation_rank), Linear(3 * c.width, zero=True)
        self.head_modulation = Modulation(c.modulation_rank, parts=2)
        self.head = Linear(c.patch[0] * c.patch[1] * (c.detail_width or c.latent_channels))
        self.directions, self.detail = Linear(c.width), Detail()

    def timing(self, sigma: Float[Array, "b t"], sensor: Int[Array, " b"]) -> Timing:
        c = self.config
        phase = time_input(c, sigma)[..., None] * 10_000 ** -np.linspace(0, 1, c.width // 2, endpoint=False)
        sinusoid = _rounded(jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], axis=-1), c.dtype)
        embedding = self.time_norm(sinusoid) + jnp.take(self.sensor_embedding, sensor, axis=0)[:, None]
        return Timing(embedding, self.time_out(nn.silu(self.time_in(sinusoid))))

    def ego_modulation(self, conditions: Conditions) -> Float[Array, "b t three_widths"]:
        """It adds to the time embedding's share of every modulation, so those can still be tabulated."""
        if conditions.ego is None or not self.config.ego_state:
            return jnp.zeros((1, 1, 3 * self.config.width))
        return self.ego_out(nn.silu(self.ego_in(conditions.ego)))

    def to_tokens(self, x: Latents, conditions: Conditions) -> Tokens:
        flags = jnp.pad(conditions.known[..., None, None, None], [(0, 0)] * 4 + [(0, 2)])  # two slots are always 0
        inputs = [x, conditions.layout, conditions.geometry, jnp.broadcast_to(flags, (*x.shape[:-1], 3))]
        i, j = self.config.patch
        patches = einops.rearrange(jnp.concatenate(inputs, -1), "b t (h i) (w j) c -> b t (h w) (c i j)", i=i, j=j)
        tokens = self.embed(patches.astype(self.config.dtype))
        if self.config.directions:
            features = token_grid.direction_features(*self.config.tokens(x.shape[2:]))
            tokens += self.directions(jnp.asarray(features, self.config.dtype))
        return tokens

    def to_latents(
        self, tokens: Tokens, modulation: Float[Array, "b t two_widths"], x: Latents, conditions: Conditions
    ) -> Latents:
        (shift, scale), (i, j) = jnp.split(modulation[:, :, None], 2, axis=-1), self.config.patch
        out = self.head(modulated_norm(tokens, shift, 1 + scale))
        out = einops.rearrange(out, "b t (h w) (i j c) -> b t (h i) (w j) c", h=x.shape[2] // i, i=i, j=j)
        return self.detail(out, (x, conditions.layout, conditions.geometry)) if self.config.detail_width else out

    @nn.compact
    def through(
        self,
        x: Latents,
        sigma: Float[Array, "b t"],
        conditions: Conditions,
        positions: Int[Array, " t"],
        attend: Callable[..., tuple[Heads, Any]],
        *past: Any,
        features: bool = False,
    ) -> tuple[Latents, Any]:
        """The prediction, and what else `attend(q, k, v, *past)` returns. That and `past` are stacked by layer."""
        c, timing = self.config, self.timing(sigma, conditions.sensor)
        timing = timing._replace(shared_modulation=timing.shared_modulation + self.ego_modulation(conditions))
        angle_rad = sharding.own_tokens(rotary_angles(c, positions, *x.shape[2:4]), 1)
        block: Any = Block if c.saved == "everything" else nn.remat(Block, prevent_cse=False, policy=_POLICIES[c.saved])
        in_axes = nn.broadcast, *[0] * len(past)
        stack = nn.scan(block, {"params": 0}, split_rngs={"params": True}, in_axes=in_axes, length=c.depth)
        context = Context(timing, angle_rad, conditions.text, c.groups(x.shape[2:]))
        tokens, extra = stack(c.heads, c.mlp_ratio, c.modulation_rank, attend, shows_tokens=features, name="blocks")(
            sharding.own_tokens(self.to_tokens(x, conditions), 2), context, *past
        )
        return self.to_latents(sharding.all_tokens(tokens, 2), self.head_modulation(timing), x, conditions), extra

    def __call__(
        self,
        x: Latents,
        sigma: Float[Array, "b t"],
        conditions: Conditions,
        positions: Int[Array, " t"] | None = None,
        visible: Visibility | None = None,
        features: bool = False,
    ) -> Latents:
        """The prediction for a whole clip, in which by default everything sees everything; or each block's tokens."""

        def attend(q: Heads, k: Heads, v: Heads) -> tuple[Heads, None]:
            return attend_to_frames(bidirectional(x.shape[1]) if visible is None else visible, q, k, v), None

        positions = jnp.arange(x.shape[1]) if positions is None else positions
        prediction, tokens = self.through(x, sigma, conditions, positions, attend, features=features)
        return tokens if features else prediction


def clean_estimate(config: DiTConfig, x: Latents, sigma: Float[Array, "b t"], prediction: Latents) -> Latents:
    """What a prediction says the clean latents are, for `x = (1 - sigma) clean + sigma noise`."""
    return prediction if config.predicts == "clean" else x - sigma[..., None, None, None] * prediction

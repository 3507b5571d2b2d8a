"""The diffusion transformer. Teacher, causal model and student are this one network under different visibilities."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax.models.dit_blocks import Block, Context, KeysValues, Modulation, linear, modulated_norm
from lidarverse_jax.models.visibility import Visibility, attend_to_frames, bidirectional

Latents = Float[Array, "b t h w z"]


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
    rope_extrapolation: tuple[float, float, float] = (1.0, 3.0, 3.0)  # time, rows, columns
    time_scale: float = 0.001  # the sinusoids see 1000 sigma times this
    predicts: Literal["velocity", "clean"] = "velocity"
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    remat: bool = True


class Conditions(NamedTuple):
    """What a call is told besides its noisy latents. A dropped layout or geometry is a latent of zeros."""

    layout: Latents  # the map and boxes
    geometry: Latents  # the spatial memory
    known: Bool[Array, "b t"]  # observed frames, which come clean
    sensor: Int[Array, " b"]
    text: Float[Array, "b words text_width"] | None = None


def rotary_angles(config: DiTConfig, frames: Int[Array, " t"], rows: int, columns: int) -> Float[Array, "t n half"]:
    """For a grid of tokens. Row and column positions count latent cells, not tokens."""
    head = config.width // config.heads
    sizes = head - 4 * (head // 6), 2 * (head // 6), 2 * (head // 6)
    positions = jnp.meshgrid(
        frames, jnp.arange(rows) * config.patch[0], jnp.arange(columns) * config.patch[1], indexing="ij"
    )
    parts = []
    for size, ratio, position in zip(sizes, config.rope_extrapolation, positions, strict=True):
        # The released weights were trained with these exponents rounded to bfloat16.
        exponent = (np.arange(0, size, 2) / size).astype(jnp.bfloat16).astype(np.float32)
        frequency = 1 / np.float32(10_000 * ratio ** (size / (size - 2))) ** exponent
        parts.append(position.reshape(len(frames), -1, 1) * frequency)
    return jnp.concatenate(parts, axis=-1)


def time_input(config: DiTConfig, sigma: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """What the sinusoids see, rounded at each step as in the authors' bfloat16 runs."""
    timestep = (1000 * sigma).astype(config.dtype).astype(jnp.float32)
    return (config.time_scale * timestep).astype(config.dtype).astype(jnp.float32)


class DiT(nn.Module):
    config: DiTConfig

    @nn.compact
    def __call__(
        self,
        x: Latents,
        sigma: Float[Array, "b t"],
        conditions: Conditions,
        positions: Int[Array, " t"] | None = None,
        visible: Visibility | None = None,
        past: KeysValues | None = None,
    ) -> tuple[Latents, KeysValues]:
        """Returns the prediction, and these frames' keys and values, stacked over the blocks as `past` is.

        `visible` covers the past frames and then these; by default everything sees everything.
        """
        c = self.config
        frames, rows, columns = x.shape[1], x.shape[2] // c.patch[0], x.shape[3] // c.patch[1]
        patch = {"i": c.patch[0], "j": c.patch[1]}
        flags = jnp.pad(conditions.known[..., None, None, None], [(0, 0)] * 4 + [(0, 2)])  # two slots are always 0
        inputs = [x, conditions.layout, conditions.geometry, jnp.broadcast_to(flags, (*x.shape[:-1], 3))]
        tokens = einops.rearrange(jnp.concatenate(inputs, -1), "b t (h i) (w j) c -> b t (h w) (c i j)", **patch)
        tokens = linear(c.width, "embed", c.dtype)(tokens)

        phase = time_input(c, sigma)[..., None] * 10_000 ** -np.linspace(0, 1, c.width // 2, endpoint=False)
        sinusoid = jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], axis=-1).astype(c.dtype).astype(jnp.float32)
        sensor = self.param("sensor_embedding", nn.initializers.zeros, (c.sensors, c.width))[conditions.sensor]
        context = Context(
            embedding=nn.RMSNorm(name="time_norm")(sinusoid) + sensor[:, None],
            shared_modulation=linear(3 * c.width, "time_out")(nn.silu(linear(c.width, "time_in")(sinusoid))),
            angle_rad=rotary_angles(c, jnp.arange(frames) if positions is None else positions, rows, columns)[
                :, :, None
            ],
            text=conditions.text,
        )

        block: Any = nn.remat(Block, prevent_cse=False) if c.remat else Block
        stack = nn.scan(block, {"params": 0}, split_rngs={"params": True}, in_axes=(0, nn.broadcast), length=c.depth)
        attention = functools.partial(attend_to_frames, bidirectional(frames) if visible is None else visible)
        tokens, present = stack(c.heads, c.mlp_ratio, c.modulation_rank, attention, name="blocks")(
            tokens, past, context
        )

        shift, scale = Modulation(c.modulation_rank, parts=2, name="head_modulation")(context)
        out = linear(c.patch[0] * c.patch[1] * c.latent_channels, "head")(modulated_norm(tokens, shift, 1 + scale))
        return einops.rearrange(out, "b t (h w) (i j c) -> b t (h i) (w j) c", h=rows, **patch), present


def clean_estimate(config: DiTConfig, x: Latents, sigma: Float[Array, "b t"], prediction: Latents) -> Latents:
    """What a prediction says the clean latents are, for `x = (1 - sigma) clean + sigma noise`."""
    return prediction if config.predicts == "clean" else x - sigma[..., None, None, None] * prediction

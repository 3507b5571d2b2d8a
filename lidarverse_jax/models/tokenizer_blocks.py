"""The tokenizer's residual sub-layers, on tokens of shape (batch, frames, rows, columns, width)."""

import math

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_jax.models.layers import attend, gelu, rotate_halves
from lidarverse_kernels import neighborhood_attention

Tokens = Float[Array, "b t h w c"]
KeysValues = tuple[Float[Array, "b frames h w c"], Float[Array, "b frames h w c"]]

uniform_by_fan_in = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def linear(features: int, name: str, *, zero: bool = False) -> nn.Dense:
    return nn.Dense(
        features, use_bias=False, kernel_init=nn.initializers.zeros if zero else uniform_by_fan_in, name=name
    )


def _qkv(x: Tokens) -> list[Tokens]:
    return jnp.split(linear(3 * x.shape[-1], "qkv")(nn.RMSNorm(name="norm")(x)), 3, axis=-1)


def rotary_frequencies(heads: int, count: int, highest: int) -> Float[Array, "heads count"]:
    """Whole numbers, which keep the rotation continuous across the seam, spread geometrically over the heads."""
    exponent = np.linspace(0, 1, heads * count).reshape(count, heads).T
    return jnp.asarray(np.round(highest**exponent), jnp.float32)


class FeedForward(nn.Module):
    ratio: int

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]
        value, gate = jnp.split(linear(2 * self.ratio * width, "up")(nn.RMSNorm(name="norm")(x)), 2, axis=-1)
        return x + linear(width, "down", zero=True)(value * gelu(gate))


class SpatialAttention(nn.Module):
    """Cosine attention within each frame, with a learned temperature for each head."""

    heads: int
    window: tuple[int, int] | None  # None attends over the whole frame
    pixels_per_token: int
    highest_frequency: tuple[int, int]

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        q, k, v = (einops.rearrange(part, "b t h w (n d) -> (b t) h w n d", n=self.heads) for part in _qkv(x))
        log_temperature = self.param("log_temperature", nn.initializers.constant(math.log(10)), (self.heads,))
        temperature = jnp.exp(jnp.minimum(log_temperature, math.log(100)))[:, None]
        angles = self._angles(q.shape[1], q.shape[2], q.shape[-1] // 4)
        q, k = (
            rotate_halves(u * jax.lax.rsqrt(jnp.maximum((u * u).sum(-1, keepdims=True), 1e-12)), angles) for u in (q, k)
        )
        if self.window is None:
            q, k, v = (einops.rearrange(u, "b h w n d -> b (h w) n d") for u in (q * temperature, k, v))
            out = attend(q, k, v, scale=1.0)
        else:
            out = neighborhood_attention(q * temperature, k, v, window=self.window, scale=1.0)
        return x + linear(x.shape[-1], "out", zero=True)(out.reshape(x.shape))

    def _angles(self, rows: int, columns: int, count: int) -> Float[Array, "h w heads half"]:
        """Positions come from the pixel grid, never from real beam angles."""
        parts = []
        for axis, size, span, highest in zip(
            ("row", "column"), (rows, columns), (1, 2), self.highest_frequency, strict=True
        ):
            frequency = self.variable("tables", f"{axis}_frequency", rotary_frequencies, self.heads, count, highest)
            centre = (np.arange(size) + 0.5 - 0.5 / self.pixels_per_token) / size
            parts.append((np.pi * span * (0.5 - centre)).astype(np.float32)[:, None, None] * frequency.value)
        return jnp.concatenate(jnp.broadcast_arrays(parts[0][:, None], parts[1][None]), axis=-1)


class TemporalAttention(nn.Module):
    """Attention over frames at each token position. It has no position encoding."""

    heads: int

    @nn.compact
    def __call__(self, x: Tokens, past: KeysValues | None, visible: Bool[Array, "t keys"]) -> tuple[Tokens, KeysValues]:
        """Also returns these frames' keys and values. `visible` covers the past frames, then these."""
        q, k, v = _qkv(x)
        keys, values = (k, v) if past is None else (jnp.concatenate(p, axis=1) for p in zip(past, (k, v), strict=True))
        q, keys, values = (einops.rearrange(u, "b t h w (n d) -> b h w t n d", n=self.heads) for u in (q, keys, values))
        out = einops.rearrange(attend(q, keys, values, visible), "b h w t n d -> b t h w (n d)")
        return x + linear(x.shape[-1], "out", zero=True)(out), (k, v)

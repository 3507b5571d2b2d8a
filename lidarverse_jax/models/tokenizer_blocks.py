"""The tokenizer's residual sub-layers, on tokens of shape (batch, frames, rows, columns, width)."""

import functools
import math
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_jax.models.layers import gelu, rotate_halves
from lidarverse_kernels import dense_attention, devices, neighborhood_attention

Tokens = Float[Array, "b t h w c"]
KeysValues = tuple[Float[Array, "b frames tokens c"], Float[Array, "b frames tokens c"]]

uniform_by_fan_in = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def linear(features: int, name: str, dtype: Any = jnp.float32, *, zero: bool = False) -> nn.Dense:
    """A product of operands in `dtype`, summed in float32."""
    return nn.Dense(
        features,
        use_bias=False,
        dtype=dtype,
        kernel_init=nn.initializers.zeros if zero else uniform_by_fan_in,
        dot_general=functools.partial(jax.lax.dot_general, preferred_element_type=jnp.float32),
        name=name,
    )


def _qkv(x: Tokens, dtype: Any) -> list[Tokens]:
    return jnp.split(linear(3 * x.shape[-1], "qkv", dtype)(nn.RMSNorm(name="norm")(x)).astype(dtype), 3, axis=-1)


def rotary_frequencies(heads: int, count: int, highest: int) -> Float[Array, "heads count"]:
    """Whole numbers, which keep the rotation continuous across the seam, spread geometrically over the heads."""
    exponent = np.linspace(0, 1, heads * count).reshape(count, heads).T
    return jnp.asarray(np.round(highest**exponent), jnp.float32)


class FeedForward(nn.Module):
    ratio: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]
        both = linear(2 * self.ratio * width, "up", self.dtype)(nn.RMSNorm(name="norm")(x)).astype(self.dtype)
        value, gate = jnp.split(both.astype(jnp.float32), 2, axis=-1)
        largest = float(jnp.finfo(self.dtype).max)  # this is the only operand that no norm keeps within float16
        hidden = value * gelu(gate)
        hidden = jnp.clip(hidden, -largest, largest) if self.dtype == "float16" else hidden
        return x + linear(width, "down", self.dtype, zero=True)(hidden)


class SpatialAttention(nn.Module):
    """Cosine attention within each frame, with a learned temperature for each head."""

    heads: int
    window: tuple[int, int] | None  # None attends over the whole frame
    pixels_per_token: int
    highest_frequency: tuple[int, int]
    dtype: Any

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        q, k, v = (
            einops.rearrange(part, "b t h w (n d) -> (b t) h w n d", n=self.heads) for part in _qkv(x, self.dtype)
        )
        log_temperature = self.param("log_temperature", nn.initializers.constant(math.log(10)), (self.heads,))
        temperature = jnp.exp(jnp.minimum(log_temperature, math.log(100)))[:, None]
        angles = self._angles(q.shape[1], q.shape[2], q.shape[-1] // 4)

        def turned(u: Array, length: Array | float) -> Array:
            wide = u.astype(jnp.float32)
            unit = wide * jax.lax.rsqrt(jnp.maximum((wide * wide).sum(-1, keepdims=True), 1e-12))
            return (rotate_halves(unit, angles) * length).astype(self.dtype)

        q, k = turned(q, temperature), turned(k, 1.0)
        if self.window is None:
            out = dense_attention(*(einops.rearrange(u, "b h w n d -> b n (h w) d") for u in (q, k, v)), scale=1.0)
            out = out.swapaxes(1, 2)
        else:
            out = neighborhood_attention(q, k, v, window=self.window, scale=1.0)
        return x + linear(x.shape[-1], "out", self.dtype, zero=True)(out.reshape(x.shape))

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
    dtype: Any

    @nn.compact
    def __call__(self, x: Tokens, past: KeysValues | None, visible: Bool[Array, "t keys"]) -> tuple[Tokens, KeysValues]:
        """Also returns these frames' keys and values. `visible` covers the past frames, then these."""
        q, k, v = (jax.lax.collapse(part, 2, 4) for part in _qkv(x, self.dtype))

        def by_head(u: Array) -> Array:
            return u.reshape(*u.shape[:-1], self.heads, -1).astype(jnp.float32)

        # A stream has too few queries for a GPU's matrix units. As sums of products, its past is read where it lies;
        # as matrix products it would be copied into another layout.
        as_matrices = past is None or devices.platform() != "gpu"

        def scores(keys: Array) -> Float[Array, "b t s p n"]:
            if as_matrices:
                return jnp.einsum("btpnd,bspnd->btspn", by_head(q), by_head(keys))
            return (by_head(q)[:, :, None] * by_head(keys)[:, None]).sum(axis=-1)

        def mixed(weights: Float[Array, "b t s p n"], values: Array) -> Float[Array, "b t p n d"]:
            if as_matrices:
                return jnp.einsum("btspn,bspnd->btpnd", weights, by_head(values))
            return (weights[..., None] * by_head(values)[:, None]).sum(axis=2)

        keys, values = ([k], [v]) if past is None else ([past[0], k], [past[1], v])
        logits = jnp.concatenate([scores(part) for part in keys], axis=2) * (x.shape[-1] / self.heads) ** -0.5
        weights = jax.nn.softmax(jnp.where(visible[..., None, None], logits, -1e30), axis=2)
        shares = jnp.split(weights, [part.shape[1] for part in keys[:-1]], axis=2)
        out = functools.reduce(jnp.add, map(mixed, shares, values))
        return x + linear(x.shape[-1], "out", self.dtype, zero=True)(out.reshape(x.shape)), (k, v)

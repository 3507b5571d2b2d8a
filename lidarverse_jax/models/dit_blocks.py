"""One block of the diffusion transformer, on tokens of shape (batch, frames, tokens, width)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_jax.models.layers import attend, gelu, rotate_halves

Tokens = Float[Array, "b t n width"]
Heads = Float[Array, "b t n heads d"]
KeysValues = tuple[Heads, Heads]


def _cut_normal(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    return jax.random.truncated_normal(key, -3, 3, shape, dtype) * shape[0] ** -0.5


def linear(features: int, name: str, dtype: Any = jnp.float32, *, zero: bool = False) -> nn.Dense:
    return nn.Dense(features, False, dtype, kernel_init=nn.initializers.zeros if zero else _cut_normal, name=name)


def modulated_norm(x: Tokens, shift: Array, gain: Array) -> Tokens:
    """Layer norm in float32, with a shift and a gain for each frame."""
    centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6) * gain + shift


class Context(NamedTuple):
    """What every block of one call shares."""

    embedding: Float[Array, "b t width"]  # of the noise level and the sensor
    shared_modulation: Float[Array, "b t three_widths"]
    angle_rad: Float[Array, "t n 1 half"]
    text: Float[Array, "b words text_width"] | None


class Modulation(nn.Module):
    """A low-rank correction to the shared shift, scale and gate."""

    rank: int
    parts: int = 3

    @nn.compact
    def __call__(self, context: Context) -> list[Float[Array, "b t 1 width"]]:
        size = self.parts * context.embedding.shape[-1]
        own = linear(size, "up", zero=True)(linear(self.rank, "down")(nn.silu(context.embedding)))
        return jnp.split((own + context.shared_modulation[..., :size])[:, :, None], self.parts, axis=-1)


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Tokens, source: Array, mix: Callable[[Heads, Array, Array], Any]) -> tuple[Tokens, Any]:
        """`mix(q, k, v)` returns the attended values, and anything else to hand back."""
        width = x.shape[-1]
        q, k, v = (
            einops.rearrange(linear(width, name, x.dtype)(u), "... (heads d) -> ... heads d", heads=self.heads)
            for name, u in (("q", x), ("k", source), ("v", source))
        )
        out, extra = mix(nn.RMSNorm(dtype=x.dtype, name="q_norm")(q), nn.RMSNorm(dtype=x.dtype, name="k_norm")(k), v)
        return linear(width, "out", x.dtype)(out.reshape(x.shape)), extra


class Block(nn.Module):
    heads: int
    mlp_ratio: int
    rank: int
    self_attention: Callable[[Heads, Heads, Heads, KeysValues | None], Heads]

    @nn.compact
    def __call__(self, x: Tokens, past: KeysValues | None, context: Context) -> tuple[Tokens, KeysValues]:
        def modulate(x: Tokens, name: str) -> tuple[Tokens, Array]:
            shift, scale, gate = (part.astype(x.dtype) for part in Modulation(self.rank, name=name)(context))
            return modulated_norm(x, shift, 1 + scale).astype(x.dtype), gate

        def over_frames(q: Heads, k: Heads, v: Heads) -> tuple[Heads, KeysValues]:
            q, k = rotate_halves(q, context.angle_rad), rotate_halves(k, context.angle_rad)
            return self.self_attention(q, k, v, past), (k, v)

        def over_text(q: Heads, k: Array, v: Array) -> tuple[Array, None]:
            return attend(jax.lax.collapse(q, 1, 3), k, v), None

        h, gate = modulate(x, "self_modulation")
        update, present = Attention(self.heads, name="self_attention")(h, h, over_frames)
        x += gate * update
        if context.text is not None:  # zero text adds exactly nothing, so no text skips the sub-layer
            h, gate = modulate(x, "cross_modulation")
            x += gate * Attention(self.heads, name="cross_attention")(h, context.text, over_text)[0]
        h, gate = modulate(x, "mlp_modulation")
        hidden = gelu(linear(self.mlp_ratio * x.shape[-1], "mlp_up", x.dtype)(h))
        return x + gate * linear(x.shape[-1], "mlp_down", x.dtype)(hidden), present

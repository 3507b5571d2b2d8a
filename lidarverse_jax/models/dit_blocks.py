"""One block of the diffusion transformer, on tokens of shape (batch, frames, tokens, width)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_jax import sharding
from lidarverse_jax.models import float8, token_grid
from lidarverse_jax.models.layers import cpu_product, gelu, rotate_halves
from lidarverse_kernels import dense_attention, devices

Tokens = Float[Array, "b t n width"]
Heads = Float[Array, "b heads t n d"]


def _cut_normal(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.truncated_normal(key, -3, 3, shape) * shape[0] ** -0.5


class Linear(nn.Module):
    """A product in the type of its input, with no bias. Its kernel may be quantised, or sharded."""

    features: int
    zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens n"], bound: Array | None = None) -> Float[Array, "*tokens features"]:
        initial = nn.initializers.zeros if self.zero else _cut_normal
        kernel = self.variable("params", "kernel", lambda: initial(self.make_rng(), (x.shape[-1], self.features))).value
        if isinstance(kernel, float8.Quantised):
            return float8.project(x, kernel, bound)
        product = cpu_product if devices.platform() == "cpu" else jnp.matmul
        return product(x, sharding.whole(kernel, x.dtype))


def modulated_norm(x: Tokens, shift: Array, gain: Array) -> Tokens:
    """Layer norm in float32, with a shift and a gain for each frame."""
    centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6) * gain + shift


class Timing(NamedTuple):
    """What the modulations are made from."""

    embedding: Float[Array, "b t width"]  # of the noise level and the sensor
    shared_modulation: Float[Array, "b t three_widths"]


class Context(NamedTuple):
    """What a block is told besides its tokens."""

    timing: Timing | Mapping[str, Float[Array, "b t three_widths"]]  # or its modulations themselves, by name
    angle_rad: Float[Array, "t n half"]
    text: Float[Array, "b words text_width"] | None
    groups: token_grid.Groups | None = None


class Modulation(nn.Module):
    """A low-rank correction to the shared shift, scale and gate."""

    rank: int
    parts: int = 3

    @nn.compact
    def __call__(self, timing: Timing) -> Float[Array, "b t widths"]:
        size = self.parts * timing.embedding.shape[-1]
        own = Linear(size, zero=True, name="up")(Linear(self.rank, name="down")(nn.silu(timing.embedding)))
        return own + timing.shared_modulation[..., :size]


class Attention(nn.Module):
    heads: int
    fused: bool = False  # q, k and v come from one kernel
    starts_silent: bool = False

    @nn.compact
    def __call__(self, x: Tokens, source: Array, mix: Callable[[Heads, Array, Array], Any]) -> tuple[Tokens, Any]:
        """`mix(q, k, v)` returns the attended values, and anything else to hand back."""
        width = x.shape[-1]
        if self.fused:
            parts = jnp.split(Linear(3 * width, name="qkv")(x), 3, axis=-1)
        else:
            parts = [Linear(width, name=name)(u) for name, u in (("q", x), ("k", source), ("v", source))]
        q, k, v = (einops.rearrange(part, "b ... (heads d) -> b heads ... d", heads=self.heads) for part in parts)
        out, extra = mix(nn.RMSNorm(dtype=x.dtype, name="q_norm")(q), nn.RMSNorm(dtype=x.dtype, name="k_norm")(k), v)
        return Linear(width, self.starts_silent, name="out")(
            einops.rearrange(out, "b heads t n d -> b t n (heads d)")
        ), extra


class Block(nn.Module):
    heads: int
    mlp_ratio: int
    rank: int
    self_attention: Callable[..., tuple[Heads, Any]]  # (q, k, v, *past). What else it returns, the block returns
    fused: bool = False
    shows_tokens: bool = False  # it returns its tokens instead, so that a scan stacks them

    @nn.compact
    def __call__(self, x: Tokens, context: Context, *past: Any) -> tuple[Tokens, Any]:
        def modulate(x: Tokens, name: str) -> tuple[Tokens, Array]:
            timing = context.timing
            values = Modulation(self.rank, name=name)(timing) if isinstance(timing, Timing) else timing[name]
            shift, scale, gate = jnp.split(values[:, :, None].astype(x.dtype), 3, axis=-1)
            return modulated_norm(x, shift, 1 + scale).astype(x.dtype), gate

        def over_frames(q: Heads, k: Heads, v: Heads) -> tuple[Heads, Any]:
            turned = rotate_halves(q, context.angle_rad), rotate_halves(k, context.angle_rad), v
            whole = [sharding.trade(u, split=1, join=3) for u in turned]
            if context.groups is None:
                out, extra = self.self_attention(*whole, *past)
            else:
                groups = sharding.own_tokens(jnp.asarray(context.groups), 0)  # those of this device's heads
                out, extra = self.self_attention(*(token_grid.grouped(u, groups) for u in whole), *past)
                out = token_grid.ungrouped(out, groups)
            return sharding.trade(out, split=3, join=1), extra

        def over_text(q: Heads, k: Array, v: Array) -> tuple[Heads, None]:
            return dense_attention(jax.lax.collapse(q, 2, 4), k, v).reshape(q.shape), None

        h, gate = modulate(x, "self_modulation")
        update, extra = Attention(self.heads, self.fused, name="self_attention")(h, h, over_frames)
        x += gate * update
        if context.text is not None:  # zero text adds exactly nothing, so no text skips the sub-layer
            h, gate = modulate(x, "cross_modulation")
            attention = Attention(self.heads, starts_silent=True, name="cross_attention")
            x += gate * attention(h, context.text.astype(x.dtype), over_text)[0]
        h, gate = modulate(x, "mlp_modulation")
        hidden = Linear(self.mlp_ratio * x.shape[-1], name="mlp_up")(h)
        # A float8 scale that was taken from the GELU itself would have it computed twice.
        x += gate * Linear(x.shape[-1], name="mlp_down")(gelu(hidden), bound=hidden)
        return x, sharding.all_tokens(x, 2) if self.shows_tokens else extra

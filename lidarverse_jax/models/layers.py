"""Pieces that the tokenizer and the DiT share."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rotate_halves(x: Float[Array, "... d"], angle_rad: Float[Array, "... half"]) -> Float[Array, "... d"]:
    """Rotary positions that pair dimension m with m + d/2. Angles reach hundreds of radians, so this is float32."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angle_rad), jnp.sin(angle_rad)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact form, which the released weights need. It is spelt with erf because erfc is far slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)

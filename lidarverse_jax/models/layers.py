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


@jax.custom_vjp
def cpu_product(x: Float[Array, "*tokens n"], kernel: Float[Array, "n m"]) -> Float[Array, "*tokens m"]:
    """`x @ kernel`. Left to itself, XLA takes the kernel's gradient on a CPU in a form that is three times as slow."""
    return x @ kernel


def _product_gradients(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (x, kernel), apart = saved, jax.lax.optimization_barrier
    narrow, wide = sorted((apart(u.reshape(-1, u.shape[-1])) for u in (x, cotangent)), key=lambda u: u.shape[-1])
    summed = apart(apart(narrow.T) @ wide)
    return cotangent @ kernel.T, summed if kernel.shape[0] <= kernel.shape[1] else summed.T


cpu_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_gradients)

"""Matrix products in float8 (e4m3), with a scale for each token and for each output channel."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

_LARGEST = float(jnp.finfo(jnp.float8_e4m3fn).max)


class Quantised(NamedTuple):
    """Rows of numbers. A kernel is stored as (out, in), the only layout that Hopper multiplies in float8."""

    values: Float[Array, "*rows n"]
    scale: Float[Array, "*rows 1"]


def quantise(rows: Float[Array, "*rows n"], bound: Float[Array, "*rows n"] | None = None) -> Quantised:
    """The scale is that of `bound`, if given: numbers that are no smaller in size, and cheaper to come by."""
    wide, sizes = rows.astype(jnp.float32), jnp.abs(rows if bound is None else bound).astype(jnp.float32)
    scale = jnp.maximum(sizes.max(axis=-1, keepdims=True), 1e-12) / _LARGEST
    # The type has no infinity, so a value that rounding took past the largest would become NaN.
    return Quantised(jnp.clip(wide * (1 / scale), -_LARGEST, _LARGEST).astype(jnp.float8_e4m3fn), scale)


def project(x: Float[Array, "*tokens n"], kernel: Quantised, bound: Array | None = None) -> Float[Array, "*tokens out"]:
    tokens = quantise(x, bound)
    product = jnp.einsum("...n,on->...o", tokens.values, kernel.values, preferred_element_type=x.dtype)
    return (product * (tokens.scale * kernel.scale[:, 0])).astype(x.dtype)

"""Errors of decoded range images that ask for whole, sharp surfaces where a plain distance would settle for a blur."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_jax.rendering.points import shifted

Images = Float[Array, "*b rows columns"]

_OFFSETS = (0, 1), (0, 4), (0, 16), (1, 0), (4, 0)


def distance(error: Images, scale: float) -> Images:
    """L1 or, with a scale, its logarithm beyond that. Then one of two likely surfaces costs less than their middle."""
    return scale * jnp.log1p(jnp.abs(error) / scale) if scale else jnp.abs(error)


def slope_error(error: Images, returned: Images, scale: float) -> Images:
    """How the error differs between returns, near and far apart.

    In log range, a wall's slopes are the same at any distance. So this keeps it straight where its distance is a guess.
    """
    each = (distance(shifted(error, *step) - error, scale) * shifted(returned, *step) for step in _OFFSETS)
    return returned * sum(each)

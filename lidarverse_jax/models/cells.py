"""Masks on the latent grid, from range images."""

import einops
import jax.numpy as jnp
from jaxtyping import Array, Bool

from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.rendering.points import shifted

_SIDES = (0, 1), (0, -1), (1, 0), (-1, 0)


def _share(config: ModelConfig, pixels: Bool[Array, "b t rows columns"]) -> Array:
    side = config.tokenizer.compression
    return einops.reduce(pixels.astype(jnp.float32), "b t (h i) (w j) -> b t h w", "mean", i=side, j=side)


def around(config: ModelConfig, pixels: Bool[Array, "b t rows columns"]) -> Bool[Array, "b t h w 1"]:
    """The cells that hold any of these pixels, and their neighbours, across the seam too."""
    touched = _share(config, pixels) > 0
    return jnp.array([shifted(touched, i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)]).any(axis=0)[..., None]


def detailed(config: ModelConfig, range_m: codec.Clips) -> Bool[Array, "b t h w 1"]:
    """Cells in which over a quarter of the pixels have a Laplacian above its deviation over the scan."""
    grey, returned = jnp.moveaxis(codec.to_pixels(config, range_m)[..., :2], -1, 0)
    whole = returned * jnp.array([shifted(returned, *side) for side in _SIDES]).min(axis=0) > 0
    laplacian = jnp.abs(sum(shifted(grey, *side) for side in _SIDES) - 4 * grey)
    return _share(config, whole & (laplacian > laplacian.std((2, 3), keepdims=True, where=whole)))[..., None] > 0.25

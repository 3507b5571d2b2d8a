"""From noise to clean latents."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import Latents

Level = TypeVar("Level", np.ndarray, Array)


def shift_level(level: Level, shift: float) -> Level:
    return shift * level / (1 + (shift - 1) * level)


def ladder(sampler: Sampler) -> Float[np.ndarray, " levels"]:
    """The noise levels, from exactly 1 down to 0."""
    return shift_level(np.linspace(1, 0, sampler.steps + 1), sampler.shift).astype(np.float32)


def sample(
    sampler: Sampler,
    denoise: Callable[[Latents, Float[Array, "b t"]], Latents],
    observed: Latents,
    known: Bool[Array, "b t"],
    key: Array,
) -> Latents:
    """Walk down the ladder. `denoise(x, sigma)` estimates the clean latents. Known frames are never noised."""
    levels, keep = jnp.asarray(ladder(sampler)), known[..., None, None, None]

    def noise(step: Array | int) -> Latents:
        return jax.random.normal(jax.random.fold_in(key, step), observed.shape)

    def descend(step: Array, x: Latents) -> Latents:
        sigma, lower = levels[step], levels[step + 1]
        clean = denoise(x, jnp.where(known, 0, sigma))
        implied_noise = clean + (x - clean) / sigma
        blend = (1 - sampler.eta) * implied_noise + sampler.eta * noise(step + 1)
        return jnp.where(keep, observed, (1 - lower) * clean + lower * blend)

    return jax.lax.fori_loop(0, sampler.steps, descend, jnp.where(keep, observed, noise(0)))

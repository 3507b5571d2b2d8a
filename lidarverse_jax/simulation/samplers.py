"""From noise to clean latents."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import Conditions, Latents


def shift_level[Level: (np.ndarray, Array)](level: Level, shift: float) -> Level:
    return shift * level / (1 + (shift - 1) * level)


def ladder(sampler: Sampler) -> Float[np.ndarray, " levels"]:
    """The noise levels, from exactly 1 down to 0."""
    even = np.linspace(1, 0, max(sampler.steps, sampler.ladder_steps) + 1)
    return shift_level(np.append(even[: sampler.steps], 0), sampler.shift).astype(np.float32)


def noised(clean: Latents, sigma: Float[Array, "*#b #t"] | float, key: Array) -> Latents:
    return clean + jnp.asarray(sigma)[..., None, None, None] * (jax.random.normal(key, clean.shape) - clean)


def with_noised_geometry(conditions: Conditions, sigma: Float[Array, "b t"] | float, key: Array) -> Conditions:
    """Geometry that is dropped stays all zeros."""
    there = conditions.geometry.any(axis=(2, 3, 4))
    return conditions._replace(geometry=noised(conditions.geometry, sigma * there, key))


def sample[Carry](
    sampler: Sampler,
    denoise: Callable[[Latents, Int[Array, "b t"], Carry], tuple[Latents, Carry]],
    carry: Carry,
    observed: Latents,
    known: Bool[Array, "b t"],
    key: Array,
    steps: Int[Array, ""] | None = None,
    held: Bool[Array, "b t h w 1"] | None = None,
    detailed: Callable[[Latents], Bool[Array, "b t h w 1"]] | None = None,
) -> tuple[Latents, Carry]:
    """Walk down the ladder, or only so many `steps` of it. Known frames are never noised.

    `denoise(x, level, carry)` estimates the clean latents, given each frame's place on the ladder. `held` cells end
    as `observed`, and follow the ladder there so that the others can fit them. Noise is reinjected in the cells that
    are `detailed` in a first estimate.
    """
    levels, keep = jnp.asarray(ladder(sampler)), known[..., None, None, None]

    def noise(step: Array | int) -> Latents:
        return jax.random.normal(jax.random.fold_in(key, step), observed.shape)

    def descend(step: Array, state: tuple[Latents, Carry]) -> tuple[Latents, Carry]:
        (x, carry), sigma, lower = state, levels[step], levels[step + 1]
        level = jnp.where(known, sampler.steps, step)
        if detailed:
            clean, carry = denoise(x, level, carry)
            x += sampler.reinjection * (detailed(clean) & ~keep) * noise(step + sampler.steps + 1)
        clean, carry = denoise(x, level, carry)
        clean = clean if held is None else jnp.where(held, observed, clean)
        implied_noise = clean + (x - clean) / sigma
        blend = (1 - sampler.eta) * implied_noise + sampler.eta * noise(step + 1)
        return jnp.where(keep, observed, (1 - lower) * clean + lower * blend), carry

    start = jnp.where(keep, observed, noise(0)), carry
    return jax.lax.fori_loop(0, sampler.steps if steps is None else steps, descend, start)

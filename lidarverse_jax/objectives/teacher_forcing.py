"""Causal initialisation: the flow loss, with each noisy block reading the clean blocks before it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_jax.models import visibility
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import DiT, Latents
from lidarverse_jax.objectives.flow import Flow, LatentClips


@dataclasses.dataclass(frozen=True)
class TeacherForcing(Flow):
    sampler: Sampler = Sampler(steps=35, frames=21)
    history: Literal["frame", "block"] = "frame"  # see `visibility.teacher_forcing`
    # In half of the steps, move the first frame up to this far into the past, where a long rollout leaves its sink.
    sink_gap: int = 0

    def predict(
        self,
        network: DiT,
        variables: Variables,
        noisy: Latents,
        sigma: Float[Array, "b t"],
        clips: LatentClips,
        key: Array,
    ) -> Latents:
        frames = noisy.shape[1]
        # No noisy frame reads the last block's clean copy, so that is left out.
        read = int((visibility.block_of(frames) < visibility.block_of(frames)[-1]).sum())
        kept = [*range(read), *range(frames, 2 * frames)]

        def packed(clean: Array, noised: Array) -> Array:
            return jnp.concatenate([clean[:, :read], noised], axis=1)

        gap = jnp.maximum(jax.random.randint(key, (), -self.sink_gap, self.sink_gap + 1), 0)
        positions = jnp.arange(frames).at[1:].add(gap)[None]
        per_frame = {name: getattr(clips.conditions, name) for name in ("layout", "geometry", "known")}
        out: Any = network.apply(
            variables,
            packed(clips.clean, noisy),
            packed(jnp.zeros_like(sigma), sigma),
            clips.conditions._replace(**{name: packed(value, value) for name, value in per_frame.items()}),
            packed(positions, positions)[0],
            visibility.teacher_forcing(frames, self.history)[kept, :][:, kept],
        )
        return out[:, read:]

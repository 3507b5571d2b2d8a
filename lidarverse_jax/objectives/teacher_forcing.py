"""Causal initialisation: the flow loss, with each noisy block reading the clean blocks before it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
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

    def visible(self, frames: int) -> visibility.Visibility:
        # No noisy frame reads the last block's clean copy, so that is left out.
        read = int((visibility.block_of(frames) < visibility.block_of(frames)[-1]).sum())
        kept = [*range(read), *range(frames, 2 * frames)]
        return visibility.teacher_forcing(frames, self.history)[kept, :][:, kept]

    def predict(
        self,
        network: DiT,
        variables: Variables,
        noisy: Latents,
        sigma: Float[Array, "b t"],
        clips: LatentClips,
        key: Array,
    ) -> Latents:
        visible = self.visible(frames := noisy.shape[1])
        read = len(visible) - frames
        index = np.array([*range(read), *range(frames)])
        gap = jnp.maximum(jax.random.randint(key, (), -self.sink_gap, self.sink_gap + 1), 0)
        context, level, told = self.context(clips, jax.random.fold_in(key, 1))
        out: Any = network.apply(
            variables,
            jnp.concatenate([context[:, :read], noisy], axis=1),
            jnp.concatenate([level[:, :read], sigma], axis=1),
            told.frames(index),
            index + gap * (index > 0),
            visible,
        )
        return out[:, read:]

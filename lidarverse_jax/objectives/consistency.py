"""Consistency distillation (Song et al., arXiv 2303.01469): a second way from a causal model to a few-step student.

The student learns to give one answer all along each of the teacher's paths from noise, and so the path's end.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.flow import LatentClips, mean_over, noised
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.simulation.samplers import ladder


@dataclasses.dataclass(frozen=True)
class Consistency(TeacherForcing):
    """An example is `LatentClips`. The teacher is the stage's DiT, frozen."""

    sampler: Sampler = Sampler(steps=4, frames=9)
    teacher_steps: int = 8  # of Euler's method. Only the last has a fixed target, so many more make training drift

    def loss(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> tuple[Array, Logs]:
        step_key, noise_key, predict_key = jax.random.split(key, 3)
        levels = jnp.asarray(ladder(Sampler(self.teacher_steps, self.sampler.shift)))
        step, unknown = jax.random.randint(step_key, (), 0, self.teacher_steps), ~clips.conditions.known
        upper, lower = levels[step], levels[step + 1]

        def estimate(name: str, x: Array, level: Array) -> Array:
            clean = self.estimate(config, networks[name], x, level * unknown, clips, predict_key)
            return jnp.where(unknown[..., None, None, None] & (level > 0), clean, x)

        x = noised(clips.clean, upper * unknown, noise_key)
        further = x + (1 - lower / upper) * (estimate("teacher", x, upper) - x)
        target = jax.lax.stop_gradient(estimate("dit", further, lower))
        error = mean_over(unknown, jnp.square(estimate("dit", x, upper) - target))
        return jnp.sqrt(error + 1e-6), {"clean_error": error}  # the root keeps a few wild targets from ruling

    def flops(self, config: ModelConfig, clips: LatentClips) -> float:
        return super().flops(config, clips) * 5 / 3

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        objective = super().__call__(config, optimizer)
        return objective._replace(start=lambda networks: networks | {"teacher": networks["dit"]})

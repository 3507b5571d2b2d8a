"""Distribution matching distillation (Yin et al., arXiv 2405.14867), whatever makes the samples.

A frozen `real` score knows the data, and a `fake` one learns the student's samples. Their difference moves the student.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.dit import Latents
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.flow import mean_over, noised
from lidarverse_jax.objectives.objective import Logs, Optimizer, Update
from lidarverse_jax.simulation.samplers import shift_level


def score_level(key: Array, shift: float) -> Float[Array, ""]:
    return jnp.clip(shift_level(jax.random.randint(key, (), 0, 1000) / 1000, shift), 0.02, 0.98)


class DistributionMatching(NamedTuple):
    """What was prepared has the student's `latents`, and says which frames of them are `known` and were not made."""

    # (a score's variables, noisy latents, sigma of each frame, prepared, whether to guide) -> clean latents
    score: Callable[[Variables, Latents, Float[Array, "b t"], Any, bool], Latents]
    replay: Callable[[Variables, Any], Latents]  # the student's latents again, with their gradient
    shift: float = 5.0
    error_in: Literal["velocity", "clean"] = "velocity"

    def _noised(self, made: Any, key: Array) -> tuple[Latents, Float[Array, "b t"]]:
        level_key, noise_key = jax.random.split(key)
        sigma = score_level(level_key, self.shift) * ~made.known
        return noised(made.latents, sigma, noise_key), sigma

    def fake_loss(self, networks: Networks, made: Any, key: Array) -> tuple[Array, Logs]:
        noisy, sigma = self._noised(made, key)
        error = mean_over(
            ~made.known, jnp.square(self.score(networks["fake"], noisy, sigma, made, False) - made.latents)
        )
        return error / jnp.maximum(sigma.max(), 0.02) ** 2 if self.error_in == "velocity" else error, {}

    def student_loss(self, networks: Networks, made: Any, key: Array) -> tuple[Array, Logs]:
        noisy, sigma = self._noised(made, key)
        real, fake = (self.score(networks[name], noisy, sigma, made, True) for name in ("real", "fake"))
        distance = mean_over(~made.known, jnp.abs(made.latents - real))
        # A score that is not finite is not patched up: it makes the loop skip this update, and say so.
        target = jax.lax.stop_gradient(made.latents - (fake - real) / (distance + 1e-6))
        loss = mean_over(~made.known, jnp.square(self.replay(networks["dit"], made) - target)) / 2
        return loss, {"distance_to_real": distance}

    def updates(self, student: Optimizer, fake: Optimizer, every: int) -> tuple[Update, Update]:
        """The student goes first, to read the fake score as it was. At step 0 the scores are equal, so it waits."""
        return Update(self.student_loss, "dit", student, every, first=1), Update(self.fake_loss, "fake", fake)

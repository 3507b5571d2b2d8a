"""Flow matching with every frame in view: the teacher's objective."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import Conditions, DiT, Latents, clean_estimate
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.objective import Logs, Objective, Update
from lidarverse_jax.simulation.samplers import shift_level


class LatentClips(NamedTuple):
    clean: Latents
    conditions: Conditions


@dataclasses.dataclass(frozen=True)
class Flow:
    """A batch is `LatentClips`. Each clip gets one noise level; its known frames stay clean and have no loss."""

    sampler: Sampler = Sampler(steps=35, visibility="bidirectional", frames=21)
    error_in: Literal["velocity", "clean"] = "velocity"
    pure_noise_share: float = 0.0  # clips trained at sigma = 1, where a sampler of few steps decides the most

    def predict(
        self,
        network: DiT,
        variables: Variables,
        noisy: Latents,
        sigma: Float[Array, "b t"],
        clips: LatentClips,
        key: Array,
    ) -> Latents:
        out: Any = network.apply(variables, noisy, sigma, clips.conditions)
        return out[0]

    def __call__(self, config: ModelConfig, optimizer: optax.GradientTransformation) -> Objective:
        if config.dit is None:
            raise InputError("The recipe's model has no dit; expected one for this objective to train.")
        network = DiT(config.dit)

        def loss(networks: Networks, clips: LatentClips, key: Array) -> tuple[Array, Logs]:
            level_key, pure_key, noise_key, predict_key = jax.random.split(key, 4)
            clean, unknown = clips.clean, ~clips.conditions.known
            level = shift_level(jax.nn.sigmoid(jax.random.normal(level_key, (len(clean), 1))), self.sampler.shift)
            level = jnp.where(jax.random.bernoulli(pure_key, self.pure_noise_share, level.shape), 1, level)
            sigma = level * unknown
            noisy = clean + sigma[..., None, None, None] * (jax.random.normal(noise_key, clean.shape) - clean)
            prediction = self.predict(network, networks["dit"], noisy, sigma, clips, predict_key)

            error = jnp.square(clean_estimate(network.config, noisy, sigma, prediction) - clean).mean(axis=(2, 3, 4))
            weighted = (
                error / level**2 if self.error_in == "velocity" else error
            )  # a clean error is sigma times one in v
            share = unknown / jnp.maximum(unknown.sum(axis=1, keepdims=True), 1) / len(clean)
            return (share * weighted).sum(), {"clean_error": (share * error).sum()}

        return Objective((Update(loss, "dit", optimizer),), sampler=self.sampler)

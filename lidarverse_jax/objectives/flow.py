"""Flow matching with every frame in view: the teacher's objective."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import Conditions, DiT, Latents, clean_estimate
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.objective import Logs, Objective, Update
from lidarverse_jax.simulation.samplers import shift_level

_MASK_WEIGHT = 0.05


class LatentClips(NamedTuple):
    clean: Latents
    conditions: Conditions
    # Only a pixel loss needs these: what `clean` encodes, and which of its returns the layout shows.
    range_m: Clips | None = None
    in_layout: Bool[Array, "b t rows columns"] | None = None


@dataclasses.dataclass(frozen=True)
class Flow:
    """A batch is `LatentClips`. Each clip gets one noise level; its known frames stay clean and have no loss."""

    sampler: Sampler = Sampler(steps=35, visibility="bidirectional", frames=21)
    error_in: Literal["velocity", "clean"] = "velocity"
    pure_noise_share: float = 0.0  # clips trained at sigma = 1, where a sampler of few steps decides the most
    # Also decode the clean estimate, and weigh its range and mask errors by this. A small DiT cannot fit every latent
    # direction, and this tells it which ones move points.
    pixel_weight: float = 0.0
    # The weight of returns that the layout shows. They are few, and the errors on what it does not show drown them.
    layout_weight: float = 1.0

    def pixel_error(
        self, config: ModelConfig, tokenizer: Variables, estimate: Latents, clips: LatentClips
    ) -> Float[Array, "b t"]:
        assert clips.range_m is not None and clips.in_layout is not None
        (decoded, _), true = codec.decode_pixels(config, tokenizer, estimate), codec.to_pixels(config, clips.range_m)
        range_error = jnp.where(clips.in_layout, self.layout_weight, true[..., 1]) * jnp.abs(decoded - true)[..., 0]
        mask_error = optax.sigmoid_binary_cross_entropy(decoded[..., 1], true[..., 1])
        return (range_error + _MASK_WEIGHT * mask_error).mean(axis=(2, 3))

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
        return out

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

            estimate = clean_estimate(network.config, noisy, sigma, prediction)
            share = unknown / jnp.maximum(unknown.sum(axis=1, keepdims=True), 1) / len(clean)
            error = share * jnp.square(estimate - clean).mean(axis=(2, 3, 4))
            logs = {"clean_error": error.sum()}
            total = (error / level**2 if self.error_in == "velocity" else error).sum()  # clean error = sigma v error
            if self.pixel_weight:
                logs["pixel_error"] = (share * self.pixel_error(config, networks["tokenizer"], estimate, clips)).sum()
                total += self.pixel_weight * logs["pixel_error"]
            return total, logs

        return Objective((Update(loss, "dit", optimizer),), sampler=self.sampler)

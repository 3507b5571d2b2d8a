"""The tokenizer's objective: range, point, mask, KL and intensity losses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Latents
from lidarverse_jax.models.flops import tokenizer_flops
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer, Sample, Survey, Update


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """An example is a clip of range images in metres. The defaults are the authors'."""

    depth_weight: float = 1.0
    point_weight: float = 1.0
    mask_weight: float = 1.0
    kl_weight: float = 1e-6
    intensity_weight: float = 1.0
    repeat_first: bool = True
    # The most noise added to a latent before decoding, as a share of each channel's deviation. It makes the decoder
    # forgive a small DiT's errors.
    latent_noise: float = 0.0

    def terms(
        self, config: ModelConfig, tokenizer: Variables, range_m: Clips, noise: Latents, jitter: Array | float = 0.0
    ) -> Logs:
        """The weighted losses. `noise` samples the posterior; `jitter` is in channel deviations."""
        pixels = codec.to_pixels(config, range_m)
        posterior, _ = codec.run_tokenizer(config, tokenizer, "encode", pixels)
        latents = posterior.sample(noise) + jitter * posterior.mean.std(axis=(0, 1, 2, 3))
        decoded, _ = codec.run_tokenizer(config, tokenizer, "decode", latents)

        x, mask, x_hat = pixels[..., 0], pixels[..., 1], decoded[..., 0]
        share = mask / jnp.maximum(mask.sum(), 1)
        error_m = jnp.abs(codec.to_metres(config, jnp.clip(x_hat, -1, 1)) - codec.to_metres(config, x))
        divergence = (posterior.mean**2 + jnp.exp(posterior.log_variance) - 1 - posterior.log_variance) / 2
        intensity = {"intensity": self.intensity_weight * (share * codec.intensity_error(decoded, pixels)).sum()}
        return (intensity if config.tokenizer.intensity else {}) | {
            "depth": self.depth_weight * (share * jnp.abs(x_hat - x)).sum(),
            "point": self.point_weight * (share * error_m * np.abs(config.sensor.rays).mean(-1)).sum(),
            "mask": self.mask_weight * optax.sigmoid_binary_cross_entropy(decoded[..., 1], mask).mean(),
            "kl": self.kl_weight * divergence.mean(),
        }

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        def clip(range_m: Clips) -> Clips:
            return jnp.concatenate([range_m[:, :1], range_m], axis=1) if self.repeat_first else range_m

        def loss(networks: Networks, range_m: Clips, key: Array) -> tuple[Array, Logs]:
            range_m, (noise_key, level_key) = clip(range_m), jax.random.split(key)
            noise, jitter = jax.random.normal(noise_key, (2, *range_m.shape[:2], *config.latent_shape))
            level = self.latent_noise * jax.random.uniform(level_key, (len(range_m), 1, 1, 1, 1))
            terms = self.terms(config, networks["tokenizer"], range_m, noise, level * jitter)
            return jnp.stack(list(terms.values())).sum(), terms

        def validate(networks: Networks, range_m: Clips, key: Array) -> Sample:
            made_m = jnp.multiply(*codec.reconstruct(config, networks["tokenizer"], range_m[0]))
            return Sample(made_m, range_m[0], {"loss": loss(networks, range_m, key)[0]})

        def moments(networks: Networks, range_m: Clips) -> Array:
            pixels = codec.to_pixels(config, clip(range_m), true_mask=config.conventions.true_mask)
            posterior, _ = codec.run_tokenizer(config, networks["tokenizer"], "encode", pixels)
            return jnp.stack([posterior.mean.mean((0, 1, 2, 3)), posterior.mean.var((0, 1, 2, 3))])

        def measure_latents(networks: Networks, survey: Survey) -> Networks:
            means, variances = survey(moments).swapaxes(0, 1)
            statistics = {"latent_mean": means.mean(0), "latent_std": np.sqrt(variances.mean(0) + means.var(0))}
            tokenizer = networks["tokenizer"]
            return networks | {"tokenizer": tokenizer | {"tables": tokenizer["tables"] | statistics}}

        return Objective(
            (Update(loss, "tokenizer", optimizer),),
            finish=measure_latents,
            validate=validate,
            flops=lambda range_m: 6 * tokenizer_flops(config, range_m.shape[1] + self.repeat_first),
        )

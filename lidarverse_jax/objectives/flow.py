"""Flow matching with every frame in view: the teacher's objective."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.models import codec, visibility
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import Conditions, DiT, Latents, clean_estimate
from lidarverse_jax.models.flops import dit_flops, tokenizer_flops
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives import surfaces
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer, Sample, Update, dit_of
from lidarverse_jax.simulation.samplers import ladder, noised, sample, shift_level, with_noised_geometry


class LatentClips(NamedTuple):
    clean: Latents
    conditions: Conditions
    # Only a pixel loss needs these: what `clean` encodes, and which of its returns the layout shows.
    range_m: Clips | None = None
    in_layout: Bool[Array, "b t rows columns"] | None = None
    live: Any = None  # what an objective needs that draws the geometry itself


class Attempt(NamedTuple):
    loss: Float[Array, ""]
    logs: Logs
    estimate: Latents
    decoded: Float[Array, "b t rows columns c"] | None


Denoiser = Callable[[Latents, Float[Array, "b t"], Array], Latents]


def mean_over(frames: Bool[Array, "b t"], values: Float[Array, "b t ..."]) -> Float[Array, ""]:
    """Over each clip's chosen frames, then over the clips."""
    each = jnp.where(frames, values.reshape(*frames.shape, -1).mean(axis=-1), 0)
    return (each.sum(axis=1) / jnp.maximum(frames.sum(axis=1), 1)).mean()


@dataclasses.dataclass(frozen=True)
class Flow:
    """An example is `LatentClips`. It gets one noise level; its known frames stay clean and have no loss."""

    sampler: Sampler = Sampler(steps=35, visibility="bidirectional", frames=21)
    error_in: Literal["velocity", "clean"] = "velocity"
    pure_noise_share: float = 0.0  # clips trained at sigma = 1, where a sampler of few steps decides the most
    # Also decode the clean estimate, and weigh its range and mask errors by this. A small DiT cannot fit every latent
    # direction, and this tells it which ones move points.
    pixel_weight: float = 0.0
    # The weight of returns that the layout shows. They are few, and the errors on what it does not show drown them.
    layout_weight: float = 1.0
    # The other parts of the pixel error, against the range's. `surfaces` explains the slopes and the scale.
    slope_weight: float = 0.0
    mask_weight: float = 0.05
    intensity_weight: float = 0.1
    error_scale: float = 0.0

    def pixel_error(
        self, config: ModelConfig, decoded: Float[Array, "b t rows columns c"], clips: LatentClips
    ) -> Float[Array, "b t"]:
        if clips.range_m is None or clips.in_layout is None:
            raise InputError("pixel_weight is set, and the examples hold only latents. Set their `pixels` too.")
        true = codec.to_pixels(config, clips.range_m)
        off, returned = (decoded - true)[..., 0], true[..., 1]
        error = jnp.where(clips.in_layout, self.layout_weight, returned) * surfaces.distance(off, self.error_scale)
        error += self.slope_weight * surfaces.slope_error(off, returned, self.error_scale) if self.slope_weight else 0
        error += self.mask_weight * optax.sigmoid_binary_cross_entropy(decoded[..., 1], returned)
        return (error + self.intensity_weight * codec.intensity_error(decoded, true)).mean(axis=(2, 3))

    def visible(self, frames: int) -> visibility.Visibility:
        """Among the frames that one call runs on."""
        return visibility.bidirectional(frames)

    def context(self, clips: LatentClips, key: Array) -> tuple[Latents, Float[Array, "b t"], Conditions]:
        """Noise modulation: the clean frames and the geometry as they are read, noised in half of the clips."""
        most, (share_key, level_key, frame_key, geometry_key) = (
            self.sampler.trained_context_noise,
            jax.random.split(key, 4),
        )
        if not most:
            return clips.clean, jnp.zeros(clips.clean.shape[:2]), clips.conditions
        sigma = most * jax.random.bernoulli(share_key) * jax.random.uniform(level_key, clips.clean.shape[:2])
        return noised(clips.clean, sigma, frame_key), sigma, with_noised_geometry(clips.conditions, sigma, geometry_key)

    def predict(
        self,
        network: DiT,
        variables: Variables,
        noisy: Latents,
        sigma: Float[Array, "b t"],
        clips: LatentClips,
        key: Array,
    ) -> Latents:
        context, level, told = self.context(clips, key)
        noisy = jnp.where(told.known[..., None, None, None], context, noisy)
        out: Any = network.apply(variables, noisy, jnp.where(told.known, level, sigma), told)
        return out

    def estimate(
        self, config: ModelConfig, variables: Variables, noisy: Latents, sigma: Array, clips: LatentClips, key: Array
    ) -> Latents:
        """The clean latents, as these weights see them."""
        dit = dit_of(config)
        return clean_estimate(dit, noisy, sigma, self.predict(DiT(dit), variables, noisy, sigma, clips, key))

    def attempt(
        self, config: ModelConfig, networks: Networks, denoise: Denoiser, clips: LatentClips, key: Array
    ) -> Attempt:
        """Noise the clips, and score what `denoise(noisy, sigma, key)` makes of them."""
        level_key, pure_key, noise_key, predict_key = jax.random.split(key, 4)
        clean, unknown = clips.clean, ~clips.conditions.known
        level = shift_level(jax.nn.sigmoid(jax.random.normal(level_key, (len(clean), 1))), self.sampler.shift)
        level = jnp.where(jax.random.bernoulli(pure_key, self.pure_noise_share, level.shape), 1, level)
        sigma = level * unknown
        estimate = denoise(noised(clean, sigma, noise_key), sigma, predict_key)

        error = jnp.square(estimate - clean)
        logs = {"clean_error": mean_over(unknown, error)}
        # An error in the clean latents is sigma times that in the velocity.
        total = mean_over(unknown, error.mean((2, 3, 4)) / (level**2 if self.error_in == "velocity" else 1))
        decoded = None
        if self.pixel_weight:
            decoded, _ = codec.decode_pixels(config, networks["tokenizer"], estimate)
            logs["pixel_error"] = mean_over(unknown, self.pixel_error(config, decoded, clips))
            total += self.pixel_weight * logs["pixel_error"]
        return Attempt(total, logs, estimate, decoded)

    def loss(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> tuple[Array, Logs]:
        def denoise(noisy: Latents, sigma: Array, key: Array) -> Latents:
            return self.estimate(config, networks["dit"], noisy, sigma, clips, key)

        return self.attempt(config, networks, denoise, clips, key)[:2]

    def validate(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> Sample:
        """The clip's unknown frames, sampled from noise, beside the tokenizer's reconstruction of the true ones."""

        def denoise(x: Latents, level: Array, _: None) -> tuple[Latents, None]:
            return self.estimate(config, networks["dit"], x, jnp.asarray(ladder(self.sampler))[level], clips, key), None

        made, _ = sample(self.sampler, denoise, None, clips.clean, clips.conditions.known, key)
        both_m, _ = codec.decode(config, networks["tokenizer"], jnp.concatenate([made, clips.clean]))
        made_m, true_m = codec.gate(config, both_m) * ~clips.conditions.known[..., None, None]
        return Sample(made_m, true_m, {"loss": self.loss(config, networks, clips, key)[0]})

    def flops(self, config: ModelConfig, clips: LatentClips) -> float:
        visible = self.visible(frames := clips.clean.shape[1])
        decoding = 2 * tokenizer_flops(config, frames) if self.pixel_weight else 0
        return 3 * dit_flops(config, len(visible), float(visible.sum())) + decoding

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        return Objective(
            (Update(functools.partial(self.loss, config), "dit", optimizer),),
            validate=functools.partial(self.validate, config),
            flops=functools.partial(self.flops, config),
            sampler=self.sampler,
        )

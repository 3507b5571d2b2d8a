"""Between range images in metres and the normalised latents that the DiT works on."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_data.geometry import in_range
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Latents
from lidarverse_jax.models.tokenizer import Stream, Tokenizer
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.rendering.shading import BRIGHTEST, shade_of, shaded, shaded_image, to_shade
from lidarverse_kernels import devices

Variables = Any  # Linen collections
Clips = Float[Array, "b t rows columns"]


def _limits(config: ModelConfig) -> tuple[float, float]:
    low, high = config.sensor.min_range_m, config.sensor.max_range_m
    return (math.log(low), math.log(high)) if config.conventions.log_range else (low, high)


def image_of(config: ModelConfig, scan: Scan, sensor: Sensor) -> Float[np.ndarray, "rows columns"]:
    """A scan of that sensor on the model's grid, shaded if the model takes intensity."""
    keep_shade = config.tokenizer.intensity
    range_m = shaded_image(scan, sensor) if keep_shade else scan.range_image(sensor)
    return resample(range_m, sensor, config.sensor, keep_shade=keep_shade)


def to_pixels(
    config: ModelConfig, range_m: Float[Array, "*shape"], *, true_mask: bool = True
) -> Float[Array, "*shape c"]:
    """The tokenizer's input: range in [-1, 1], a mask and, if it takes one, the range's shade in [0, 1].

    Returns out of range are dropped, not clamped.
    """
    valid, (low, high) = in_range(config.sensor, range_m), _limits(config)
    shade = [valid * shade_of(range_m) / BRIGHTEST] if config.tokenizer.intensity else []
    range_m = jnp.where(valid, range_m, config.sensor.min_range_m)
    x = jnp.where(
        valid, 2 * ((jnp.log(range_m) if config.conventions.log_range else range_m) - low) / (high - low) - 1, -1
    )
    return jnp.stack([x, (valid if true_mask else x > -0.98).astype(x.dtype), *shade], axis=-1)


def to_metres(config: ModelConfig, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    low, high = _limits(config)
    value = low + (x + 1) * (high - low) / 2
    return jnp.exp(value) if config.conventions.log_range else value


def run_tokenizer(config: ModelConfig, tokenizer: Variables, method: str, x: Array, stream: Stream = Stream()) -> Any:
    run: Any = functools.partial(Tokenizer(config.tokenizer).apply, tokenizer, method=method)
    if stream.past is None or any(config.tokenizer.temporal_depths) or devices.platform() != "cpu":
        return run(x, stream)
    # One scan's activations stay in a CPU's caches, which makes a rollout's tokenizer three times as fast.
    each = jax.lax.map(lambda scan: run(scan[None, None])[0], jax.lax.collapse(x, 0, 2))
    return jax.tree.map(lambda y: y.reshape(*x.shape[:2], *y.shape[3:]), each), stream.past


def encode(
    config: ModelConfig, tokenizer: Variables, range_m: Clips, noise: Latents, stream: Stream = Stream()
) -> tuple[Latents, Ring]:
    """`noise` is standard normal, and is used only if the model's conventions sample the posterior."""
    pixels = to_pixels(config, range_m, true_mask=config.conventions.true_mask)
    posterior, ring = run_tokenizer(config, tokenizer, "encode", pixels, stream)
    latents = posterior.sample(noise) if config.conventions.sample_latents else posterior.mean
    return (latents - tokenizer["tables"]["latent_mean"]) / tokenizer["tables"]["latent_std"], ring


def decode_pixels(
    config: ModelConfig, tokenizer: Variables, latents: Latents, stream: Stream = Stream()
) -> tuple[Float[Array, "b t rows columns c"], Ring]:
    latents = latents * tokenizer["tables"]["latent_std"] + tokenizer["tables"]["latent_mean"]
    return run_tokenizer(config, tokenizer, "decode", latents, stream)


def decode(
    config: ModelConfig, tokenizer: Variables, latents: Latents, stream: Stream = Stream()
) -> tuple[Clips, Ring]:
    """The result is neither clamped nor gated: it is what the voxel cache takes."""
    pixels, ring = decode_pixels(config, tokenizer, latents, stream)
    return from_pixels(config, pixels), ring


def from_pixels(config: ModelConfig, pixels: Float[Array, "b t rows columns c"]) -> Clips:
    x, logit = pixels[..., 0], pixels[..., 1]
    range_m = jnp.where((logit >= 0) & (x > -1 + 1e-5), to_metres(config, x), 0)
    return shaded(range_m, to_shade(pixels[..., 2])) if config.tokenizer.intensity else range_m


def intensity_error(decoded: Float[Array, "*shape c"], true: Float[Array, "*shape c"]) -> Float[Array, "*shape"]:
    """It is 0 where the intensity is unknown, and for a tokenizer that has none."""
    return ((true[..., 2:] > 0) * jnp.abs(decoded - true)[..., 2:]).sum(axis=-1)


def gate(config: ModelConfig, range_m: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keep the returns that count as output."""
    kept = in_range(config.sensor, range_m) if config.conventions.true_mask else (range_m > 3) & (range_m < 99.5)
    return jnp.where(kept, range_m, 0)


def empty_streams(config: ModelConfig, tokenizer: Variables, images: int) -> tuple[Ring, Ring]:
    """Rings for an encoder stream of `images` images a frame, and for a decoder stream of one."""
    if not any(config.tokenizer.temporal_depths):  # they hold nothing, which takes half a second to find by tracing
        return Ring.empty(config.encoder_frames, {}), Ring.empty(config.decoder_frames, {})
    range_m, latents = jnp.zeros((images, 1, *config.sensor.shape)), jnp.zeros((1, 1, *config.latent_shape))
    encoder = jax.eval_shape(lambda v: encode(config, v, range_m, latents)[1].entries, tokenizer)
    decoder = jax.eval_shape(lambda v: decode(config, v, latents)[1].entries, tokenizer)
    return Ring.empty(config.encoder_frames, encoder), Ring.empty(config.decoder_frames, decoder)


def reconstruct(
    config: ModelConfig, tokenizer: Variables, range_m: Float[Array, "t rows columns"], window: int = 21
) -> tuple[Float[Array, "t rows columns"], Bool[Array, "t rows columns"]]:
    """Ranges, and which return. As in training, windows are independent, and each has its first scan repeated."""
    windows = []
    for start in range(0, len(range_m), window):
        clip = jnp.concatenate([range_m[start : start + 1], range_m[start : start + window]])
        pixels: Any = Tokenizer(config.tokenizer).apply(tokenizer, to_pixels(config, clip[None]))
        windows.append(pixels[0, 1:])
    pixels = jnp.concatenate(windows)
    return to_metres(config, jnp.clip(pixels[..., 0], -1, 1)), pixels[..., 1] >= 0

"""The tokenizer: a causal, attention-only autoencoder for range-image video."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.models.tokenizer_blocks import (
    FeedForward,
    KeysValues,
    SpatialAttention,
    TemporalAttention,
    Tokens,
    linear,
    uniform_by_fan_in,
)

_FOLD = "b t (h i) (w j) c -> b t h w (i j c)"
_UNFOLD = "b t h w (i j c) -> b t (h i) (w j) c"


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """The defaults are the released size. Each stage halves the grid and doubles the width; the last is global."""

    width: int = 128
    spatial_depths: tuple[int, ...] = (4, 2, 4)
    temporal_depths: tuple[int, ...] = (0, 2, 4)
    heads: tuple[int, ...] = (4, 16, 16)  # with 0, a stage's spatial blocks are their MLPs alone
    window: tuple[int, int] = (5, 35)
    patch: int = 2
    mlp_ratio: int = 3
    latent_channels: int = 64
    base_resolution: tuple[int, int] = (64, 1024)  # sets a new model's rotary frequencies
    log_variance_bias: float = 0.0  # added to a new model's log-variance
    intensity: bool = False  # a third channel
    centred: bool = False  # a patch goes in as its mean range and what is left, so that fine relief is not drowned
    remat: bool = True
    # Of the blocks' matrix operands, keys and values. The residual stream, norms and angles are always float32.
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"

    @property
    def compression(self) -> int:
        return self.patch * 2 ** (len(self.heads) - 1)


class Posterior(NamedTuple):
    mean: Float[Array, "b t h w z"]
    log_variance: Float[Array, "b t h w z"]

    def sample(self, noise: Float[Array, "b t h w z"]) -> Float[Array, "b t h w z"]:
        return self.mean + jnp.exp(self.log_variance / 2) * noise


class Stream(NamedTuple):
    """One call's view of a long sequence."""

    past: Ring | None = None  # None starts a sequence and keeps nothing
    valid: Bool[Array, " t"] | None = None  # valid frames come first; the rest are padding
    frame_by_frame: bool = False  # give the result of one call for each frame, each of which trims the past


class Tower(nn.Module):
    """All the stages of one side. The decoder mirrors the encoder, down to the order within each pair of blocks."""

    config: TokenizerConfig
    decoding: bool

    @nn.compact
    def __call__(
        self, x: Tokens, past: dict[str, KeysValues] | None, visible: Bool[Array, "t keys"]
    ) -> tuple[Tokens, dict[str, KeysValues]]:
        c, present = self.config, {}
        wrap: Any = nn.remat if c.remat else lambda module: module
        order = -1 if self.decoding else 1
        for stage in range(len(c.heads))[::order]:
            width, last = c.width * 2**stage, stage == len(c.heads) - 1
            if self.decoding and not last:
                x = einops.rearrange(linear(4 * width, f"expand{stage}")(x), _UNFOLD, i=2, j=2)
            highest = tuple(max(1, side // (4 * 2**stage)) for side in c.base_resolution)
            depths = {"spatial": c.spatial_depths[stage], "temporal": c.temporal_depths[stage]}
            for layer in range(max(depths.values())):
                for kind in [kind for kind, depth in depths.items() if layer < depth][::order]:
                    name = f"{kind}{stage}_{layer}"
                    if kind == "spatial" and c.heads[stage]:
                        window = None if last else c.window
                        x = wrap(SpatialAttention)(
                            c.heads[stage], window, c.patch * 2**stage, highest, c.dtype, name=name
                        )(x)
                    elif kind == "temporal":
                        attention = wrap(TemporalAttention)(c.heads[stage], c.dtype, name=name)
                        x, present[name] = attention(x, past[name] if past else None, visible)
                    x = wrap(FeedForward)(c.mlp_ratio, c.dtype, name=f"{name}_mlp")(x)
            if not self.decoding and not last:
                x = linear(2 * width, f"merge{stage}")(einops.rearrange(x, _FOLD, i=2, j=2))
        return nn.RMSNorm(name="norm")(x), present


def _run(tower: Tower, x: Tokens, stream: Stream) -> tuple[Tokens, Ring]:
    past, count = stream.past, x.shape[1]
    held = jnp.zeros(0, jnp.int32) if past is None else past.frames
    frames = held.max(initial=-1) + 1 + jnp.arange(count)
    key_frames = jnp.concatenate([held, frames])
    age = frames[:, None] - key_frames
    visible = (key_frames >= 0) & (age >= 0) & (age <= len(held) + jnp.where(stream.frame_by_frame, 0, count))
    x, entries = tower(x, None if past is None else past.entries, visible)
    if past is None:
        return x, Ring(frames, entries)
    return x, past.append(frames, jnp.ones(count, bool) if stream.valid is None else stream.valid, entries)


def _centred(x: Tokens, mask: Tokens) -> Tokens:
    mean = (x * mask).sum(axis=-1, keepdims=True) / jnp.maximum(mask.sum(axis=-1, keepdims=True), 1)
    return jnp.concatenate([mean, jnp.full_like(mean, 0.5), mask - 1, 3 * (x - mean) * mask], axis=-1)


class Tokenizer(nn.Module):
    """An image's channels are normalised range, a mask going in or its logit coming out, and perhaps intensity."""

    config: TokenizerConfig

    def setup(self) -> None:
        c = self.config
        z, deepest = c.latent_channels, c.width * 2 ** (len(c.heads) - 1)

        def bias(fan_in: int, offset: Any = 0.0) -> Any:
            return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -1, 1) * fan_in**-0.5 + offset

        variance_offset = jnp.repeat(jnp.array([0, c.log_variance_bias]), z)
        # Ranges go in and come out here, and an accelerator's default precision would round them by centimetres.
        self.embed = nn.Dense(c.width, use_bias=False, precision="highest", kernel_init=uniform_by_fan_in)
        self.encoder = Tower(c, decoding=False)
        self.to_moments = linear(2 * z, "to_moments")
        self.quant = nn.Dense(2 * z, kernel_init=uniform_by_fan_in, bias_init=bias(2 * z, variance_offset))
        self.post_quant = nn.Dense(z, kernel_init=uniform_by_fan_in, bias_init=bias(z))
        self.stem = linear(deepest, "stem")
        self.decoder = Tower(c, decoding=True)
        self.head = nn.Dense(2 * c.patch**2, use_bias=False, precision="highest", kernel_init=uniform_by_fan_in)
        if c.intensity:  # these start at zero, so adding them to a trained tokenizer changes nothing
            self.intensity_embed = linear(c.width, "intensity_embed", zero=True)
            self.intensity_head = linear(c.patch**2, "intensity_head", zero=True)
        self.variable("tables", "latent_mean", jnp.zeros, z)
        self.variable("tables", "latent_std", jnp.ones, z)

    def encode(self, images: Float[Array, "b t rows columns c"], stream: Stream = Stream()) -> tuple[Posterior, Ring]:
        fold = functools.partial(einops.rearrange, pattern=_FOLD, i=self.config.patch, j=self.config.patch)
        x = self.embed(
            _centred(fold(images[..., :1]), fold(images[..., 1:2])) if self.config.centred else fold(images[..., :2])
        )
        x += self.intensity_embed(fold(images[..., 2:])) if self.config.intensity else 0
        x, ring = _run(self.encoder, x, stream)
        mean, log_variance = jnp.split(self.quant(self.to_moments(x)), 2, axis=-1)
        return Posterior(mean, jnp.clip(log_variance, -30, 20)), ring

    def decode(
        self, latents: Float[Array, "b t h w z"], stream: Stream = Stream()
    ) -> tuple[Float[Array, "b t rows columns c"], Ring]:
        unfold = functools.partial(einops.rearrange, pattern=_UNFOLD, i=self.config.patch, j=self.config.patch)
        x, ring = _run(self.decoder, self.stem(self.post_quant(latents)), stream)
        heads = (self.head, self.intensity_head) if self.config.intensity else (self.head,)
        return jnp.concatenate([unfold(head(x)) for head in heads], axis=-1), ring

    def __call__(self, images: Float[Array, "b t rows columns c"]) -> Float[Array, "b t rows columns c"]:
        return self.decode(self.encode(images)[0].mean)[0]

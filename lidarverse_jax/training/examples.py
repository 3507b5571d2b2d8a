"""Training examples from procedural streets. Each kind is a dataclass that maps `(config, networks, key)` to one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_data.sensor import Sensor
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.streets import road, scanner

_BLIND_SPOTS = 7
_LAYOUT_SLACK_M = 2.0  # how far behind its box's face an object's surface may lie


def _street_clip(config: ModelConfig, frames: int, key: Array) -> tuple[scanner.Clip, RangeImages]:
    """A clip and its layout images."""
    clip = scanner.clip(road.new_street(key), config.sensor, jnp.arange(frames))
    return clip, config.draw_layout(clip.scans.sweeps, clip.map, clip.scans.boxes)


def _field_of_view(sensor: Sensor, share: float, key: Array) -> Bool[Array, "h w"]:
    """What a real rig might see: at times a narrower fan, and at times blind spots where its vehicle is in the way."""
    fan_key, spot_key = jax.random.split(key)
    top, bottom, shadowed, high, low = jax.random.uniform(fan_key, (5,))
    up_deg = np.array(sensor.elevation_deg)[:, None]
    seen = (top >= share) | (up_deg <= road.between(high, 1.5, 5))
    seen &= (bottom >= share / 3) | (up_deg >= road.between(low, -23, -15))
    around, level, wide, tall = jax.random.uniform(spot_key, (4, _BLIND_SPOTS, 1, 1))
    across = jnp.sin(sensor.azimuth_rad / 2 - np.pi * around) / road.between(wide**2, 0.02, 0.25)
    upward = (up_deg - road.between(level**2, -26, -12)) / road.between(tall, 1, 5)
    return seen & ((shadowed >= share) | (across**2 + upward**2 > 1).all(axis=0))


@dataclasses.dataclass(frozen=True)
class RangeClips:
    """Clips of range images in metres, for the tokenizer."""

    frames: int = 8
    layout_share: float = 0.0  # clips that show the map and boxes instead of scans
    restricted_share: float = 0.0  # see `_field_of_view`

    def __call__(self, config: ModelConfig, networks: Networks, key: Array) -> Float[Array, "t h w"]:
        street_key, kind_key, fan_key = jax.random.split(key, 3)
        return jax.lax.cond(
            jax.random.bernoulli(kind_key, self.layout_share),
            lambda: _street_clip(config, self.frames, street_key)[1],
            lambda: (
                _street_clip(config, self.frames, street_key)[0].scans.range_m
                * _field_of_view(config.sensor, self.restricted_share, fan_key)
            ),
        )


@dataclasses.dataclass(frozen=True)
class ConditionedClips:
    """`LatentClips` for the DiT, each with its own draw of the evidence that the three tasks give."""

    frames: int = 21
    known_frames: tuple[int, ...] = (1, 2, 4, 8, 10, 12, 16)
    known_share: float = 0.5  # clips that start with observed frames
    layout_share: tuple[float, float] = (0.5, 0.5)  # clips with a layout: of those without evidence, and of the rest
    geometry_shares: tuple[float, float, float] = (0.1, 0.45, 0.45)  # dropped, rolling, frozen
    source_share: float = 0.25  # frames that frozen geometry is made from
    unboxed_share: float = 0.0  # clips whose rolling cache is told of no boxes, as most logs have none
    restricted_share: float = 0.0  # see `_field_of_view`

    def __call__(self, config: ModelConfig, networks: Networks, key: Array) -> LatentClips:
        keys, frame, memory = jax.random.split(key, 7), jnp.arange(self.frames), config.memory
        has_prefix, has_layout, boxed = jax.random.uniform(keys[0], (3,))
        known = jax.random.choice(keys[1], jnp.array(self.known_frames)) * (has_prefix < self.known_share)
        mode = jax.random.choice(keys[2], 3, p=jnp.array(self.geometry_shares))
        with_layout = has_layout < jnp.where((known > 0) | (mode == 2), self.layout_share[1], self.layout_share[0])

        # Only the evidence has a restricted view. A model that made such scans too would drift into making them.
        clip, layout = _street_clip(config, self.frames, keys[3])
        evidence_m = clip.scans.range_m * _field_of_view(config.sensor, self.restricted_share, keys[4])
        range_m = jnp.where((frame < known)[:, None, None], evidence_m, clip.scans.range_m)
        world = memory.empty(self.frames * config.sensor.rows * config.sensor.columns, self.frames)
        told = clip.scans.boxes._replace(valid=clip.scans.boxes.valid & (boxed >= self.unboxed_share))
        luck = jax.random.uniform(keys[5], (self.frames,))
        sources = (luck < self.source_share) | (luck == luck.min()) | (frame < known)
        kinds = [
            lambda: jnp.zeros_like(layout),
            lambda: memory.rolling_geometry(world, clip.scans._replace(range_m=range_m, boxes=told), known),
            lambda: memory.frozen_geometry(world, clip.scans._replace(range_m=evidence_m, valid=sources)),
        ]
        drawn = [kind if share else kinds[0] for kind, share in zip(kinds, self.geometry_shares, strict=True)]
        geometry = jax.lax.switch(mode, drawn)  # a kind that is never drawn is not compiled

        noise = jax.random.normal(keys[6], (3, self.frames, *config.latent_shape))
        latents, _ = codec.encode(config, networks["tokenizer"], jnp.stack([range_m, layout, geometry]), noise)
        conditions = Conditions(
            latents[1] * with_layout, latents[2] * (mode > 0), frame < known, jnp.int32(config.sensor_id)
        )
        in_layout = with_layout & (layout > 0) & (jnp.abs(layout - range_m) < _LAYOUT_SLACK_M)
        return LatentClips(latents[0], conditions, range_m, in_layout)

"""What a real rig, or a model's own errors, would do to clean scans."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from lidarverse_data.sensor import Sensor
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.rendering.shading import shade_of, shaded
from lidarverse_jax.streets import road

_BLIND_SPOTS = 7
_ROUGH_PATCHES, _ROUGHEST = ((1, 2), (4, 4), (8, 16)), 0.008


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


def as_a_rig_gives(config: ModelConfig, range_m: RangeImages, restricted: float, unshaded: float, key: Array) -> Array:
    """With a restricted view, and with no intensity, in these shares of the clips."""
    range_m *= _field_of_view(config.sensor, restricted, key)
    return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, 2), unshaded), shaded(range_m, 0), range_m)


def roughened(range_m: RangeImages, share: float, key: Array) -> RangeImages:
    """Patches of several sizes lie up to a few per cent too near or too far, in this share of the clips."""
    if not share:
        return range_m
    share_key, *keys = jax.random.split(key, 1 + len(_ROUGH_PATCHES))
    chosen, strength = jax.random.uniform(share_key, (2,))
    (frames, rows, columns), error = range_m.shape, jnp.float32(0)
    for (high, wide), own in zip(_ROUGH_PATCHES, keys, strict=True):
        patches = jax.random.normal(own, (frames, -(-rows // high), -(-columns // wide)))
        error += patches.repeat(high, axis=1).repeat(wide, axis=2)[:, :rows, :columns]
    return shaded(range_m * (1 + _ROUGHEST * strength * (chosen < share) * error), shade_of(range_m))

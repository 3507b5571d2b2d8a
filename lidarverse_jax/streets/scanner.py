"""A sensor driven along a procedural street."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lidarverse_data.geometry import in_range
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.rendering.shading import shaded, to_shade
from lidarverse_jax.rendering.solids import cast, unit_cube, unit_sphere, world_rays
from lidarverse_jax.streets import weather
from lidarverse_jax.streets.road import Scalar, Street, between, draws, ego_along_m, ego_sweep, locate
from lidarverse_jax.streets.roadside import fixtures, map_lines
from lidarverse_jax.streets.traffic import bodies, objects_at


class Surface(enum.IntEnum):
    GROUND = 0
    STRUCTURE = 1
    FOLIAGE = 2
    VEHICLE = 3
    PERSON = 4


_NOISE_M = (0.015, 0.015, 0.12, 0.015, 0.015)
_DROP_RATE = (0.0, 0.0, 0.03, 0.01, 0.0)  # on top of the street's own
_ALBEDO = (0.03, 0.15, 0.15, 0.05, 0.15), (0.35, 0.55, 0.45, 0.45, 0.45)  # the least and most that a street draws
_PAINT_M = 0.3


class Clip(NamedTuple):
    scans: Scans
    surface: Int[Array, "t h w"]
    map: Segments


def _albedo(street: Street, surface: Int[Array, "h w"], point_m: Float[Array, "h w 3"]) -> Float[Array, "h w"]:
    """Each kind of surface has its own, which varies along the street. Lane lines are bright."""
    shares = draws(street, 9, jnp.arange(len(Surface)), 1)[0]
    centre_m, heading = locate(street, point_m[..., 0], jnp.float32(0))
    lanes = (point_m - centre_m)[..., 1] * jnp.cos(heading) / street.lane_m
    line = jnp.round(lanes)
    painted = (jnp.abs(lanes - line) * street.lane_m < _PAINT_M / 2) & (jnp.abs(line) < street.lanes)
    patches = 1 + 0.35 * (surface != Surface.GROUND) * jnp.sin(point_m[..., 0] / 3.1) * jnp.cos(point_m[..., 1] / 4.3)
    return between(shares, *jnp.array(_ALBEDO))[surface] * patches + 0.4 * (painted & (surface == Surface.GROUND))


def scan(street: Street, sensor: Sensor, frame: Int[Array, ""]) -> tuple[Scans, Int[Array, "h w"]]:
    """One shaded sweep, with no frame axis, and what each ray met. The sensor moves during it, and traffic does not."""
    time_s = frame / sensor.rate_hz
    sweep, objects = ego_sweep(street, time_s, 1 / sensor.rate_hz), objects_at(street, time_s)
    rays = world_rays(sensor, sweep)
    (structures, foliage), (vehicles, people) = fixtures(street, ego_along_m(street, time_s)), bodies(objects)
    descent = -rays.direction[..., 2]
    hits_m = jnp.stack(
        [
            jnp.where(descent > 0, rays.origin_m[..., 2] / descent, jnp.inf),
            cast(rays, unit_cube, *structures),
            cast(rays, unit_sphere, *foliage),
            cast(rays, unit_cube, *vehicles),
            cast(rays, unit_sphere, *people),
        ]
    )
    surface, range_m = hits_m.argmin(axis=0), hits_m.min(axis=0)

    noise_key, drop_key = jax.random.split(jax.random.fold_in(jax.random.fold_in(street.key, 8), frame))
    range_m += jnp.array(_NOISE_M)[surface] * jax.random.normal(noise_key, sensor.shape)
    grazing = (surface == Surface.GROUND) * jnp.clip((0.028 - descent) / 0.006, 0, 1)  # far asphalt returns nothing
    lost, left = weather.attenuation(street, range_m, surface == Surface.GROUND)
    lost += street.drop_rate + jnp.array(_DROP_RATE)[surface] + grazing
    range_m = jnp.where((jax.random.uniform(drop_key, sensor.shape) >= lost) & in_range(sensor, range_m), range_m, 0)
    intensity = left * _albedo(street, surface, rays.origin_m + range_m[..., None] * rays.direction)
    return Scans(shaded(range_m, to_shade(intensity)), sweep, objects.boxes, jnp.bool(True)), surface


def street_map(street: Street, time_s: Scalar) -> Segments:
    lines = map_lines(street, ego_along_m(street, time_s))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *lines.values())


def clip(street: Street, sensor: Sensor, frames: Int[Array, " t"]) -> Clip:
    """Scans within a few seconds of each other, and the map around the middle one."""
    scans, surface = jax.lax.map(lambda frame: scan(street, sensor, frame), frames)
    return Clip(scans, surface, street_map(street, frames[len(frames) // 2] / sensor.rate_hz))

"""A sensor driven along a procedural street."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import in_range
from lidarverse_data.poses import Components, Sweep, components
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.rendering.shading import shaded, to_shade
from lidarverse_jax.rendering.solids import Rays, cast, rounded_cube, unit_cube, unit_sphere, world_rays
from lidarverse_jax.streets import weather
from lidarverse_jax.streets.road import (
    Scalar,
    Street,
    between,
    draws,
    ego_along_m,
    ego_sweep,
    ground_m,
    road_place,
    wave,
)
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
_GROUND_STEPS_M = np.array([0, 6, 12, 18, 25, 34, 46, 62, 84, 120, 300], np.float32)


class Clip(NamedTuple):
    scans: Scans
    surface: Int[Array, "t h w"]
    map: Segments


class _Probe(NamedTuple):
    range_m: Float[Array, "h w"]
    height_m: Float[Array, "h w"]  # above the land


def _albedo(street: Street, surface: Int[Array, "h w"], point_m: Components) -> Float[Array, "h w"]:
    """Each kind of surface has its own, which varies along the street. Lane lines are bright."""
    shares = draws(street, 9, jnp.arange(len(Surface)), 1)[0]
    lanes = road_place(street, *point_m[:2])[1] / street.lane_m
    line = jnp.round(lanes)
    painted = (jnp.abs(lanes - line) * street.lane_m < _PAINT_M / 2) & (jnp.abs(line) < street.lanes)
    patches = 1 + 0.35 * (surface != Surface.GROUND) * jnp.sin(point_m[0] / 3.1) * jnp.cos(point_m[1] / 4.3)
    return between(shares, *jnp.array(_ALBEDO))[surface] * patches + 0.4 * (painted & (surface == Surface.GROUND))


def _at(rays: Rays, range_m: Array) -> Components:
    x, y, z = (o + range_m * d for o, d in zip(components(rays.origin_m), components(rays.direction), strict=True))
    return x, y, z


def _lumps(point_m: Components) -> Float[Array, "h w"]:
    """A pattern from -1 to 1 that stays with the world, in lumps about a metre wide."""
    x, y, z = point_m
    return (wave(3.1 * x + 1.7 * z + 2 * wave(1.3 * y)[0])[0] + wave(2.9 * y - 2.3 * z + 2 * wave(1.1 * x)[0])[0]) / 2


def _to_ground(street: Street, rays: Rays) -> Float[Array, "h w"]:
    """Step along each ray until it is under the land, then close in on the crossing."""
    start_m, direction = components(rays.origin_m), components(rays.direction)

    def crossing_m(near: _Probe, far: _Probe) -> Array:
        return near.range_m + (far.range_m - near.range_m) * near.height_m / (near.height_m - far.height_m)

    def narrow(turn: Array, probes: tuple[_Probe, ...]) -> tuple[_Probe, ...]:
        near, far, last = probes
        near = jax.tree.map(functools.partial(jnp.where, last.height_m > 0), last, near)
        far = jax.tree.map(functools.partial(jnp.where, last.height_m > 0), far, last)
        range_m = jnp.where(far.height_m > 0, jnp.take(_GROUND_STEPS_M, turn, mode="clip"), crossing_m(near, far))
        x, y, z = (start + range_m * step for start, step in zip(start_m, direction, strict=True))
        return near, far, _Probe(range_m, z - ground_m(street, x, y))

    above = _Probe(jnp.zeros_like(start_m[0]), jnp.ones_like(start_m[0]))
    near, far, _ = jax.lax.fori_loop(0, len(_GROUND_STEPS_M) + 2, narrow, (above, above, above))
    return jnp.where(far.height_m > 0, jnp.inf, crossing_m(near, far))


def _into_foliage(street: Street, rays: Rays, skin_m: Float[Array, "h w"]) -> Float[Array, "h w"]:
    """Rays sink into its hollows, and pass through the deepest."""
    hollow = street.nature.leafy * (1 + _lumps(_at(rays, jnp.minimum(skin_m, 1e3)))) / 2
    return jnp.where(hollow > 0.7, jnp.inf, skin_m + 0.8 * hollow)


def _own_shadow(street: Street, sensor: Sensor) -> Bool[Array, "h w"]:
    """The rays that meet the vehicle's roof, half a metre below the sensor."""
    x, y, z = components(sensor.rays)
    return (0.5 * np.abs(x) < -z * street.nature.roof_m) & (0.5 * np.abs(y) < -z * 0.7)


def _place(street: Street, time_s: Scalar, sweep: Sweep | None) -> Scalar:
    return ego_along_m(street, time_s) if sweep is None else road_place(street, *sweep.world_from_start[:2, 3])[0]


def scan(
    street: Street, sensor: Sensor, frame: Int[Array, ""], sweep: Sweep | None = None
) -> tuple[Scans, Int[Array, "h w"]]:
    """One shaded sweep, with no frame axis, and what each ray met. The sensor moves during it, and traffic does not.

    Without a sweep, it is on the street's own ego vehicle.
    """
    time_s, nature = frame / sensor.rate_hz, street.nature
    along_m = _place(street, time_s, sweep)
    sweep, objects = sweep or ego_sweep(street, time_s, 1 / sensor.rate_hz), objects_at(street, time_s, along_m)
    rays, body = world_rays(sensor, sweep), functools.partial(rounded_cube, between(nature.rounded, 1.8, 1.33))
    (structures, foliage), (vehicles, cabins, people) = fixtures(street, along_m), bodies(objects)
    cabin_m = cast(rays, body, *cabins)
    hits_m = jnp.stack(
        [
            _to_ground(street, rays),
            cast(rays, unit_cube, *structures),
            _into_foliage(street, rays, cast(rays, unit_sphere, *foliage)),
            jnp.minimum(cast(rays, body, *vehicles), cabin_m),
            cast(rays, unit_sphere, *people),
        ]
    )
    surface, range_m = hits_m.argmin(axis=0), hits_m.min(axis=0)
    on_ground, point_m = surface == Surface.GROUND, _at(rays, jnp.minimum(range_m, 1e3))
    on_glass = (range_m == cabin_m) & (
        (1 + _lumps((2 * point_m[0], 2 * point_m[1], 4 * point_m[2]))) / 2 < nature.glass
    )
    descent_rad = street.sensor_height_m / range_m  # against the ground. Far asphalt returns nothing
    grazing = on_ground * jnp.clip((0.028 + nature.grazing_rad - descent_rad) / 0.006, 0, 1)

    noise_key, drop_key = jax.random.split(jax.random.fold_in(jax.random.fold_in(street.key, 8), frame))
    range_m += jnp.array(_NOISE_M)[surface] * jax.random.normal(noise_key, sensor.shape)
    lost, left = weather.attenuation(street, range_m, on_ground)
    lost += street.drop_rate + jnp.array(_DROP_RATE)[surface] + grazing + on_glass + _own_shadow(street, sensor)
    range_m = jnp.where((jax.random.uniform(drop_key, sensor.shape) >= lost) & in_range(sensor, range_m), range_m, 0)
    intensity = (1 - nature.dimming) * left * _albedo(street, surface, point_m)
    return Scans(shaded(range_m, to_shade(intensity)), sweep, objects.boxes, jnp.bool(True)), surface


def clip(street: Street, sensor: Sensor, frames: Int[Array, " t"], sweeps: Sweep | None = None) -> Clip:
    """Scans within a few seconds of each other, and the map around the middle one."""
    scans, surface = jax.lax.map(lambda one: scan(street, sensor, *one), (frames, sweeps))
    frame, sweep = jax.tree.map(lambda x: x[len(x) // 2], (frames, sweeps))
    lines = map_lines(street, _place(street, frame / sensor.rate_hz, sweep))
    return Clip(scans, surface, jax.tree.map(lambda *parts: jnp.concatenate(parts), *lines.values()))

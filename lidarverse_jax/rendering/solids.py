"""Exact ray casting against boxes and ellipsoids."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lidarverse_data.geometry import lift_components
from lidarverse_data.poses import Components, Sweep, components, dot, invert, rotate, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.loops import Turn, for_each


class Rays(NamedTuple):
    origin_m: Float[Array, "*pixels 3"]
    direction: Float[Array, "*pixels 3"]


def ray_components(sensor: Sensor, sweep: Sweep) -> tuple[Components, Components]:
    """Each pixel's origin and direction at the instant that it fires."""
    far_m = 128.0  # a long baseline keeps the direction exact far from the world's origin
    origin_m, end_m = (lift_components(sensor, sweep, jnp.full(sensor.shape, range_m)) for range_m in (0.0, far_m))
    return origin_m, jax.tree.map(lambda start, end: (end - start) / far_m, origin_m, end_m)


def world_rays(sensor: Sensor, sweep: Sweep) -> Rays:
    return Rays._make(jnp.stack(part, axis=-1) for part in ray_components(sensor, sweep))


def _first(enter: Array, leave: Array) -> Array:
    return jnp.where((enter > 0) & (enter <= leave), enter, jnp.inf)


def _through_cube(rays: Rays) -> tuple[Array, Array]:
    enter, leave = jnp.float32(-jnp.inf), jnp.float32(jnp.inf)
    for origin, direction in zip(components(rays.origin_m), components(rays.direction), strict=True):
        inverse = 1 / jnp.where(jnp.abs(direction) < 1e-12, 1e-12, direction)
        enter = jnp.maximum(enter, -origin * inverse - jnp.abs(inverse))
        leave = jnp.minimum(leave, -origin * inverse + jnp.abs(inverse))
    return enter, leave


def _through_sphere(rays: Rays, radius: Array | float) -> tuple[Array, Array]:
    speed2 = dot(rays.direction, rays.direction)
    closest = -dot(rays.origin_m, rays.direction) / speed2
    x, y, z = (o + closest * d for o, d in zip(components(rays.origin_m), components(rays.direction), strict=True))
    depth2 = radius**2 - dot((x, y, z), (x, y, z))
    half = jnp.sqrt(jnp.maximum(depth2, 0) / speed2)
    return closest - half, jnp.where(depth2 > 0, closest + half, -jnp.inf)


def unit_cube(rays: Rays) -> Float[Array, "*pixels"]:
    """The distance to the cube [-1, 1]^3, or infinity. A ray that starts inside a shape misses it."""
    return _first(*_through_cube(rays))


def unit_sphere(rays: Rays) -> Float[Array, "*pixels"]:
    return _first(*_through_sphere(rays, 1.0))


def rounded_cube(radius: Array, rays: Rays) -> Float[Array, "*pixels"]:
    """The part of the unit cube that is within a radius of its centre."""
    cube, sphere = _through_cube(rays), _through_sphere(rays, radius)
    return _first(jnp.maximum(cube[0], sphere[0]), jnp.minimum(cube[1], sphere[1]))


def cast(
    rays: Rays,
    shape: Callable[[Rays], Float[Array, "*pixels"]],
    world_from_solid: Float[Array, "m 4 4"],
    size_m: Float[Array, "m 3"],
    valid: Bool[Array, " m"],
) -> Float[Array, "*pixels"]:
    """The distance to the first of several solids, each a unit shape stretched to its size. Infinity is a miss."""
    unit_from_world = invert(world_from_solid)[:, :3] / jnp.maximum(size_m / 2, 1e-6)[..., None]
    origin_m, direction = map(components, rays)  # once, so that each turn reads them in order

    def nearer(turn: Turn, range_m: Array) -> Array:
        per_pixel = -1, *[1] * range_m.ndim
        to_unit = turn.take(unit_from_world).reshape(*per_pixel, 3, 4)
        hit_m = shape(Rays(transform(to_unit, origin_m), rotate(to_unit, direction)))
        return jnp.minimum(range_m, jnp.where(turn.live.reshape(per_pixel), hit_m, jnp.inf).min(axis=0))

    return for_each(valid, nearer, jnp.full_like(rays.direction[..., 0], jnp.inf))

"""Objects with a coarse shape, and places that an object has left: drawn for the model, and enforced on its scans."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.geometry import in_range, inside_box
from lidarverse_data.poses import Sweep, components, dot, rigid, transform
from lidarverse_data.scene import SHAPE_SLICES
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.loops import Turn, for_each
from lidarverse_jax.rendering.points import RangeImages, finish
from lidarverse_jax.rendering.shading import shaded
from lidarverse_jax.rendering.solids import Rays, cast, unit_cube, world_rays

VOID_MARGIN_M, VOID_CLEARANCE_M = (0.3, 0.3, 0.3), 0.08  # labelled boxes are tight, and the road is no part of them
_SKIN_M = 0.06  # between a shape and its box
_CORE_M = 0.15  # from a box's faces
_FLOOR_M = 15.0  # how far behind a void its floor stands for the ground
_SHADE, _GROUND_SHADE = 64, 40


class Shapes(NamedTuple):
    solids: BoxSlots
    shape: Float[Array, "*t m slices 2"]  # see `Boxes.shape`
    voids: BoxSlots


def _to_bodies(rays: Rays, boxes: BoxSlots, shape: Float[Array, "m slices 2"]) -> Float[Array, "h w"]:
    """The distance to the nearest. A shape is a row of boxes that stand on its box's floor."""
    size_m, along = boxes.size_m[:, None] - 2 * _SKIN_M, (np.arange(SHAPE_SLICES) + 0.5) / SHAPE_SLICES - 0.5
    height, width = shape[..., 0], shape[..., 1]
    centre_m = jnp.stack(jnp.broadcast_arrays(along, 0, height / 2 - 0.5), axis=-1) * size_m
    pose = boxes.world_from_box[:, None]
    poses = rigid(jnp.repeat(pose[..., :3, :3], SHAPE_SLICES, axis=1), transform(pose, centre_m))
    sizes_m = jnp.stack(jnp.broadcast_arrays(1 / SHAPE_SLICES, width, height), axis=-1) * size_m
    return cast(rays, unit_cube, poses.reshape(-1, 4, 4), sizes_m.reshape(-1, 3), jnp.repeat(boxes.valid, SHAPE_SLICES))


def to_cores(rays: Rays, boxes: BoxSlots) -> Float[Array, "*n"]:
    """The distance to the nearest box's core, which no ray comes out of again."""
    core_m = jnp.maximum(boxes.size_m - 2 * _CORE_M, boxes.size_m / 2)
    return cast(rays, unit_cube, boxes.world_from_box, core_m, boxes.valid)


def draw_shapes(sensor: Sensor, sweeps: Sweep, shapes: Shapes) -> RangeImages:
    def draw(frame: tuple[Sweep, Shapes]) -> Array:
        hit_m = _to_bodies(world_rays(sensor, frame[0]), frame[1].solids, frame[1].shape)
        return shaded(jnp.where(in_range(sensor, hit_m), hit_m, 0), _SHADE)

    return jax.lax.map(draw, (sweeps, shapes))


def _emptied(rays: Rays, range_m: Float[Array, "h w"], voids: BoxSlots, others: BoxSlots) -> Float[Array, "h w"]:
    """A return in a void goes on to the ground, unless it belongs to another object."""
    point_m = components(rays.origin_m + range_m[..., None] * rays.direction)
    slot = voids.grown(VOID_MARGIN_M, VOID_CLEARANCE_M).holding(point_m)
    is_ghost = (
        (slot >= 0) & (range_m > 0) & (others._replace(valid=others.valid & voids.valid.any()).holding(point_m) < 0)
    )
    up, centre_m = voids.world_from_box[slot, :3, 2], voids.world_from_box[slot, :3, 3]
    floor_m = (dot(centre_m - rays.origin_m, up) - voids.size_m[slot, 2] / 2) / dot(rays.direction, up)
    reached = (floor_m > 0) & (floor_m < range_m + _FLOOR_M)
    return jnp.where(is_ghost, shaded(jnp.where(reached, floor_m, 0), _GROUND_SHADE), range_m)


def _blocked(rays: Rays, range_m: Float[Array, "h w"], solids: BoxSlots, shape: Array) -> Float[Array, "h w"]:
    """A ray that would pass an object ends on its shape or, if it misses that, gives no return."""
    farthest_m = range_m.max()  # as in fog, what is beyond every return stays unseen

    def stop(box: BoxSlots, shape: Array, range_m: Array) -> tuple[Array, Array]:
        body_m = _to_bodies(rays, *jax.tree.map(lambda x: x[None], (box, shape)))
        met_m = jnp.minimum(body_m, to_cores(rays, jax.tree.map(lambda x: x[None], box)))
        inside = inside_box(rays.origin_m + finish(range_m)[..., None] * rays.direction, *box[:2])
        passes = (range_m > met_m) & ~inside & (jnp.isfinite(range_m) | (met_m < farthest_m))
        return jnp.where(passes, met_m, jnp.inf), finish(body_m)

    def nearest(turn: Turn, found: tuple[Array, Array]) -> tuple[Array, Array]:
        box = jax.tree.map(turn.take, solids)._replace(valid=turn.live)
        met_m, body_m = jax.vmap(stop, (0, 0, None))(box, turn.take(shape), jnp.where(range_m > 0, range_m, jnp.inf))
        body_m, met_m = jnp.take_along_axis(body_m, met_m.argmin(axis=0)[None], axis=0)[0], met_m.min(axis=0)
        return jnp.minimum(met_m, found[0]), jnp.where(met_m < found[0], body_m, found[1])

    met_m, body_m = for_each(solids.valid, nearest, (jnp.full_like(range_m, jnp.inf), jnp.zeros_like(range_m)))
    return jnp.where(jnp.isfinite(met_m), shaded(body_m, _SHADE), range_m)


def enforce(sensor: Sensor, sweeps: Sweep, range_m: RangeImages, shapes: Shapes, boxes: BoxSlots) -> RangeImages:
    """Make scans match their boxes: nothing stands in a void, and nothing is seen through a solid."""

    def one(frame: tuple[Sweep, Array, Shapes, BoxSlots]) -> Array:
        sweep, own_m, own, others = frame
        rays = world_rays(sensor, sweep)
        return _blocked(rays, _emptied(rays, own_m, own.voids, others), own.solids, own.shape)

    return jax.lax.map(one, (sweeps, range_m, shapes, boxes))


compiled_enforce = jax.jit(enforce, static_argnums=0)

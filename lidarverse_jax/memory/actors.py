"""The points of moving objects, kept in their boxes' frames so that they follow the boxes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lidarverse_data.geometry import inside_box, lift
from lidarverse_data.poses import Sweep, invert, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.loops import append_positions, for_each
from lidarverse_jax.rendering.points import CHUNK, Canvas, RangeImages, draw_points


def moving_slot(sensor: Sensor, sweeps: Sweep, range_m: RangeImages, boxes: BoxSlots) -> Int[Array, "t h w"]:
    """The first moving box that holds each pixel's point, or -1."""
    world_m, moving = lift(sensor, sweeps, range_m), boxes.valid & boxes.moving

    def claim(slot: Array, live: Array, owner: Array) -> Array:
        at = slice(None), slot, None, None
        inside = inside_box(world_m, boxes.world_from_box[at], boxes.size_m[at]) & moving[at]
        return jnp.where(live & inside & (owner < 0) & (range_m > 0), slot, owner)

    return for_each(moving.any(axis=0), claim, jnp.full(range_m.shape, -1, jnp.int32))


class Actors(NamedTuple):
    in_box_m: Float[Array, "capacity 3"]
    track: Int[Array, " capacity"]
    size: Int[Array, ""]

    @classmethod
    def empty(cls, sensor: Sensor, frames: int) -> Self:
        """Room for every pixel of that many scans."""
        capacity = -(-frames * sensor.rows * sensor.columns // CHUNK) * CHUNK
        return cls(jnp.zeros((capacity, 3), jnp.float32), jnp.zeros(capacity, jnp.int32), jnp.zeros((), jnp.int32))

    def add(self, world_m: Float[Array, "t h w 3"], slot: Int[Array, "t h w"], boxes: BoxSlots) -> Self:
        """Store the points that have a slot."""
        box = jnp.arange(len(slot))[:, None, None], slot
        in_box_m = transform(invert(boxes.world_from_box)[box], world_m)
        position = append_positions(self.size, slot.ravel() >= 0, len(self.track))
        return self._replace(
            in_box_m=self.in_box_m.at[position].set(in_box_m.reshape(-1, 3), mode="drop"),
            track=self.track.at[position].set(boxes.track[box].ravel(), mode="drop"),
            size=self.size + (position < len(self.track)).sum(),
        )

    def draw(self, canvas: Canvas, sensor: Sensor, sweeps: Sweep, boxes: BoxSlots, *, clip_to_fan: bool) -> Canvas:
        """Place each track's points at its box, in the frames where it has one."""

        def draw_chunk(chunk: Array, live: Array, canvas: Canvas) -> Canvas:
            in_box_m, track = (jax.lax.dynamic_slice_in_dim(a, chunk * CHUNK, CHUNK) for a in self[:2])
            match = boxes.valid[:, None] & (boxes.track[:, None] == track[:, None])
            slot = jnp.where(match, jnp.arange(match.shape[-1]), -1).max(axis=-1)
            world_m = transform(boxes.world_from_box[jnp.arange(len(slot))[:, None], slot], in_box_m)
            placed = live & (slot >= 0) & (chunk * CHUNK + jnp.arange(CHUNK) < self.size)
            return draw_points(canvas, sensor, sweeps, world_m, placed, clip_to_fan=clip_to_fan)

        return for_each(jnp.arange(0, len(self.track), CHUNK) < self.size, draw_chunk, canvas)

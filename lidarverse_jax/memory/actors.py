"""The points of moving objects, kept in their boxes' frames so that they follow the boxes."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lidarverse_data.geometry import inside_box, lift_components
from lidarverse_data.poses import Sweep, invert, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.loops import Turn, append_positions, for_each
from lidarverse_jax.rendering.points import CHUNK, Canvas, RangeImages, draw_points


def moving_slot(sensor: Sensor, sweeps: Sweep, range_m: RangeImages, boxes: BoxSlots) -> Int[Array, "t h w"]:
    """The first moving box that holds each pixel's point, or -1."""
    world_m, moving = lift_components(sensor, sweeps, range_m), boxes.valid & boxes.moving

    def claim(turn: Turn, owner: Array) -> Array:
        pose, size_m, wanted = (turn.take(x, axis=1)[:, :, None, None] for x in (*boxes[:2], moving))
        inside = inside_box(tuple(part[:, None] for part in world_m), pose, size_m) & wanted & turn.live[:, None, None]
        return jnp.minimum(owner, jnp.where(inside, turn.numbers[:, None, None], slots).min(axis=1))

    slots = moving.shape[1]
    owner = for_each(moving.any(axis=0), claim, jnp.full(range_m.shape, slots, jnp.int32))
    return jnp.where((owner < slots) & (range_m > 0), owner, -1)


class Actors(NamedTuple):
    in_box_m: Float[Array, "capacity 3"]
    track: Int[Array, " capacity"]
    size: Int[Array, ""]

    @staticmethod
    def room(sensor: Sensor, frames: int) -> int:
        """The capacity for every pixel of that many scans."""
        return -(-frames * sensor.rows * sensor.columns // CHUNK) * CHUNK

    @classmethod
    def empty(cls, capacity: int) -> Self:
        return cls(jnp.zeros((capacity, 3), jnp.float32), jnp.zeros(capacity, jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return self.track.shape[-1]

    def resized(self, capacity: int) -> Self:
        """With room for that many points, which must hold those that are stored. It may be a batch."""
        if capacity == self.capacity:
            return self
        more = [(0, 0)] * self.size.ndim + [(0, max(capacity - self.capacity, 0))]
        in_box_m, track = jnp.pad(self.in_box_m, [*more, (0, 0)]), jnp.pad(self.track, more)
        return self._replace(in_box_m=in_box_m[..., :capacity, :], track=track[..., :capacity])

    def add(self, world_m: Float[Array, "t h w 3"], slot: Int[Array, "t h w"], boxes: BoxSlots) -> Self:
        """Store the points that have a slot."""
        box = jnp.arange(len(slot))[:, None, None], slot
        in_box_m = transform(invert(boxes.world_from_box)[box], world_m)
        position = append_positions(self.size, slot.ravel() >= 0, self.capacity)
        return self._replace(
            in_box_m=self.in_box_m.at[position].set(in_box_m.reshape(-1, 3), mode="drop"),
            track=self.track.at[position].set(boxes.track[box].ravel(), mode="drop"),
            size=self.size + (position < self.capacity).sum(),
        )

    def draw(self, canvas: Canvas, sensor: Sensor, sweeps: Sweep, boxes: BoxSlots, *, clip_to_fan: bool) -> Canvas:
        """Place each track's points at its box, in the frames where it has one."""

        def draw_chunks(turn: Turn, canvas: Canvas) -> Canvas:
            in_box_m, track = turn.take(self.in_box_m.reshape(-1, CHUNK, 3)), turn.take(self.track.reshape(-1, CHUNK))
            match = boxes.valid[:, None] & (boxes.track[:, None] == track.reshape(-1, 1))
            slot = jnp.where(match, jnp.arange(match.shape[-1]), -1).max(axis=-1)
            world_m = transform(boxes.world_from_box[jnp.arange(len(slot))[:, None], slot], in_box_m.reshape(-1, 3))
            stored = turn.live[:, None] & (turn.numbers[:, None] * CHUNK + jnp.arange(CHUNK) < self.size)
            return draw_points(canvas, sensor, sweeps, world_m, stored.ravel() & (slot >= 0), clip_to_fan=clip_to_fan)

        return for_each(jnp.arange(0, self.capacity, CHUNK) < self.size, draw_chunks, canvas)

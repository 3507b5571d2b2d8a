"""The points of moving objects, kept in their boxes' frames so that they follow the boxes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import lift, lift_components
from lidarverse_data.poses import Sweep, invert, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.loops import Turn, append_positions, for_each
from lidarverse_jax.rendering.points import CHUNK, Canvas, RangeImages, draw_points
from lidarverse_jax.rendering.shading import shade_of


def moving_slot(sensor: Sensor, sweeps: Sweep, range_m: RangeImages, boxes: BoxSlots) -> Int[Array, "t h w"]:
    """The first moving box that holds each pixel's point, or -1."""
    given = boxes._replace(valid=boxes.valid & boxes.moving), lift_components(sensor, sweeps, range_m)
    return jnp.where(range_m > 0, jax.lax.map(lambda frame: BoxSlots.holding(*frame), given), -1)


class Actors(NamedTuple):
    in_box_m: Float[Array, "capacity 3"]
    track: Int[Array, " capacity"]
    size: Int[Array, ""]
    shade: Int[Array, " capacity"]

    @staticmethod
    def room(sensor: Sensor, frames: int) -> int:
        """The capacity for every pixel of that many scans."""
        return -(-frames * sensor.rows * sensor.columns // CHUNK) * CHUNK

    @classmethod
    def empty(cls, capacity: int) -> Self:
        track, size, shade = (jnp.zeros(shape, jnp.int32) for shape in (capacity, (), capacity))
        return cls(jnp.zeros((capacity, 3), jnp.float32), track, size, shade)

    @property
    def capacity(self) -> int:
        return self.track.shape[-1]

    def resized(self, capacity: int) -> Self:
        """With room for that many points, which must hold those that are stored. It may be a batch."""
        if capacity == self.capacity:
            return self
        more = [(0, 0)] * self.size.ndim + [(0, max(capacity - self.capacity, 0))]
        track, shade = (jnp.pad(x, more)[..., :capacity] for x in (self.track, self.shade))
        return self._replace(
            in_box_m=jnp.pad(self.in_box_m, [*more, (0, 0)])[..., :capacity, :], track=track, shade=shade
        )

    def _appended(self, new: "Actors", wanted: Bool[Array, " n"]) -> Self:
        position = append_positions(self.size, wanted, self.capacity)
        fields = ("in_box_m", "track", "shade")
        written = {name: getattr(self, name).at[position].set(getattr(new, name), mode="drop") for name in fields}
        return self._replace(size=self.size + (position < self.capacity).sum(), **written)

    def add(
        self, sensor: Sensor, sweeps: Sweep, range_m: RangeImages, slot: Int[Array, "t h w"], boxes: BoxSlots
    ) -> Self:
        """Store the points that have a slot."""
        box = jnp.arange(len(slot))[:, None, None], slot
        in_box_m = transform(invert(boxes.world_from_box)[box], lift(sensor, sweeps, range_m)).reshape(-1, 3)
        new = Actors(in_box_m, boxes.track[box].ravel(), self.size, shade_of(range_m).ravel())
        return self._appended(new, slot.ravel() >= 0)

    def renewed(
        self, sensor: Sensor, sweeps: Sweep, range_m: RangeImages, slot: Int[Array, "1 h w"], boxes: BoxSlots
    ) -> Self:
        """Each track's points from this one scan or, while it has a box and is hidden, those that it had."""
        seen = jnp.zeros_like(boxes.valid).at[0, slot].set(True, mode="drop", wrap_negative_indices=False)
        hidden = _slot_of(self.track, boxes._replace(valid=boxes.valid & boxes.moving & ~seen))[0] >= 0
        fresh = self._replace(size=jnp.zeros_like(self.size)).add(sensor, sweeps, range_m, slot, boxes)
        return fresh._appended(self, hidden & (jnp.arange(self.capacity) < self.size))

    def draw(
        self, canvas: Canvas, sensor: Sensor, sweeps: Sweep, boxes: BoxSlots, *, clip_to_fan: bool, shaded: bool
    ) -> Canvas:
        """Place each track's points at its box, in the frames where it has one."""

        def draw_chunks(turn: Turn, canvas: Canvas) -> Canvas:
            in_box_m, track, shade = (
                jax.lax.collapse(turn.take(x.reshape(-1, CHUNK, *x.shape[1:])), 0, 2)
                for x in (self.in_box_m, self.track, self.shade)
            )
            slot = _slot_of(track, boxes)
            world_m = transform(boxes.world_from_box[jnp.arange(len(slot))[:, None], slot], in_box_m)
            stored = turn.live[:, None] & (turn.numbers[:, None] * CHUNK + jnp.arange(CHUNK) < self.size)
            drawn, shade = stored.ravel() & (slot >= 0), shade if shaded else None  # type: ignore[assignment]
            return draw_points(canvas, sensor, sweeps, world_m, drawn, clip_to_fan=clip_to_fan, shade=shade)

        return for_each(jnp.arange(0, self.capacity, CHUNK) < self.size, draw_chunks, canvas)


def _slot_of(track: Int[Array, " n"], boxes: BoxSlots) -> Int[Array, "t n"]:
    """Each track's valid box in each frame, or -1."""

    def match(turn: Turn, slot: Array) -> Array:
        own, valid = (turn.take(x, axis=1)[..., None] for x in (boxes.track, boxes.valid))
        return jnp.maximum(slot, jnp.where(valid & (own == track), turn.numbers[:, None], -1).max(axis=1))

    return for_each(boxes.valid.any(axis=0), match, jnp.full((len(boxes.valid), len(track)), -1, jnp.int32))

"""A vector map and boxes as one range image: the model's layout condition."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import in_range, inside_box
from lidarverse_data.poses import Components, Sweep, dot, rigid, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering import solids
from lidarverse_jax.rendering.loops import Turn, for_each
from lidarverse_jax.rendering.points import CHUNK, Canvas, RangeImages, blank, draw_points, finish

_SPACING_M = 0.1
SHORTEST_LINE_M = 2 * _SPACING_M
_CORNERS = np.array([(x, y, z) for z in (1, -1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))], np.float32) / 2
_EDGES = np.array([edge for i in range(4) for edge in ((i, (i + 1) % 4), (i + 4, (i + 1) % 4 + 4), (i, i + 4))])


class BoxSlots(NamedTuple):
    """A fixed number of boxes for each frame. A slot is not a track."""

    world_from_box: Float[Array, "*t m 4 4"]
    size_m: Float[Array, "*t m 3"]  # length, width, height
    track: Int[Array, "*t m"]
    moving: Bool[Array, "*t m"]
    valid: Bool[Array, "*t m"]

    def grown(self, margin_m: tuple[float, float, float], clearance_m: float) -> Self:
        """With margins at the ends, the sides and the top, and with the floor raised clear of the road."""
        length_m, width_m, top_m = margin_m
        centre_m = transform(self.world_from_box, np.array([0, 0, (top_m + clearance_m) / 2], np.float32))
        size_m = self.size_m + np.array([2 * length_m, 2 * width_m, top_m - clearance_m], np.float32)
        return self._replace(world_from_box=rigid(self.world_from_box[..., :3, :3], centre_m), size_m=size_m)

    def foremost(self, slots: int) -> Self:
        """Each frame's in that many slots: the moving boxes first, and then the other valid ones."""
        rank = jnp.asarray(self.valid * (1 + self.moving))
        order = jnp.argsort(-rank, axis=-1)[..., np.minimum(np.arange(slots), rank.shape[-1] - 1)]
        kept = jax.tree.map(lambda x: jnp.asarray(x)[np.arange(len(order))[:, None], order], self)
        return kept._replace(valid=kept.valid & (np.arange(slots) < rank.shape[-1]))

    def holding(self, point_m: Components) -> Int[Array, "*n"]:
        """Of one frame's boxes, the first valid one that holds each point, or -1."""

        def claim(turn: Turn, owner: Array) -> Array:
            per_point = slice(None), *[None] * owner.ndim
            inside = inside_box(point_m, turn.take(self.world_from_box)[per_point], turn.take(self.size_m)[per_point])
            return jnp.minimum(owner, jnp.where(inside & turn.live[per_point], turn.numbers[per_point], slots).min(0))

        slots = len(self.valid)
        owner = for_each(self.valid, claim, jnp.full(point_m[0].shape, slots, jnp.int32))
        return jnp.where(owner < slots, owner, -1)


class Segments(NamedTuple):
    """A fixed number of straight pieces of map lines."""

    ends_m: Float[Array, "s 2 3"]
    valid: Bool[Array, " s"]


def drawable_m(slots: int) -> float:
    """The most length that is drawn from so many slots, in which no line counts as less than two samples.

    An accelerator does the work for all of it, so a small map gets less.
    """
    return float(np.clip(25 * slots, 6500, 100_000))


def draw_segments(sensor: Sensor, sweeps: Sweep, segments: Segments, *, clip_to_fan: bool) -> Canvas:
    """Lines with no thickness, as points about 10 cm apart. The cost follows their total length."""
    start_m, along_m = segments.ends_m[:, 0], segments.ends_m[:, 1] - segments.ends_m[:, 0]
    length_m = jnp.sqrt(dot(along_m, along_m))
    counts = jnp.where(segments.valid, jnp.clip(length_m / _SPACING_M, 2, 10_000).astype(jnp.int32), 0)
    ends = jnp.cumsum(counts)

    def draw_chunks(turn: Turn, canvas: Canvas) -> Canvas:
        sample = (turn.numbers[:, None] * CHUNK + jnp.arange(CHUNK)).ravel()
        segment = jnp.minimum(jnp.searchsorted(ends, sample, side="right"), len(ends) - 1)
        fraction = (sample - ends[segment] + counts[segment]) / jnp.maximum(counts[segment] - 1, 1)
        world_m = start_m[segment] + fraction[:, None] * along_m[segment]
        return draw_points(canvas, sensor, sweeps, world_m, sample < ends[-1], clip_to_fan=clip_to_fan)

    firsts = jnp.arange(0, round(drawable_m(len(ends)) / _SPACING_M), CHUNK)
    return for_each(firsts < ends[-1], draw_chunks, blank(sensor, sweeps))


def _wireframes(sensor: Sensor, sweep: Sweep, boxes: BoxSlots, edge_pixels: int, clip_to_fan: bool) -> Array:
    corners_m = transform(boxes.world_from_box[:, None], _CORNERS * boxes.size_m[:, None])
    edges = Segments(corners_m[:, _EDGES].reshape(-1, 2, 3), jnp.repeat(boxes.valid, len(_EDGES)))
    canvas = draw_segments(sensor, jax.tree.map(lambda pose: pose[None], sweep), edges, clip_to_fan=clip_to_fan)[0]
    return jax.lax.reduce_window(canvas, jnp.inf, jax.lax.min, (edge_pixels, edge_pixels), (1, 1), "SAME")


def draw_layout(
    sensor: Sensor,
    sweeps: Sweep,
    segments: Segments,
    boxes: BoxSlots,
    *,
    box_edge_pixels: int | None,
    clip_to_fan: bool,
) -> RangeImages:
    """The nearest line or box in each pixel. Boxes are wireframes of `box_edge_pixels`, or solid if that is `None`."""

    def draw_boxes(frame: tuple[Sweep, BoxSlots]) -> Float[Array, "h w"]:
        sweep, slots = frame
        if box_edge_pixels is not None:
            return _wireframes(sensor, sweep, slots, box_edge_pixels, clip_to_fan)
        rays = solids.world_rays(sensor, sweep)
        hit_m = solids.cast(rays, solids.unit_cube, slots.world_from_box, slots.size_m, slots.valid)
        return jnp.where(in_range(sensor, hit_m), hit_m, jnp.inf)

    lines = draw_segments(sensor, sweeps, segments, clip_to_fan=clip_to_fan)
    return finish(jnp.minimum(lines, jax.lax.map(draw_boxes, (sweeps, boxes))))

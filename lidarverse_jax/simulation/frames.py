"""Frames on the host, and their way into fixed shapes near the origin."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.scene import NO_BOXES, SHAPE_SLICES, Boxes, Map
from lidarverse_jax.rendering.layout import SHORTEST_LINE_M, BoxSlots, Segments, drawable_m
from lidarverse_jax.rendering.shapes import Shapes

Origin = Float[np.ndarray, " 3"]

MAX_SHAPES = 64


class Frame(NamedTuple):
    sweep: Sweep  # in the user's world, in float64
    boxes: Boxes
    latents: Float[np.ndarray, "h w z"] | None = None  # of an observed frame


def frames_of(sweeps: Sweep, boxes: Sequence[Boxes] | None) -> list[Frame]:
    boxes = [NO_BOXES] * len(sweeps.world_from_start) if boxes is None else boxes
    assert sweeps.end_from_start is not None
    each = zip(sweeps.world_from_start, sweeps.end_from_start, boxes, strict=True)
    return [Frame(Sweep(start, motion), own) for start, motion, own in each]


def padded(items: Sequence[Frame], length: int) -> list[Frame]:
    return [*items, *[items[-1]] * (length - len(items))]


def recentred(poses: Float[np.ndarray, "*b 4 4"], origin_m: Origin) -> Float[np.ndarray, "*b 4 4"]:
    """Float32 keeps a millimetre for 10 km, so the origin is subtracted in float64 first."""
    moved = np.array(poses, np.float64)
    moved[..., :3, 3] -= origin_m
    return moved.astype(np.float32)


def stack_sweeps(frames: Sequence[Frame], origin_m: Origin) -> Sweep:
    starts, motions = zip(*(frame.sweep for frame in frames), strict=True)
    return Sweep(recentred(np.array(starts), origin_m), np.array(motions, np.float32))


def _in_reach(frame: Frame, reach_m: float) -> np.ndarray:
    distance_m = np.linalg.norm(frame.boxes.world_from_box[:, :3, 3] - frame.sweep.world_from_start[:3, 3], axis=1)
    return np.flatnonzero(distance_m - np.linalg.norm(frame.boxes.size_m, axis=1) / 2 <= reach_m)


def stack_shapes(frames: Sequence[Frame], voids: Sequence[Boxes], origin_m: Origin, reach_m: float) -> Shapes:
    solid = [frame._replace(boxes=frame.boxes[frame.boxes.has_shape]) for frame in frames]
    left = [frame._replace(boxes=own) for frame, own in zip(frames, voids, strict=True)]
    if (most := max(len(_in_reach(frame, reach_m)) for frame in (*solid, *left))) > MAX_SHAPES:
        raise InputError(f"A frame has {most} edited or shaped objects in reach; expected at most {MAX_SHAPES}.")
    shape = np.zeros((len(frames), MAX_SHAPES, SHAPE_SLICES, 2), np.float32)
    for own, frame in zip(shape, solid, strict=True):
        near = _in_reach(frame, reach_m)
        own[: len(near)] = frame.boxes.shape[near]
    solids, voided = (stack_boxes(each, origin_m, reach_m, MAX_SHAPES) for each in (solid, left))
    return Shapes._make((solids, shape, voided))


def carried_on(recent: Sequence[Frame], count: int) -> list[Boxes]:
    """The last frame's boxes in the next so many, with those that move keeping their velocity."""
    before, last = recent[0].boxes, recent[-1].boxes
    was = dict(zip(before.track, before.world_from_box, strict=True))
    step = np.zeros_like(last.world_from_box)
    for i in np.flatnonzero(last.moving):
        step[i, :3, 3] = (last.world_from_box[i] - was.get(last.track[i], last.world_from_box[i]))[:3, 3]
    return [dataclasses.replace(last, world_from_box=last.world_from_box + n * step) for n in range(1, count + 1)]


def stack_boxes(frames: Sequence[Frame], origin_m: Origin, reach_m: float, capacity: int) -> BoxSlots:
    """Each frame's boxes that the sensor could see."""
    shape = len(frames), capacity
    poses, sizes_m = np.tile(np.eye(4, dtype=np.float32), (*shape, 1, 1)), np.ones((*shape, 3), np.float32)
    track, moving, valid = np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros(shape, bool)
    for i, frame in enumerate(frames):
        boxes, near = frame.boxes, _in_reach(frame, reach_m)
        if len(near) > capacity:
            raise InputError(f"A frame has {len(near)} boxes in reach; expected at most {capacity}. Raise max_boxes.")
        _require_drawable(np.repeat(boxes.size_m[near], 4), 12 * capacity, "The boxes' edges")
        slots = i, slice(len(near))
        poses[slots], sizes_m[slots] = recentred(boxes.world_from_box[near], origin_m), boxes.size_m[near]
        track[slots] = [zlib.crc32(boxes.track[j].encode()) >> 1 for j in near]
        moving[slots], valid[slots] = boxes.moving[near], True
    return BoxSlots(poses, sizes_m, track, moving, valid)  # type: ignore[arg-type]


def _require_drawable(length_m: Float[np.ndarray, " lines"], slots: int, what: str) -> None:
    if (total_m := np.maximum(length_m, SHORTEST_LINE_M).sum()) > drawable_m(slots):
        raise InputError(
            f"{what} in the sensor's reach add up to {total_m / 1000:.0f} km; expected at most "
            f"{drawable_m(slots) / 1000:g} km. Check that they are in metres, and given once."
        )


def segments_in_reach(
    vector_map: Map | None, frames: Sequence[Frame], origin_m: Origin, reach_m: float, capacity: int
) -> Segments:
    places_m = np.array([frame.sweep.world_from_start[:3, 3] for frame in frames])
    near_m = vector_map.segments_near(places_m, reach_m) - origin_m if vector_map else np.zeros((0, 2, 3))
    _require_drawable(np.linalg.norm(near_m[:, 1] - near_m[:, 0], axis=1), capacity, "The map's lines")
    if len(near_m) > capacity:
        raise InputError(
            f"The map has {len(near_m)} segments in reach; expected at most {capacity}. Raise max_segments."
        )
    held_m = np.pad(near_m.astype(np.float32), ((0, capacity - len(near_m)), (0, 0), (0, 0)))
    return Segments(held_m, np.arange(capacity) < len(near_m))  # type: ignore[arg-type]

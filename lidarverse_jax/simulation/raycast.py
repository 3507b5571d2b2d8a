"""The baseline with no network: observed points, re-projected at other poses. The nearest point wins each ray."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from lidarverse_data.drive import Drive
from lidarverse_data.geometry import inside_box, look_up, to_world
from lidarverse_data.poses import invert, transform
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.points import draw_points
from lidarverse_jax.simulation.frames import Frame, frames_of, stack_sweeps
from lidarverse_jax.simulation.simulator import observed_scans

Points = Float[np.ndarray, "n 3"]

_BATCH = 2**15  # points drawn by one call, whose shape is then fixed
_draw = jax.jit(functools.partial(draw_points, clip_to_fan=True), static_argnums=1)


class _Source(NamedTuple):
    origin_m: Float[np.ndarray, " 3"]
    background: list[tuple[Points, np.ndarray]]  # about the origin, so that float32 holds them
    actors_m: dict[str, Points]  # by track, in the box's frame


def _batches(points_m: Points) -> list[tuple[Points, np.ndarray]]:
    full_m = np.pad(points_m.astype(np.float32), ((0, -len(points_m) % _BATCH), (0, 0)))
    valid = np.arange(len(full_m)) < len(points_m)
    return list(zip(full_m.reshape(-1, _BATCH, 3), valid.reshape(-1, _BATCH), strict=True))


def _source(sensor: Sensor, scan: Scan, frame: Frame) -> _Source:
    pixel, boxes = look_up(sensor, scan.points_m), frame.boxes
    beyond = pixel.range_m >= sensor.min_range_m  # nearer returns are of the vehicle itself
    world_m = to_world(frame.sweep, sensor.sweep_fraction(pixel.column[beyond]), scan.points_m[beyond])
    actors_m = {}
    for i in np.flatnonzero(boxes.moving):
        inside = inside_box(world_m, boxes.world_from_box[i], boxes.size_m[i])
        actors_m[boxes.track[i]], world_m = (
            transform(invert(boxes.world_from_box[i]), world_m[inside]),
            world_m[~inside],
        )
    origin_m = frame.sweep.world_from_start[:3, 3]
    return _Source(origin_m, _batches(world_m - origin_m), actors_m)


def raycast(observed: Drive, source_sensor: Sensor, targets: list[Frame], sensor: Sensor) -> Iterator[Scan]:
    """Points in moving boxes follow their track's box in each target frame."""
    frames = frames_of(observed.sweeps(), observed.boxes)
    sources = [
        _source(source_sensor, scan, frame) for scan, frame in zip(observed_scans(observed), frames, strict=True)
    ]
    for target in targets:
        here_m, boxes = target.sweep.world_from_start[:3, 3], target.boxes
        placed_m = [
            transform(pose, source.actors_m[track]) - here_m
            for pose, track in zip(boxes.world_from_box, boxes.track, strict=True)
            for source in sources
            if track in source.actors_m
        ]
        actors = _Source(here_m, _batches(np.concatenate([np.zeros((0, 3)), *placed_m])), {})
        canvas = np.full((1, *sensor.shape), np.inf, np.float32)
        for source in [*sources, actors]:
            if np.linalg.norm(source.origin_m - here_m) <= source_sensor.max_range_m + sensor.max_range_m:
                sweep = stack_sweeps([target], source.origin_m)
                for points_m, valid in source.background:
                    canvas = _draw(canvas, sensor, sweep, points_m, valid)
        yield Scan.from_range_image(sensor, np.nan_to_num(np.asarray(canvas)[0], posinf=0), measured=True)

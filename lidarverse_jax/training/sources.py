"""Where clips come from: procedural streets, which the device makes, or a training set, which the host reads."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lidarverse_data.training_set import Windows
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.simulation.course import Planner
from lidarverse_jax.simulation.frames import frames_of, stack_sweeps
from lidarverse_jax.streets import road, scanner

_MAX_BOXES, _MAX_SEGMENTS = 512, 65_536


class Clip(NamedTuple):
    """Consecutive scans on the model's grid, near the origin."""

    scans: Scans
    map: Segments


def street_clip(config: ModelConfig, frames: int, key: Array) -> Clip:
    clip = scanner.clip(road.new_street(key), config.sensor, jnp.arange(frames))
    return Clip(clip.scans, clip.map)


@dataclasses.dataclass(frozen=True)
class RecordedClips:
    """A training set's windows, in fixed shapes. Their poses are float64 until they have been recentred here."""

    config: ModelConfig
    windows: Windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Clip:
        window, planner = self.windows[index], Planner(self.config, _MAX_BOXES, _MAX_SEGMENTS)
        frames, origin_m = frames_of(window.sweeps, window.boxes), window.sweeps.world_from_start[0, :3, 3]
        range_m = window.range_m
        if window.sensor != self.config.sensor:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):  # so that it waits for no training step
                range_m = np.array([resample(image, window.sensor, self.config.sensor) for image in range_m])
        boxes = planner.boxes(frames, origin_m)
        boxes = boxes._replace(moving=np.isin(boxes.track, boxes.track[boxes.moving]))  # type: ignore[arg-type]
        scans = Scans._make((range_m, stack_sweeps(frames, origin_m), boxes, np.ones(len(frames), bool)))
        return Clip(scans, planner.segments(window.map, frames, origin_m))

"""The host's half of a run: where it stands, and how controls become blocks of fixed shapes near the origin."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lidarverse_data import trajectory
from lidarverse_data.compensation import compensated
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.poses import invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import Poses
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.layout import BoxSlots, Segments
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.simulation.frames import (
    Frame,
    Origin,
    frames_of,
    padded,
    segments_in_reach,
    stack_boxes,
    stack_sweeps,
)
from lidarverse_jax.simulation.step import Block

_SWEEP_TRAVEL_M = 10.0  # what a sensor can cover in one sweep, and so see beyond its range
_ORIGIN_LAG_M = 400.0  # within this and the sensor's range, float32 resolves 0.03 mm


@dataclasses.dataclass(frozen=True, eq=False)
class Controls:
    """Where the next scans are taken, and what is there. Any number of frames; four at a time wastes no work."""

    poses: Poses  # sensor to world, in the world of the observed scans
    boxes: Sequence[Boxes] | None = None  # one `Boxes` for each pose
    map: Map | None = None
    motion: Poses | None = None  # within each sweep (`start_from_end`); by default, from one pose to the next

    def __post_init__(self) -> None:
        object.__setattr__(self, "poses", trajectory.checked_poses(self.poses, "the controls"))
        if self.motion is not None:
            object.__setattr__(self, "motion", trajectory.checked_poses(self.motion, "the controls' motion"))
        for name in "boxes", "motion":
            if (values := getattr(self, name)) is not None and len(values) != len(self.poses):
                raise InputError(
                    f"The controls have {len(self.poses)} poses and {len(values)} {name}; expected one for each."
                )


class Course(NamedTuple):
    sensor: Sensor  # of the output
    pose_phase: float | None = 0.0
    compensated: bool = False  # as the observed scans were
    frozen: bool = False
    committed: int = 0  # frames that the model has been through
    waiting: tuple[Frame, ...] = ()  # observed frames that do not fill a block, and will start the next
    origin_m: Origin | None = None  # of the device's coordinates, in the user's world
    last_pose: Float[np.ndarray, "4 4"] | None = None
    next_frame: int = 0

    def scans(self, grid: Sensor, block: Block, range_m: Float[np.ndarray, "t h w"]) -> list[Scan]:
        """The scans that a block generated, in the output's pattern."""
        made, grid = block.valid & ~block.known, grid.mounted_like(self.sensor)
        images = (resample(image, grid, self.sensor) for image in range_m[made])
        scans = [Scan.from_range_image(self.sensor, image, measured=False) for image in images]
        if not self.compensated or self.pose_phase is None:
            return scans
        motions = invert(np.asarray(block.sweeps.end_from_start, np.float64)[made])
        return [compensated(scan, self.sensor, m, self.pose_phase) for scan, m in zip(scans, motions, strict=True)]

    def drive(self, controls: Controls, scans: Sequence[Scan]) -> Drive:
        """The scans that these controls led to, once the course has been through them."""
        frames = tuple(range(self.next_frame - len(scans), self.next_frame))
        times_s, boxes = np.array(frames) / self.sensor.rate_hz, tuple(controls.boxes or ()) or None
        scan = dict(zip(frames, scans, strict=True)).__getitem__
        given = controls.poses, times_s, self.sensor, boxes, controls.map, self.pose_phase, controls.motion
        return Drive(frames, scan, *given, compensated=self.compensated)


@dataclasses.dataclass(frozen=True)
class Planner:
    config: ModelConfig
    max_boxes: int
    max_segments: int

    @property
    def causal(self) -> bool:
        return self.config.sampler.visibility == "causal"

    @property
    def _reach_m(self) -> float:
        return self.config.sensor.max_range_m + _SWEEP_TRAVEL_M

    def boxes(self, frames: Sequence[Frame], origin_m: Origin) -> BoxSlots:
        return stack_boxes(frames, origin_m, self._reach_m, self.max_boxes)

    def segments(self, vector_map: Map | None, frames: Sequence[Frame], origin_m: Origin) -> Segments:
        return segments_in_reach(vector_map, frames, origin_m, self._reach_m, self.max_segments)

    def follow(self, origin_m: Origin | None, frame: Frame) -> tuple[Origin, Float[np.ndarray, " 3"]]:
        """The origin for this frame, and how far that moves it: by whole voxels, once the sensor is far from it."""
        here_m, voxel_m = frame.sweep.world_from_start[:3, 3], self.config.cache.voxel_m
        origin_m = here_m if origin_m is None else origin_m
        far = np.abs(here_m - origin_m).max() > _ORIGIN_LAG_M
        move_m = (far * np.round((here_m - origin_m) / voxel_m) * voxel_m).astype(np.float32)
        return origin_m + move_m, move_m

    def block(
        self, course: Course, frames: Sequence[Frame], vector_map: Map | None = None, *, use_layout: bool = False
    ) -> tuple[Course, Block]:
        full = padded(frames, BLOCK_FRAMES) if self.causal else frames
        blank, valid = np.zeros(self.config.latent_shape, np.float32), np.arange(len(full)) < len(frames)
        known = valid & [frame.latents is not None for frame in full]
        origin_m, move_m = self.follow(course.origin_m, frames[0])
        # A bidirectional model has no geometry but frozen geometry.
        has_geometry = self.config.cache.enabled and (self.causal or course.frozen)
        block = Block._make(
            (
                move_m,
                stack_sweeps(full, origin_m),
                self.boxes(full, origin_m),
                self.segments(vector_map, frames, origin_m),
                valid,
                known,
                np.array([blank if frame.latents is None else frame.latents for frame in full]),
                np.bool_(use_layout),
                np.bool_(has_geometry),
                np.bool_(not course.frozen),
            )
        )
        committed, next_frame = course.committed + len(frames), course.next_frame + len(frames) - int(known.sum())
        return course._replace(origin_m=origin_m, committed=committed, next_frame=next_frame), block

    def idle(self) -> Block:
        """A block that leaves a state as it is."""
        still = frames_of(trajectory.sweeps(np.eye(4)[None], None, None), None)
        return self.block(Course(self.config.sensor), still)[1]._replace(valid=np.zeros(BLOCK_FRAMES, bool))  # type: ignore[arg-type]

    def blocks(self, course: Course, controls: Controls) -> Iterator[tuple[Course, Block]]:
        """Each block, with the course as it stands after it."""
        poses, motion = controls.poses, controls.motion
        if motion is None:
            before = [] if course.last_pose is None else [course.last_pose]
            motion = trajectory.sweep_motion(np.array([*before, *poses]))[len(before) :]
        queue = [*course.waiting, *frames_of(trajectory.sweeps(poses, motion, course.pose_phase), controls.boxes)]
        if not self.causal and (course.committed or len(queue) > self.config.sampler.frames):
            raise InputError(
                f"The model is bidirectional and makes one clip of at most {self.config.sampler.frames} "
                f"frames, observed ones included; this run has {course.committed + len(queue)}. "
                "Select fewer, or use a causal model."
            )
        use_layout = controls.map is not None or (controls.boxes is not None and not course.frozen)
        course, done = course._replace(waiting=(), last_pose=poses[-1]), 0
        while done < len(queue):
            frames = queue[done : done + (BLOCK_FRAMES if course.committed else 1)] if self.causal else queue
            course, block = self.block(course, frames, controls.map, use_layout=use_layout)
            done += len(frames)
            yield course, block

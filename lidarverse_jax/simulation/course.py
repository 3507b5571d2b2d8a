"""The host's half of a run: where it stands, and how controls become blocks of fixed shapes near the origin."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from lidarverse_data import trajectory
from lidarverse_data.actions import Actions
from lidarverse_data.compensation import compensated, rescaled
from lidarverse_data.drive import Drive
from lidarverse_data.edits import Edit, edited
from lidarverse_data.errors import InputError
from lidarverse_data.poses import Pose, from_euler, invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import NO_BOXES, Boxes, Map
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import Poses
from lidarverse_jax.language.captions import Embeddings, Text, embedded
from lidarverse_jax.language.motion import motion_prompt
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.ego import ego_state
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.layout import BoxSlots, Segments
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.rendering.shading import scan_of
from lidarverse_jax.rendering.shapes import compiled_enforce
from lidarverse_jax.simulation.frames import (
    Frame,
    Origin,
    carried_on,
    frames_of,
    padded,
    segments_in_reach,
    stack_boxes,
    stack_shapes,
    stack_sweeps,
)
from lidarverse_jax.simulation.step import Block

_SWEEP_TRAVEL_M = 10.0  # what a sensor can cover in one sweep, and so see beyond its range
_ORIGIN_LAG_M = 400.0  # within this and the sensor's range, float32 resolves 0.03 mm


@dataclasses.dataclass(frozen=True, eq=False)
class Controls:
    """Where the next scans are taken, and what is there. Any number of frames; four at a time wastes no work."""

    poses: Poses = None  # type: ignore[assignment]  # sensor to world, in the world of the observed scans
    boxes: Sequence[Boxes] | None = None  # one `Boxes` for each pose
    map: Map | None = None
    motion: Poses | None = None  # within each sweep (`start_from_end`); by default, from one pose to the next
    _: dataclasses.KW_ONLY
    actions: Actions | None = None  # in place of poses
    text: Text | None = None  # a caption, or its embeddings
    motion_prompt: bool = False  # add each block's motion to the text, in words

    def __post_init__(self) -> None:
        if (self.poses is None) == (self.actions is None):
            raise InputError("The controls have both poses and actions, or neither; expected one of the two.")
        if self.poses is not None:
            object.__setattr__(self, "poses", trajectory.checked_poses(self.poses, "the controls"))
        if self.motion is not None:
            object.__setattr__(self, "motion", trajectory.checked_poses(self.motion, "the controls' motion"))
        count = len(self.actions or self.poses)
        for name in "boxes", "motion":
            if (values := getattr(self, name)) is not None and len(values) != count:
                raise InputError(f"The controls have {count} poses and {len(values)} {name}; expected one for each.")


class Course(NamedTuple):
    sensor: Sensor  # of the output
    grid: int = 0  # the `sensor_id` of the model's grid that the run is on
    pose_phase: float | None = 0.0
    compensated: bool = False  # as the observed scans were
    frozen: bool = False
    committed: int = 0  # frames that the model has been through
    waiting: tuple[Frame, ...] = ()  # observed frames that do not fill a block, and will start the next
    origin_m: Origin | None = None  # of the device's coordinates, in the user's world
    last_pose: Float[np.ndarray, "4 4"] | None = None
    next_frame: int = 0
    recent: tuple[Frame, ...] = ()  # the last two that were committed, with their boxes as they were given
    edits: tuple[Edit, ...] = ()
    sensor_from_ground: Pose | None = None  # in the last observed scan
    intensity_scale: float = 1.0

    @property
    def latest(self) -> tuple[Frame, ...]:
        return (*self.recent, *self.waiting)[-2:]

    def posed(self, controls: Controls) -> Controls:
        """Actions go on from the last pose, over the ground. With no such pose, the first scan is at the origin."""
        if controls.actions is None:
            return controls
        ahead = from_euler(np.zeros(3), np.deg2rad(self.sensor.forward_deg))
        vehicle = ahead if self.sensor_from_ground is None else self.sensor_from_ground @ ahead
        poses = controls.actions.poses(np.eye(4), 1 / self.sensor.rate_hz, vehicle)
        start = invert(poses[0]) if self.last_pose is None else self.last_pose
        return dataclasses.replace(controls, poses=start @ poses, actions=None)

    def scans(self, config: ModelConfig, block: Block, range_m: Float[np.ndarray, "t h w"]) -> list[Scan]:
        """The scans that a block generated, in the output's pattern."""
        made, grid, has_shade = (
            block.valid & ~block.known,
            config.mounted_like(self.sensor).sensor,
            config.tokenizer.intensity,
        )
        images = np.array([resample(image, grid, self.sensor, keep_shade=has_shade) for image in range_m])
        if block.shapes and grid != self.sensor:  # outlines are finer here
            images = np.asarray(compiled_enforce(self.sensor, block.sweeps, images, block.shapes, block.boxes))
        scans = [scan_of(self.sensor, image, measured=False, has_shade=has_shade) for image in images[made]]
        scans = [rescaled(scan, self.intensity_scale, np.float32) for scan in scans]
        if not self.compensated or self.pose_phase is None:
            return scans
        motions = invert(np.asarray(block.sweeps.end_from_start, np.float64)[made])
        return [compensated(scan, self.sensor, m, self.pose_phase) for scan, m in zip(scans, motions, strict=True)]

    def drive(self, controls: Controls, scans: Sequence[Scan]) -> Drive:
        """The scans that these controls led to, once the course has been through them."""
        frames = tuple(range(self.next_frame - len(scans), self.next_frame))
        times_s, boxes = np.array(frames) / self.sensor.rate_hz, tuple(controls.boxes or ()) or None
        if self.edits:
            boxes = tuple(edited(own, self.edits)[0] for own in boxes or [NO_BOXES] * len(frames))
        scan = dict(zip(frames, scans, strict=True)).__getitem__
        given = controls.poses, times_s, self.sensor, boxes, controls.map, self.pose_phase, controls.motion
        return Drive(frames, scan, *given, compensated=self.compensated, intensity_scale=self.intensity_scale)


@dataclasses.dataclass(frozen=True)
class Scheduler:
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

    def _ego(self, course: Course, frames: Sequence[Frame]) -> Float[np.ndarray, "t features"] | None:
        if not (self.config.dit and self.config.dit.ego_state):
            return None
        starts = np.array([frame.sweep.world_from_start for frame in (*course.recent, *frames)])
        return ego_state(course.sensor, starts)[len(course.recent) :]

    def _text(self, course: Course, frames: Sequence[Frame], controls: Controls) -> Embeddings | None:
        if not controls.motion_prompt:
            return None if controls.text is None else embedded(self.config, controls.text)
        if not (self.config.text and self.config.text.motion_prompts):
            raise InputError("The model was not trained on motion prompts. Leave them out; the poses set the motion.")
        starts = np.array([frame.sweep.world_from_start for frame in (*course.recent[-1:], *frames)])
        return embedded(
            self.config, controls.text, motion_prompt(starts, 1 / course.sensor.rate_hz, course.sensor.forward_deg)
        )

    def block(
        self, course: Course, frames: Sequence[Frame], vector_map: Map | None = None, *, use_layout: bool = False
    ) -> tuple[Course, Block]:
        full = padded(frames, BLOCK_FRAMES) if self.causal else frames
        blank, valid = np.zeros(self.config.latent_shape, np.float32), np.arange(len(full)) < len(frames)
        known = valid & [frame.latents is not None for frame in full]
        origin_m, move_m = self.follow(course.origin_m, frames[0])
        boxes, voids = zip(*(edited(frame.boxes, course.edits) for frame in full), strict=True)
        full = [frame._replace(boxes=own) for frame, own in zip(full, boxes, strict=True)]
        has_shapes = (valid & ~known).any() and (course.edits or any(own.has_shape.any() for own in boxes))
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
                self._ego(course, full),
                None,
                stack_shapes(full, voids, origin_m, self._reach_m) if has_shapes else None,
                None,
            )
        )
        committed, next_frame = course.committed + len(frames), course.next_frame + len(frames) - int(known.sum())
        recent = (*course.recent, *(frame._replace(latents=None) for frame in frames))[-2:]
        return course._replace(origin_m=origin_m, committed=committed, next_frame=next_frame, recent=recent), block

    def idle(self) -> Block:
        """A block that leaves a state as it is."""
        still = frames_of(trajectory.sweeps(np.eye(4)[None], None, None), None)
        return self.block(Course(self.config.sensor), still)[1]._replace(valid=np.zeros(BLOCK_FRAMES, bool))  # type: ignore[arg-type]

    def alike(self, blocks: Sequence[Block | None]) -> list[Block]:
        """With one structure, so that they stack. What a block lacks is zeros, which stand for none."""
        full = [block or self.idle() for block in blocks]
        for name in "text", "shapes":
            given = next((getattr(block, name) for block in full if getattr(block, name) is not None), None)
            blank = jax.tree.map(np.zeros_like, given)
            full = [block._replace(**{name: blank}) if getattr(block, name) is None else block for block in full]
        return full

    def blocks(self, course: Course, controls: Controls) -> Iterator[tuple[Course, Block]]:
        """Each block, with the course as it stands after it."""
        if course.grid != self.config.sensor_id:
            raise InputError(
                f"This state is not on the simulator's grid, {self.config.sensor.name}. Go on with a Simulator that "
                "has the sensor of the one that began it."
            )
        poses, motion, boxes = course.posed(controls).poses, controls.motion, controls.boxes
        if (
            boxes is None
            and course.latest
            and (course.edits or (self.config.conventions.actor_layer and not course.frozen))
        ):
            boxes = carried_on(course.latest, len(poses))
        if motion is None:
            before = [] if course.last_pose is None else [course.last_pose]
            motion = trajectory.sweep_motion(np.array([*before, *poses]))[len(before) :]
        queue = [*course.waiting, *frames_of(trajectory.sweeps(poses, motion, course.pose_phase), boxes)]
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
            text = self._text(course, frames, controls)
            course, block = self.block(course, frames, controls.map, use_layout=use_layout)
            done += len(frames)
            yield course, block._replace(text=text)  # type: ignore[arg-type]

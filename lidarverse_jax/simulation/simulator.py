"""The host's side of the block step: it recentres poses, pads to fixed shapes, resamples, and raises on overflow."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data import trajectory
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.identify import sensor_of
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.trajectory import Poses
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.spatial import Scans, SpatialMemory, World
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.resample import require_overlap, resample
from lidarverse_jax.simulation import step as block_step
from lidarverse_jax.simulation.frames import (
    Frame,
    Origin,
    frames_of,
    padded,
    segments_in_reach,
    stack_boxes,
    stack_sweeps,
)
from lidarverse_jax.weights.package import Model

_step = jax.jit(block_step.step, static_argnums=0, donate_argnums=2)
_initial_state = jax.jit(block_step.initial_state, static_argnums=0, donate_argnums=3)
_empty_world = jax.jit(SpatialMemory.empty, static_argnums=(0, 1, 2))
_remember = jax.jit(SpatialMemory.remember, static_argnums=0, donate_argnums=1)
_freeze = jax.jit(SpatialMemory.freeze, static_argnums=0, static_argnames="keep_actors", donate_argnums=1)
_copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))

_SWEEP_TRAVEL_M = 10.0  # what a sensor can cover in one sweep, and so see beyond its range


@functools.partial(jax.jit, static_argnums=0)
def _encode_observed(
    config: ModelConfig, networks: Networks, past: Ring | None, range_m: Array, key: Array
) -> tuple[Array, Ring]:
    noise = jax.random.normal(key, (1, len(range_m), *config.latent_shape))
    latents, ring = codec.encode(
        config, networks["tokenizer"], range_m[None], noise, Stream(past, frame_by_frame=past is not None)
    )
    return latents[0], ring


@dataclasses.dataclass(frozen=True, eq=False)
class Controls:
    """Where the next scans are taken, and what is there. Any number of frames; four at a time wastes no work."""

    poses: Poses  # sensor to world, in the world of the observed scans
    boxes: Sequence[Boxes] | None = None  # one `Boxes` for each pose
    map: Map | None = None
    motion: Poses | None = None  # within each sweep (`start_from_end`); by default, from one pose to the next


class SimulatorState(NamedTuple):
    """A value: stepping leaves it as it is, so it can be stepped again to branch."""

    device: block_step.State
    committed: int  # frames that the model has been through
    waiting: tuple[Frame, ...]  # observed frames that do not fill a block, and will start the next
    origin_m: Origin | None
    last_pose: Float[np.ndarray, "4 4"] | None
    next_frame: int
    sensor: Sensor  # of the output
    pose_phase: float | None
    frozen: bool


def observed_scans(drive: Drive) -> Iterator[Scan]:
    for frame, scan in zip(drive.frames, drive.scans(), strict=True):
        if len(scan) == 0:
            raise InputError(
                f"Frame {frame} of {drive.source} has no points; expected a scan. Copy it again, or leave it out."
            )
        yield scan


class Simulator:
    """Open-ended simulation with one model.

    Args:
        sensor: the output's pattern, as a `Sensor`, a name or a file. By default the observed drive's, or the model's.
        cache_voxels: the capacity of the voxel cache. By default 128 for each pixel of the model, up to 8 million.
        max_boxes, max_segments: how many boxes and straight pieces of map may be in the sensor's reach.
    """

    def __init__(
        self,
        model: Model,
        *,
        sensor: Sensor | str | None = None,
        cache_voxels: int | None = None,
        max_boxes: int = 512,
        max_segments: int = 65_536,
    ) -> None:
        if model.config is None or model.config.dit is None:
            raise InputError(f"{model.name} has no DiT to simulate with; expected a world model such as mini.")
        self.model, self.config = model, model.config
        self.sensor = None if sensor is None else load_sensor(sensor)
        self.cache_voxels = cache_voxels or min(128 * self.config.sensor.rows * self.config.sensor.columns, 2**23)
        self.max_boxes, self.max_segments = max_boxes, max_segments
        self.causal = self.config.sampler.visibility == "causal"
        self._reach_m = self.config.sensor.max_range_m + _SWEEP_TRAVEL_M

    def reset(
        self, key: Array | int, observed: Drive | None = None, *, sources: Drive | None = None, frozen: bool = False
    ) -> SimulatorState:
        """Start a run from a seed or a key.

        Args:
            observed: consecutive scans that the run continues.
            sources: the scans that fill the voxel cache; by default the observed ones.
            frozen: keep the world as the sources saw it. Their moving objects follow the boxes of later controls, and
                generated scans are not remembered.
        """
        key = key if isinstance(key, jax.Array) else jax.random.key(key)
        sources = sources or observed
        source_sensor = sensor_of(sources, self.sensor) if sources else self.config.sensor
        sensor = self.sensor or source_sensor
        require_overlap(source_sensor, self.config.sensor)
        require_overlap(self.config.sensor, sensor)

        def on_model_grid(drive: Drive) -> list[np.ndarray]:
            images = (scan.range_image(source_sensor) for scan in observed_scans(drive))
            return [np.asarray(resample(image, source_sensor, self.config.sensor)) for image in images]

        # Actors have room for every source pixel. Rounding up lets runs of a like size share one compilation.
        frozen_frames = 16 * -(-len(sources) // 16) if sources and frozen else 16
        world, origin_m = _empty_world(self.config.memory, self.cache_voxels, frozen_frames), None
        if sources:
            origin_m, images = sources.path()[0][0, :3, 3], on_model_grid(sources)
            world = self._fill(world, frames_of(sources.sweeps(), sources.boxes), images, origin_m, frozen)
        observe_key, run_key = jax.random.split(key)
        state = SimulatorState(
            device=_initial_state(self.config, self.model.networks, run_key, world),
            committed=0,
            waiting=(),
            origin_m=origin_m,
            last_pose=observed.path()[0][-1] if observed else None,
            next_frame=observed.frames[-1] + 1 if observed else 0,
            sensor=sensor,
            pose_phase=sources.pose_phase if sources else 0.0,
            frozen=frozen or (bool(sources) and not self.causal),
        )
        if not observed:
            return state
        latents = self._encode(images if observed is sources else on_model_grid(observed), observe_key)
        known = [
            frame._replace(latents=z)
            for frame, z in zip(frames_of(observed.sweeps(), observed.boxes), latents, strict=True)
        ]
        while self.causal and len(known) >= (count := BLOCK_FRAMES if state.committed else 1):
            state, known = self._advance(state, known[:count], np.zeros((0, 2, 3)), use_layout=False)[0], known[count:]
        return state._replace(waiting=tuple(known))

    def step(self, state: SimulatorState, controls: Controls) -> tuple[SimulatorState, Drive]:
        """Make one scan for each pose of the controls."""
        first, scans = state.next_frame, []
        for advanced, made in self.blocks(state, controls):
            state = advanced
            scans += made
        frames = tuple(range(first, first + len(scans)))
        poses = trajectory.checked_poses(controls.poses, "the controls")
        boxes = None if controls.boxes is None else tuple(controls.boxes)
        times_s = np.array(frames) / state.sensor.rate_hz
        by_frame = dict(zip(frames, scans, strict=True))
        return state, Drive(
            frames, by_frame.__getitem__, poses, times_s, state.sensor, boxes, controls.map, state.pose_phase
        )

    def blocks(self, state: SimulatorState, controls: Controls) -> Iterator[tuple[SimulatorState, list[Scan]]]:
        """`step`, one block at a time. Each block uses up the state that the block before it yielded."""
        poses = trajectory.checked_poses(controls.poses, "the controls")
        for name in "boxes", "motion":
            if (values := getattr(controls, name)) is not None and len(values) != len(poses):
                raise InputError(
                    f"The controls have {len(poses)} poses and {len(values)} {name}; expected one for each."
                )
        if controls.motion is None:
            before = [] if state.last_pose is None else [state.last_pose]
            motion = trajectory.sweep_motion(np.array([*before, *poses]))[len(before) :]
        else:
            motion = trajectory.checked_poses(controls.motion, "the controls' motion")
        queue = [*state.waiting, *frames_of(trajectory.sweeps(poses, motion, state.pose_phase), controls.boxes)]
        if not self.causal and (state.committed or len(queue) > self.config.sampler.frames):
            raise InputError(
                f"{self.model.name} is bidirectional and makes one clip of at most {self.config.sampler.frames} "
                f"frames, observed ones included; this run has {state.committed + len(queue)}. "
                "Select fewer, or use a causal model."
            )
        ends_m = controls.map.segments() if controls.map else np.zeros((0, 2, 3))
        use_layout = controls.map is not None or (controls.boxes is not None and not state.frozen)
        origin_m = poses[0, :3, 3] if state.origin_m is None else state.origin_m
        state = state._replace(device=_copy(state.device), waiting=(), origin_m=origin_m, last_pose=poses[-1])

        done = 0
        while done < len(queue):
            frames = queue[done : done + (BLOCK_FRAMES if state.committed else 1)] if self.causal else queue
            state, range_m = self._advance(state, frames, ends_m, use_layout)
            new = [image for image, frame in zip(range_m, frames, strict=False) if frame.latents is None]
            images = (np.asarray(resample(image, self.config.sensor, state.sensor)) for image in new)
            state, done = state._replace(next_frame=state.next_frame + len(new)), done + len(frames)
            yield state, [Scan.from_range_image(state.sensor, image, measured=False) for image in images]

    def _fill(
        self, world: World, frames: list[Frame], images: list[np.ndarray], origin_m: Origin, frozen: bool
    ) -> World:
        """One update for each block of scans: 0:1, 1:5 and so on."""
        for stop in range(1, len(frames) + BLOCK_FRAMES, BLOCK_FRAMES):
            index = np.arange(BLOCK_FRAMES) + max(stop - BLOCK_FRAMES, 0)
            valid, index = index < min(stop, len(frames)), np.minimum(index, len(frames) - 1)
            block = [frames[i] for i in index]
            boxes = stack_boxes(block, origin_m, self._reach_m, self.max_boxes)
            scans = Scans(np.array([images[i] for i in index]), stack_sweeps(block, origin_m), boxes, valid)  # type: ignore[arg-type]
            if frozen or not self.causal:
                world = _freeze(self.config.memory, world, scans, keep_actors=frozen)
            else:
                world = _remember(self.config.memory, world, scans)
        return self._checked(world)

    def _encode(self, images: list[np.ndarray], key: Array) -> list[np.ndarray]:
        length, latents = BLOCK_FRAMES if self.causal else len(images), []
        past = codec.empty_streams(self.config, self.model.networks["tokenizer"], images=1)[0] if self.causal else None
        for start in range(0, len(images), length):
            range_m = np.array([images[min(i, len(images) - 1)] for i in range(start, start + length)])
            encoded, past = _encode_observed(
                self.config, self.model.networks, past, range_m, jax.random.fold_in(key, start)
            )
            latents += list(np.asarray(encoded))
        return latents[: len(images)]

    def _advance(
        self, state: SimulatorState, frames: list[Frame], ends_m: np.ndarray, use_layout: bool
    ) -> tuple[SimulatorState, np.ndarray]:
        assert state.origin_m is not None
        full = padded(frames, BLOCK_FRAMES) if self.causal else frames
        blank, valid = np.zeros(self.config.latent_shape, np.float32), np.arange(len(full)) < len(frames)
        block = block_step.Block._make(
            (
                stack_sweeps(full, state.origin_m),
                stack_boxes(full, state.origin_m, self._reach_m, self.max_boxes),
                segments_in_reach(ends_m, frames, state.origin_m, self._reach_m, self.max_segments),
                valid,
                valid & [frame.latents is not None for frame in full],
                np.array([blank if frame.latents is None else frame.latents for frame in full]),
                np.bool_(use_layout),
                np.bool_(self.causal or state.frozen),  # a bidirectional model has no geometry but frozen geometry
                np.bool_(not state.frozen),
            )
        )
        device, range_m = _step(self.config, self.model.networks, state.device, block)
        self._checked(device.world)
        return state._replace(device=device, committed=state.committed + len(frames)), np.asarray(range_m)

    def _checked(self, world: World) -> World:
        if int(world.voxels.overflow):
            raise InputError(
                f"The voxel cache is full at {world.voxels.table.capacity} voxels; expected room for the whole run. "
                "Simulate fewer frames, or give the Simulator more cache_voxels."
            )
        return world

"""The host's side of the block step: it starts runs, feeds the device, and raises on overflow."""

import functools
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lidarverse_data.calibration import calibrated
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.edits import Changes, Insert, edited, placed
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import to_points
from lidarverse_data.ground import on_ground
from lidarverse_data.poses import Pose, Sweep
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.vehicle import Plan, Vehicle
from lidarverse_jax import compiling
from lidarverse_jax.memory.spatial import SpatialMemory
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.rendering.resample import require_overlap
from lidarverse_jax.simulation import observing, planning, saving
from lidarverse_jax.simulation import step as block_step
from lidarverse_jax.simulation.course import Controls, Course, Scheduler
from lidarverse_jax.simulation.frames import frames_of, stack_sweeps
from lidarverse_jax.simulation.step import Block, Draft, State, Weights
from lidarverse_jax.weights.package import Model

MAX_CACHE_VOXELS = 2**27


class Output(NamedTuple):
    """All that the host fetches of a block."""

    range_m: RangeImages
    overflow: Int[Array, ""]


def advance(config: ModelConfig, weights: Weights, state: State, block: Block) -> tuple[State, Output]:
    state, range_m = block_step.step(config, weights, state, block)
    return state, Output(range_m, state.world.voxels.overflow)


compiled_advance = compiling.jit(advance, static_argnums=0, donate_argnums=2)
_initial_state = jax.jit(block_step.initial_state, static_argnums=0, donate_argnums=3)
_copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))
_prepared: weakref.WeakKeyDictionary[Model, dict[int, Weights]] = weakref.WeakKeyDictionary()  # shared, by sensor
_render = jax.jit(SpatialMemory.render, static_argnums=0)
_erase = jax.jit(SpatialMemory.erase, static_argnums=0, donate_argnums=1)


class SimulatorState(NamedTuple):
    """A value: unless it is donated, stepping leaves it as it is, so it can be stepped again to branch."""

    device: State
    course: Course

    def usable(self) -> State:
        if self.device.frame.is_deleted():
            raise InputError("This state was donated to an earlier step. Go on from the state that that step returned.")
        return self.device


def _points_m(sensor: Sensor, range_m: np.ndarray) -> np.ndarray:
    return to_points(sensor, range_m)[range_m > 0]


def _ground_in(sensor: Sensor, range_m: np.ndarray) -> Pose | None:
    try:
        return on_ground(_points_m(sensor, range_m))
    except InputError:  # a scan that shows no ground can still be continued
        return None


def planner_grid(model: Model) -> ModelConfig:
    if model.config is None or model.config.planner is None:
        raise InputError(f"{model.name} has no planner; expected a model that was trained with the planning objective.")
    return next(grid for grid in model.config.grids if grid.sensor_id == model.config.planner.sensor_id)


def require_room(overflow: Any) -> None:
    if np.any(overflow):
        raise InputError(
            "The voxel cache is full, and all that it holds is in reach or was given as a source; expected room for "
            "more. Give the Simulator more cache_voxels."
        )


class Simulator:
    """Open-ended simulation with one model.

    Args:
        sensor: the output's pattern, as a `Sensor`, a name or a file. By default the observed drive's, or the model's.
            A model with several sensors works on the one that is most like it, and without it on its first.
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
        self.model, self.sensor = model, None if sensor is None else load_sensor(sensor)
        self.config = model.config.grid_for(self.sensor or model.config.sensor).with_precision(model.precision)
        pixels = self.config.sensor.rows * self.config.sensor.columns
        self.cache_voxels = min(128 * pixels, 2**23) if cache_voxels is None else cache_voxels
        if not 0 < self.cache_voxels <= MAX_CACHE_VOXELS:
            raise InputError(f"Got a cache of {self.cache_voxels} voxels; expected 1 to {MAX_CACHE_VOXELS}.")
        self.scheduler = Scheduler(self.config, max_boxes, max_segments)

    @property
    def weights(self) -> Weights:
        if (row := self.config.sensor_id) not in (prepared := _prepared.setdefault(self.model, {})):
            prepared[row] = block_step.prepare(self.config, self.model.networks)
        return prepared[row]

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
        same, causal = sources is None or sources is observed, self.scheduler.causal
        sources = self._calibrated(sources or observed)
        observed = observed and (sources if same else self._calibrated(observed))
        source_sensor = sources.sensor if sources and sources.sensor else self.sensor or self.config.sensor
        output = self.sensor.mounted_like(source_sensor) if self.sensor else source_sensor
        config = self.config.mounted_like(output)
        course = Course(output, config.sensor_id, frozen=frozen or (bool(sources) and not causal))
        grid = config.sensor
        require_overlap(source_sensor, grid)
        require_overlap(grid, course.sensor)

        def on_model_grid(drive: Drive) -> list[np.ndarray]:
            return [codec.image_of(config, s, source_sensor) for s in map(as_measured(drive).evidence, drive.frames)]

        if sources:
            images = on_model_grid(sources)
            how: observing.Kept = "dynamic" if frozen else "rolling" if causal else "static"
            world, origin_m = observing.filled_world(
                self.scheduler, config.memory, self.cache_voxels, sources, images, how
            )
            require_room(world.voxels.overflow)
            course = course._replace(
                origin_m=origin_m,
                pose_phase=sources.pose_phase,
                compensated=bool(sources.compensated),
                intensity_scale=sources.intensity_scale or 1.0,
            )
        else:
            world = observing.empty_world(self.config.memory, self.cache_voxels, 1)
        observe_key, run_key = jax.random.split(key)
        device = _initial_state(self.config, self.weights, run_key, world)
        if not observed:
            return SimulatorState(device, course)

        images = images if observed is sources else on_model_grid(observed)
        latents = observing.encoded(self.config, self.weights.tokenizer, images, observe_key)
        ground = _ground_in(grid, images[-1])
        frames = frames_of(observed.sweeps(), observed.boxes)
        known = [frame._replace(latents=z) for frame, z in zip(frames, latents, strict=True)]
        while causal and len(known) >= (count := BLOCK_FRAMES if course.committed else 1):
            (course, block), known = self.scheduler.block(course, known[:count]), known[count:]
            device, _ = compiled_advance(config, self.weights, device, block)
        last = {"last_pose": observed.path()[0][-1], "next_frame": observed.frames[-1] + 1}
        return SimulatorState(device, course._replace(waiting=tuple(known), sensor_from_ground=ground, **last))

    def _calibrated(self, drive: Drive | None) -> Drive | None:
        known = drive and calibrated(drive, fallback=self.sensor)
        if drive and known and not np.array_equal(known.path()[0], drive.path()[0]):  # controls would be the cloud's
            raise InputError(f"The points of {drive.source} are not in the sensor's frame. Use lv.calibrated(drive).")
        return known

    def warm_up(self) -> None:
        """Compile now what a causal model's steps will run, so that the first of them is as quick as the rest."""
        if self.scheduler.causal:
            state, controls = self.reset(0), Controls(np.eye(4)[None])
            self.step(state, controls)

    def step(self, state: SimulatorState, controls: Controls, *, donate: bool = False) -> tuple[SimulatorState, Drive]:
        """Make one scan for each pose of the controls.

        With `donate`, the state is updated in place and cannot be used again. That saves a copy, and half the memory.
        """
        controls = state.course.posed(controls)
        blocks = list(self.scheduler.blocks(state.course, controls))  # bad controls must not cost a donated state
        device, course, scans = state.usable() if donate else _copy(state.usable()), blocks[-1][0], []
        for device, made in self._run(device, iter(blocks)):  # noqa: B020, B007
            scans += made
        return SimulatorState(device, course), course.drive(controls, scans)

    def scans(self, state: SimulatorState, controls: Controls, drafts: Iterator[Draft] | None = None) -> Iterator[Scan]:
        """The scans of `step`, as they are made, in memory that does not grow with them. The state is used up."""

        def drafted(block: Block) -> Block:
            own = list(itertools.islice(drafts or (), int(block.valid.sum())))
            return block._replace(
                draft=jax.tree.map(lambda *x: np.stack(x), *own, *own[-1:] * (len(block.valid) - len(own)))
            )

        blocks = (
            (course, drafted(block) if drafts else block)
            for course, block in self.scheduler.blocks(state.course, controls)
        )
        return (scan for _, made in self._run(state.usable(), blocks) for scan in made)

    def edit(
        self,
        state: SimulatorState,
        *,
        insert: Sequence[Insert] = (),
        remove: Sequence[str] = (),
        move: Mapping[str, tuple[float, float]] | None = None,
    ) -> SimulatorState:
        """Change objects from the next scan on, whatever boxes are given later. Places are in the last scan's frame.

        Args:
            insert: for each, its class, x and y in metres, and yaw in degrees.
            remove: tracks.
            move: for each track, metres along x and y.
        """
        course, device = state.course, _copy(state.usable())
        if not course.latest or course.origin_m is None or course.last_pose is None or not self.scheduler.causal:
            raise InputError("An edit needs a causal run that has a scan behind it. Take a step first, or use lv.edit.")
        config, last = self.config.mounted_like(course.sensor), course.latest[-1]
        last = last._replace(boxes=edited(last.boxes, course.edits)[0])
        still = [last._replace(sweep=Sweep(course.last_pose, np.eye(4)))]
        seen_m = _render(
            config.memory,
            device.world,
            stack_sweeps(still, course.origin_m),
            self.scheduler.boxes(still, course.origin_m),
        )
        points_m = _points_m(config.sensor, np.asarray(seen_m[0]))
        edit = placed(Changes(insert, remove, move or {}), [last.boxes], course.last_pose, points_m)
        voids = self.scheduler.boxes([last._replace(boxes=edited(last.boxes, [edit])[1])], course.origin_m)
        world = _erase(config.memory, device.world, jax.tree.map(lambda x: x[0], voids))
        return SimulatorState(device._replace(world=world), course._replace(edits=(*course.edits, edit)))

    def plan(
        self, state: SimulatorState, vehicle: Vehicle, command: str = "straight", key: Array | None = None
    ) -> Plan:
        """The next 4 s, from the scans so far and the vehicle's speed, acceleration and steering.

        It is 8 poses, half a second apart: x and y in metres and the heading, of the rear axle and from where that is.
        Without a key, the planner's noise is the same each time.
        """
        course, own = state.course, planner_grid(self.model)
        if course.grid != own.sensor_id or not course.latest or course.origin_m is None:
            raise InputError(
                f"A plan needs a run on {own.sensor.name} that has a scan behind it. Give the Simulator that sensor, "
                "and observe or take a step."
            )
        last = [course.latest[-1]._replace(boxes=edited(course.latest[-1].boxes, course.edits)[0])]
        seen = (
            self.weights,
            state.usable(),
            stack_sweeps(last, course.origin_m),
            self.scheduler.boxes(last, course.origin_m),
        )
        return planning.plan(self.config.mounted_like(course.sensor), self._planner, vehicle, command, key, *seen)

    @functools.cached_property
    def _planner(self) -> codec.Variables:
        return jax.device_put(self.model.networks["planner"])

    def save(self, state: SimulatorState, path: str | os.PathLike[str]) -> None:
        """Write a state to one file. It replaces only a file that is itself a saved state."""
        saving.write_state(path, self.model, state.usable(), state.course)

    def restore(self, path: str | os.PathLike[str]) -> SimulatorState:
        """A saved state, which goes on exactly as the original would. It needs the same model, grid and K/V frames."""

        def shapes(voxels: int, actors: int) -> State:
            def empty(weights: Weights) -> State:
                world = self.config.memory.empty(voxels)
                world = world._replace(actors=world.actors.resized(actors))
                return block_step.initial_state(self.config, weights, jax.random.key(0), world)

            return jax.eval_shape(empty, self.weights)

        return SimulatorState(*saving.read_state(path, self.model, shapes))

    def _run(self, device: State, blocks: Iterator[tuple[Course, Block]]) -> Iterator[tuple[State, list[Scan]]]:
        """The newest state, with the scans of each block. The device works on one while the host reads the last."""

        def fetched(course: Course, block: Block, output: Output) -> list[Scan]:
            range_m, overflow = jax.device_get(output)
            require_room(overflow)
            return course.scans(self.config, block, range_m)

        unread = None
        for course, block in blocks:
            device, output = compiled_advance(self.config.mounted_like(course.sensor), self.weights, device, block)
            jax.copy_to_host_async(output)
            if unread:
                yield device, fetched(*unread)
            unread = course, block, output
        if unread:
            yield device, fetched(*unread)

"""One drive through a scene: actions move the vehicle, and a sensor gives the scans."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from lidarverse_data import trajectory
from lidarverse_data.calibration import sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.poses import invert
from lidarverse_data.scan import Scan
from lidarverse_data.vehicle import COMMANDS, Vehicle
from lidarverse_jax.driving.scenes import ProceduralScene, Scene
from lidarverse_jax.simulation.course import Controls
from lidarverse_jax.simulation.frames import frames_of
from lidarverse_jax.simulation.simulator import Simulator, SimulatorState
from lidarverse_jax.simulation.streams import Streams

FULL_ACTION = np.array([4.0, 0.6])  # what an action of 1 stands for: acceleration in m/s², and steering in rad

Pedals = Float[np.ndarray, "t 2"]


def checked_actions(actions: ArrayLike, shape: tuple[int, ...]) -> Float[np.ndarray, "... 2"]:
    found = np.asarray(actions)
    if found.shape != shape or found.dtype.kind not in "fiu" or not (np.abs(found) <= 1).all():
        raise InputError(
            f"Got the action {np.array2string(found, threshold=8)}; expected an array of shape {shape} with "
            "acceleration and steering, each from -1 to 1. The episode is as it was."
        )
    return found.astype(float)


class Signals(NamedTuple):
    collision: bool
    off_road: bool
    progress_m: float  # along the route


class Episode:
    """What a policy is given. One that sees only as a real vehicle does reads `recent`, `vehicle` and `command`."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.vehicles, self.sensor = scene, [scene.start], sensor_of(scene.past)
        self.boxes = [scene.boxes(0, scene.start)]
        self._seen = [scene.past]

    @property
    def vehicle(self) -> Vehicle:
        return self.vehicles[-1]

    @property
    def frame(self) -> int:
        return len(self.vehicles) - 1

    @property
    def command(self) -> str:
        return COMMANDS[self.scene.route.command(self.vehicle.place_m)]

    @property
    def is_over(self) -> bool:
        """Whether the scene has no more time, or no more route."""
        left_m = self.scene.route.way_m[-1] - self.scene.route.find(self.vehicle.place_m)[0]
        return bool(self.frame >= self.scene.last_frame or left_m < 50)

    def drive(self, pedals: Pedals) -> Signals:
        """Each row is acceleration in m/s² and steering in rad, and leads to one frame."""
        scene, before, collision, off_road = self.scene, self.vehicle, False, False
        for acceleration_mps2, steering_rad in pedals:
            self.vehicles.append(self.vehicle.driven(acceleration_mps2, steering_rad, 1 / self.sensor.rate_hz))
            self.boxes.append(scene.boxes(self.frame, self.vehicle))
            collision |= bool(self.vehicle.touches(self.boxes[-1]).any()) or scene.blocked(self.frame, self.vehicle)
            off_road |= not scene.on_road(self.vehicle)
        earlier_m, later_m = scene.route.find(np.array([before.place_m, self.vehicle.place_m]))[0]
        return Signals(collision, off_road, float(later_m - earlier_m))

    def controls(self, count: int) -> Controls:
        """For the newest frames. During a sweep, the vehicle keeps its speed and steering."""
        vehicles, period_s = self.vehicles[-count:], 1 / self.sensor.rate_hz
        poses = np.array([self.scene.pose(own) for own in vehicles])
        later = np.array([self.scene.pose(own.driven(0, own.steering_rad, period_s)) for own in vehicles])
        boxes = None if self.scene.past.boxes is None else self.boxes[-count:]
        return Controls(poses, boxes, self.scene.past.map, invert(poses) @ later)

    def see(self, controls: Controls, scans: Sequence[Scan]) -> None:
        past, first = self.scene.past, self._seen[-1].frames[-1] + 1
        numbers = tuple(range(first, first + len(scans)))
        given: Any = {
            "poses": controls.poses,
            "motion": controls.motion,
            "boxes": controls.boxes and (*controls.boxes,),
        }
        times_s = self._seen[-1].clock_s()[-1] + np.arange(1, len(scans) + 1) / self.sensor.rate_hz
        scan = dict(zip(numbers, scans, strict=True)).__getitem__
        self._seen.append(dataclasses.replace(past, frames=numbers, scan=scan, times_s=times_s, **given))

    def seen(self, count: int | None = None) -> Drive:
        """The newest scans or, by default, all: a drive to view or to write."""
        parts = self._seen[-(count or 0) :]
        owner = {frame: part for part in parts for frame in part.frames}
        arrays: Any = {name: np.concatenate([getattr(part, name) for part in parts]) for name in ("poses", "motion")}
        return dataclasses.replace(
            parts[0],
            frames=tuple(owner),
            scan=lambda frame: owner[frame].scan(frame),
            times_s=np.concatenate([part.clock_s() for part in parts]),
            boxes=parts[0].boxes and tuple(own for part in parts for own in part.boxes or ()),
            **arrays,
        )[-(count or 0) :]

    @property
    def recent(self) -> Drive:
        """The newest five scans and their poses, with no boxes and no map."""
        return dataclasses.replace(self.seen(len(self.scene.past)), boxes=None, map=None)


class Sensors:
    """The sensors of some episodes that step together: a world model's or, without one, the exact ray caster."""

    def __init__(self, simulator: Simulator | None, episodes: Sequence[Episode], seeds: Sequence[int]) -> None:
        self._simulator, self.episodes = simulator, list(episodes)
        if simulator:
            states = [simulator.reset(seed, own.scene.past) for own, seed in zip(episodes, seeds, strict=True)]
            self._states: list[SimulatorState] | Streams = states if len(states) == 1 else Streams(simulator, states)

    def restart(self, index: int, episode: Episode, seed: int) -> None:
        self.episodes[index] = episode
        if self._simulator:
            self._states[index] = self._simulator.reset(seed, episode.scene.past)

    def scan(self, counts: Sequence[int]) -> None:
        """Give each episode the scans of so many of its newest frames."""
        controls = [own.controls(count) if count else None for own, count in zip(self.episodes, counts, strict=True)]
        for episode, own, scans in zip(self.episodes, controls, self._scans(controls), strict=True):
            if own:
                episode.see(own, scans)

    def _scans(self, controls: Sequence[Controls | None]) -> list[list[Scan]]:
        if self._simulator is None:
            return [_cast(*pair) if pair[1] else [] for pair in zip(self.episodes, controls, strict=True)]  # type: ignore[arg-type]
        made: list[Drive | None] = [None]
        if isinstance(self._states, Streams):
            made = self._states.step(controls)
        elif controls[0]:
            self._states[0], made[0] = self._simulator.step(self._states[0], controls[0], donate=True)
        return [list(own.scans()) if own else [] for own in made]


def _cast(episode: Episode, controls: Controls) -> list[Scan]:
    assert isinstance(episode.scene, ProceduralScene)
    frames = frames_of(trajectory.sweeps(controls.poses, controls.motion, 0.0), None)
    return [episode.scene.scan(n, own.sweep) for n, own in enumerate(frames, episode.frame + 1 - len(frames))]

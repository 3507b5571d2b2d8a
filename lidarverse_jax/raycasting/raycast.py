"""A scan at any pose and time, from the observed ones."""

import dataclasses
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.calibration import sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.geometry import in_range
from lidarverse_data.poses import Pose, Sweep, invert, rigid
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.hash_table import power_of_two
from lidarverse_jax.raycasting import surfaces
from lidarverse_jax.raycasting.sources import Sources

Image = Float[np.ndarray, "h w"]
Mask = Bool[np.ndarray, "h w"]

_VIEWS, _AMONG = 6, 12  # a scan is made from so many, spread over the nearest so many
_M_PER_S = 3.0  # what time counts for beside distance, in choosing them
_SAME_TIME_S = 1e-3


class Cast(NamedTuple):
    range_m: Image
    intensity: Image | None
    measured: Mask  # false for an object that is where its velocity would take it
    shut: Mask  # rays that cannot return

    def scan(self, sensor: Sensor) -> Scan:
        seen, made = self.range_m > 0, Scan.from_range_image(sensor, self.range_m, measured=True)
        intensity = None if self.intensity is None else self.intensity[seen]
        return dataclasses.replace(made, intensity=intensity, measured=self.measured[seen])


class _Aim(NamedTuple):
    position: int  # of a source
    sweep: Sweep  # the target's, in that source's frame
    trust: float


class Raycaster:
    """Casts the rays of a plan's frames, by their position in it. Both drives have times, on one clock."""

    def __init__(self, observed: Drive, plan: Drive, without: Container[str] = ()) -> None:
        """`without` names moving tracks that are not drawn."""
        self._without = without
        self._sources, self._plan, self.sensor = Sources(observed), plan, sensor_of(plan)
        self._sweeps, self._times_s, self.frames = plan.sweeps(), plan.clock_s(), len(plan)

    def replayed(self, frame: int) -> Scan | None:
        """The observed scan itself, if that is what the plan asks for."""
        sources, pose = self._sources, self._plan.path()[0][frame]
        nearest = int(np.abs(sources.times_s - self._times_s[frame]).argmin())
        is_same = abs(sources.times_s[nearest] - self._times_s[frame]) < _SAME_TIME_S and sources.sensor == self.sensor
        if is_same and np.abs(sources.drive.path()[0][nearest] - pose).max() < 1e-4:
            return sources.scan(nearest).on_grid(self.sensor)
        return None

    def _aims(self, frame: int) -> list[_Aim]:
        """The nearest first."""
        sources, time_s = self._sources, self._times_s[frame]
        start, motion = (part[frame] for part in self._sweeps)  # type: ignore[index]
        start, lag_s = sources.correction(time_s) @ start, np.abs(sources.times_s - time_s)
        gap_m = np.linalg.norm(sources.starts[:, :3, 3] - start[:3, 3], axis=1)
        near = np.argsort(gap_m + _M_PER_S * lag_s, kind="stable")[:_AMONG]
        near = near[gap_m[near] < sources.sensor.max_range_m + self.sensor.max_range_m]
        spread = np.linspace(0, 1, _VIEWS) ** 1.4 * (len(near) - 1)
        near = near[np.maximum(spread.round().astype(int), np.arange(_VIEWS))] if len(near) > _VIEWS else near
        trusts = np.exp(-np.minimum(lag_s[near] - lag_s[near].min(initial=np.inf), 3))
        sweeps = (Sweep(np.float32(invert(sources.starts[i]) @ start), np.float32(motion)) for i in near)
        return list(map(_Aim, near.tolist(), sweeps, trusts.tolist()))

    def _testimonies(
        self, aims: list[_Aim], range_m: jax.Array | np.ndarray, slack_m: float = 0.05
    ) -> list[surfaces.Testimony]:
        views = (self._sources.source(aim.position).view for aim in aims)
        given = zip(aims, views, strict=True)
        return [
            surfaces.testimony(self.sensor, self._sources.grid, a.sweep, range_m, view, a.trust, slack_m)
            for a, view in given
        ]

    def _moves(self, position: int, frame: int, is_latest: bool) -> list[tuple[Pose | None, bool]]:
        """For each actor of a source: its move in the world, if it is drawn, and whether a box tells that."""
        sources, time_s, boxes = self._sources, self._times_s[frame], self._plan.boxes and self._plan.boxes[frame]
        moves: list[tuple[Pose | None, bool]] = []
        for track, velocity in sources.source(position).actors:
            if track in self._without:
                moves.append((None, False))
            elif track and boxes and track in boxes.track:
                there = sources.correction(time_s) @ boxes.world_from_box[boxes.track.index(track)]
                moves.append((there @ invert(sources.box(position, track)), True))
            elif is_latest and (
                abs(lag_s := time_s - sources.times_s[position]) < _SAME_TIME_S or velocity is not None
            ):
                step_m = np.zeros(3) if velocity is None else lag_s * velocity
                is_gone = track and self._plan.boxes and velocity is None
                moves.append((None if is_gone else rigid(np.eye(3), step_m), abs(lag_s) < _SAME_TIME_S))
            else:
                moves.append((None, False))
        return moves

    def _with_actors(self, cast: Cast, aims: list[_Aim], frame: int) -> Cast:
        """The view that is nearest in time draws first. Others only fill in, and only what has a box."""
        sources, drawn = self._sources, np.zeros(self.sensor.shape, bool)
        for order, aim in enumerate(
            sorted(aims, key=lambda aim: abs(sources.times_s[aim.position] - self._times_s[frame]))
        ):
            moves, start = [(None, False), *self._moves(aim.position, frame, order == 0)], sources.starts[aim.position]
            if all(move is None for move, _ in moves):
                continue
            moves += moves[:1] * (max(power_of_two(len(moves)), 128) - len(moves))
            local = np.array([np.eye(4) if m is None else invert(start) @ m @ start for m, _ in moves], np.float32)
            shown, told = np.array([(move is not None, told) for move, told in moves]).T
            given = aim.sweep, sources.source(aim.position).view, local, shown
            range_m, intensity, number = jax.device_get(surfaces.actors(self.sensor, sources.grid, *given))
            wins = range_m < cast.range_m - 0.5 * drawn
            old: Any = cast[:3]
            layers = (np.where(wins, *pair) for pair in zip((range_m, intensity, told[number]), old, strict=True))
            cast, drawn = Cast._make((*layers, cast.shut)), drawn | wins
        return cast

    def cast(self, frame: int) -> Cast:
        sources, aims, shape = self._sources, self._aims(frame), self.sensor.shape
        range_m, intensity = np.full(shape, np.inf, np.float32), np.zeros(shape, np.float32)
        if aims:
            each = [surfaces.proposals(self.sensor, a.sweep, sources.source(a.position).view, a.trust) for a in aims]
            depths = surfaces.distinct(each)
            range_m, intensity = jax.device_get(surfaces.verdict(depths, self._testimonies(aims, depths.range_m)))
        shut = sources.blind if sources.sensor == self.sensor else np.zeros(shape, bool)
        cast = self._with_actors(Cast(range_m, intensity, np.ones(shape, bool), shut), aims, frame)
        has_intensity = sources.scan(len(sources.drive) - 1).intensity is not None
        shut = shut | (cast.intensity == surfaces.DARK)
        range_m = np.where(in_range(self.sensor, cast.range_m) & ~shut, cast.range_m, 0)
        return cast._replace(range_m=range_m, intensity=cast.intensity if has_intensity else None, shut=shut)

    def saw_through(self, frame: int, range_m: Image, slack_m: float) -> Mask:
        """Whether the observed scans, on the whole, found empty space at these ranges."""
        said = jax.device_get(self._testimonies(self._aims(frame), range_m[None], slack_m))
        surface, through, silence = np.sum([np.zeros((3, 1, *range_m.shape)), *said], axis=0)[:, 0]
        return through + silence > surface

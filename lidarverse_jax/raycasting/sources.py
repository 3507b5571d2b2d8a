"""Observed scans as views: registered on each other, with their moving objects told apart. Each is made when needed."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from lidarverse_data.calibration import sensor_of
from lidarverse_data.calibration.beams import with_columns
from lidarverse_data.compensation import fraction_at
from lidarverse_data.drive import Drive
from lidarverse_data.geometry import inside_box, to_world
from lidarverse_data.poses import Pose, Sweep, dot, invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import NO_BOXES
from lidarverse_data.sensor import Sensor
from lidarverse_jax.raycasting import alignment, movers, surfaces

_FINEST_COLUMNS = 2048
KEPT_SCANS = 24  # in memory, however many were observed
_BOX_MARGIN_M = 0.25
_WITNESS_S, _LATEST_WITNESS_S = 0.42, 1.1


class Actor(NamedTuple):
    track: str | None  # None if it has no box
    velocity_m_per_s: np.ndarray | None  # in the world, if it is known


class Source(NamedTuple):
    view: surfaces.View  # in the frame in which its sweep starts
    actors: list[Actor]  # numbered from 1


def finest(sensor: Sensor, scan: Scan) -> Sensor:
    if sensor.irregular_rays or scan.column is not None:
        columns = sensor.columns if scan.column is None else max(int(scan.column.max()) + 1, sensor.columns)
    else:
        columns = with_columns(dataclasses.replace(sensor, columns=_FINEST_COLUMNS), scan.points_m).columns
    # Rounding lets drives of one sensor share a compilation.
    columns = sensor.columns if columns < 1.1 * sensor.columns else min(columns // 64 * 64, _FINEST_COLUMNS)
    return dataclasses.replace(sensor, columns=min(columns, 2**surfaces.INDEX_BITS // sensor.rows))


class Sources:
    """Of a drive with times, whose scans are as they were measured."""

    def __init__(self, drive: Drive) -> None:
        self.drive, self.times_s, self.sensor = drive, drive.clock_s(), sensor_of(drive)
        self.scan = functools.lru_cache(KEPT_SCANS)(lambda position: drive.evidence(drive.frames[position]))
        self._seen = functools.lru_cache(KEPT_SCANS)(self._see)
        self.source = functools.lru_cache(KEPT_SCANS)(self._source)
        self.grid, self._logged = finest(self.sensor, self.scan(len(drive) - 1)), drive.sweeps()
        clouds = map(self._compensated_m, reversed(range(len(drive))))
        self.correction = alignment.corrections(drive.path()[0], self.times_s, clouds)
        self.starts = np.array([self.correction(t) for t in self.times_s]) @ self._logged.world_from_start

    def _see(self, position: int) -> tuple[surfaces.View, movers.Sighting]:
        scan, motion = self.scan(position), self._logged.end_from_start[position]  # type: ignore[index]
        range_m, winner = scan.winners(self.grid)
        values = *scan.points_m.T, np.zeros(len(scan)) if scan.intensity is None else scan.intensity
        x, y, z, intensity = (np.pad(own, (0, 1)).astype(np.float32)[winner] for own in values)
        view = surfaces.view_of(
            self.grid, Sweep(np.eye(4, dtype=np.float32), np.float32(motion)), range_m, (x, y, z), intensity
        )
        points_m = np.reshape(view.point_m, (3, -1)).T
        return view, movers.Sighting(
            self.grid, Sweep(self.starts[position], motion), self.times_s[position], range_m, points_m
        )

    def _compensated_m(self, position: int) -> np.ndarray:
        points_m = self.scan(position).points_m[::2]
        points_m = points_m[dot(points_m, points_m) > self.sensor.min_range_m**2]
        start, motion = (part[position] for part in self._logged)  # type: ignore[index]
        sweep = Sweep(np.float32(invert(self.drive.path()[0][position]) @ start), np.float32(motion))
        return to_world(sweep, fraction_at(points_m[:, 0], points_m[:, 1], self.sensor.start_deg), points_m)

    def box(self, position: int, track: str) -> Pose | None:
        """In the registered world."""
        if not self.drive.boxes or track not in (boxes := self.drive.boxes[position]).track:
            return None
        return self.correction(self.times_s[position]) @ boxes.world_from_box[boxes.track.index(track)]

    def _witnesses(self, position: int, way: int) -> list[int]:
        lag_s = way * (self.times_s - self.times_s[position])
        near = np.flatnonzero((lag_s > 0) & (lag_s < _LATEST_WITNESS_S))[::way].tolist()
        return list(dict.fromkeys(near[:1] + [other for other in near if lag_s[other] < _WITNESS_S][-1:]))

    def _box_velocity(self, position: int, track: str) -> np.ndarray | None:
        others = [other for way in (-1, 1) for other in self._witnesses(position, way)[::-1]]
        other = next((other for other in others if self.box(other, track) is not None), None)
        if other is None:
            return None
        here, there = (self.box(own, track)[:3, 3] for own in (position, other))  # type: ignore[index]
        return (there - here) / (self.times_s[other] - self.times_s[position])

    def _source(self, position: int) -> Source:
        view, sighting = self._seen(position)
        points_m, actors = np.reshape(view.point_m, (3, -1)).T, []
        number, boxes = np.zeros(len(points_m), np.int32), self.drive.boxes[position] if self.drive.boxes else NO_BOXES
        for i in np.flatnonzero(boxes.moving):
            pose = invert(self._logged.world_from_start[position]) @ boxes.world_from_box[i]
            pose[:3, 3] += pose[:3, 2] * (_BOX_MARGIN_M / 2 + 0.05)  # with a margin, but not into the road
            size_m = boxes.size_m[i] + _BOX_MARGIN_M * np.array([2, 2, 1])
            (near,) = np.nonzero(np.abs(points_m[:, 0] - pose[0, 3]) < np.linalg.norm(size_m) / 2)
            if len(inside := near[inside_box(points_m[near], pose, size_m)]):
                actors.append(Actor(boxes.track[i], self._box_velocity(position, boxes.track[i])))
                number[inside] = len(actors)
        sides = [[self._seen(other)[1] for other in self._witnesses(position, way)] for way in (-1, 1)]
        for pixels, velocity in movers.movers(sighting, sides, number > 0):
            actors.append(Actor(None, None if velocity is None else self.starts[position, :3, :3] @ velocity))
            number[pixels] = len(actors)
        return Source(surfaces.with_actors(self.grid, view, number.reshape(self.grid.shape)), actors)

    @functools.cached_property
    def blind(self) -> np.ndarray:
        """The steep rays that return in no scan wherever the vehicle is: they meet the vehicle itself."""
        some = np.unique(np.linspace(0, len(self.drive) - 1, 10).astype(int))
        if len(some) < 3 or np.linalg.norm(np.ptp(self.starts[some, :3, 3], axis=0)) < 2:
            return np.zeros(self.sensor.shape, bool)
        returns = np.any([self.scan(position).range_image(self.sensor) for position in some.tolist()], axis=0)
        return ~returns & (np.array(self.sensor.elevation_deg) < -8)[:, None]

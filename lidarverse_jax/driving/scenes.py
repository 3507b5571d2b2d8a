"""Where an episode takes place. Frames count from its start: frame 0 is the newest scan of its past."""

import dataclasses
import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Complex

from lidarverse_data.actions import SENSOR_AHEAD_M, WHEELBASE_M
from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.ground import on_ground
from lidarverse_data.poses import Pose, Sweep, from_euler, invert, transform
from lidarverse_data.scan import Scan
from lidarverse_data.scene import NO_BOXES, Boxes
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import checked_poses
from lidarverse_data.vehicle import CENTRE_AHEAD_M, SIZE_M, Plan, Route, Vehicle, flat
from lidarverse_jax.simulation.planning import PAST_FRAMES
from lidarverse_jax.streets import drives, expert, roadside, traffic, trips

CORRIDOR_M = 5.25  # a log has no drivable area, so it is a lane and a half to either side of the logged path

_BODY_M, _LEAST_POINTS = (0.5, 1.5), 5  # the heights at which a recorded scan's points are an obstacle, and how many
_fair_trip, _expert, _on_road = jax.jit(expert.fair_trip), jax.jit(expert.plan), jax.jit(roadside.on_road)
_objects, _lines, _pose = jax.jit(traffic.objects_at), jax.jit(roadside.map_lines), jax.jit(trips.sensor_pose)


class Scene(Protocol):
    past: Drive
    start: Vehicle
    route: Route
    last_frame: float

    def pose(self, vehicle: Vehicle) -> Pose:
        """Of its sensor."""

    def boxes(self, frame: int, vehicle: Vehicle) -> Boxes: ...

    def on_road(self, vehicle: Vehicle) -> bool: ...

    def blocked(self, frame: int, vehicle: Vehicle) -> bool:
        """Whether it is in something that has no box."""


@functools.partial(jax.jit, static_argnums=1)
def _before(trip: trips.Trip, rate_hz: float) -> tuple[Sweep, Vehicle]:
    frames = jnp.arange(1 - PAST_FRAMES, 1)
    return trips.sweeps_at(trip, frames, rate_hz), jax.vmap(lambda n: trips.vehicle_at(trip, n / rate_hz))(frames)


def _single(vehicle: Vehicle) -> Vehicle:
    return Vehicle(np.complex64(vehicle.place_m), *np.array(vehicle[1:], np.float32))


class ProceduralScene:
    """A trip that the expert can drive safely for 4 s. Its traffic does not react."""

    last_frame = np.inf

    def __init__(self, seed: int, sensor: Sensor) -> None:
        self._trip, self._sensor = _fair_trip(drives.seed_key(seed))[0], sensor
        self.route, (sweeps, history) = jax.device_get((self._trip.route, _before(self._trip, sensor.rate_hz)))
        vehicles = [Vehicle._make(part[n].item() for part in history) for n in range(PAST_FRAMES)]
        self.start, frames = vehicles[-1], range(1 - PAST_FRAMES, 1)
        starts, ends = (checked_poses(part, "the trip") for part in sweeps)
        around = (_lines(self._trip.street, np.float32(self.start.place_m.real + ahead_m)) for ahead_m in (0, 150))

        @functools.cache
        def scan(number: int) -> Scan:
            return self.scan(frames[number], Sweep(starts[number], ends[number]))

        boxes, numbers = tuple(map(self.boxes, frames, vehicles)), np.arange(PAST_FRAMES)
        rest = sensor, boxes, drives.map_of(around), 0.0, invert(ends), "procedural", f"procedural trip {seed}"
        self.past = Drive(tuple(numbers.tolist()), scan, starts, numbers / sensor.rate_hz, *rest)

    def pose(self, vehicle: Vehicle) -> Pose:
        return checked_poses(np.asarray(_pose(self._trip.street, _single(vehicle)))[None], "the trip")[0]

    def boxes(self, frame: int, vehicle: Vehicle) -> Boxes:
        given = np.float32(frame / self._sensor.rate_hz), np.float32(vehicle.place_m.real)
        return drives.boxes_of(jax.device_get(_objects(self._trip.street, *given)))

    def on_road(self, vehicle: Vehicle) -> bool:
        corners_m = vehicle.corners_m.astype(np.complex64)
        return bool(np.all(_on_road(self._trip.street, np.float32(vehicle.place_m.real), corners_m)))

    def blocked(self, frame: int, vehicle: Vehicle) -> bool:
        return False  # whatever has no box stands off the road

    def scan(self, frame: int, sweep: Sweep) -> Scan:
        """By the exact ray caster."""
        return drives.scanned(self._trip.street, self._sensor, frame, jax.tree.map(np.float32, sweep))

    def expert_plan(self, frame: int, vehicle: Vehicle) -> Plan:
        given = self._trip.route, _single(vehicle), np.float32(frame / self._sensor.rate_hz)
        return np.asarray(_expert(self._trip.street, *given)[0], float)


def _upright(vehicle: Vehicle, height_m: float = 0.0) -> Pose:
    return from_euler(np.array([vehicle.place_m.real, vehicle.place_m.imag, height_m]), np.float64(vehicle.yaw_rad))


def _within(vehicle: Vehicle, place_m: Complex[np.ndarray, " n"], room_m: float) -> Bool[np.ndarray, " n"]:
    seen_m = vehicle.seen(place_m) - CENTRE_AHEAD_M
    return (abs(seen_m.real) < SIZE_M[0] / 2 + room_m) & (abs(seen_m.imag) < SIZE_M[1] / 2 + room_m)


class RecordedScene:
    """A log, of which the first scans are the past. The route is its path, and its objects do as they did."""

    def __init__(self, drive: Drive) -> None:
        if len(drive) <= PAST_FRAMES or len(drive.runs()) > 1:
            raise InputError(
                f"{drive.source} has {len(drive)} scans in {len(drive.runs())} runs; expected more than {PAST_FRAMES} "
                "with no gap. Select such frames."
            )
        drive = calibrated(drive)
        self._log = dataclasses.replace(drive, boxes=drive.boxes or (NO_BOXES,) * len(drive))
        self.past = dataclasses.replace(drive[:PAST_FRAMES], motion=None)  # the last sweep's came from the next pose
        self.last_frame, self._poses = float(len(drive) - PAST_FRAMES), drive.path()[0]
        front = np.exp(1j * np.deg2rad(sensor_of(drive).forward_deg))
        yaw_rad = np.unwrap(np.angle(flat(self._poses[:, :3, :2] @ [front.real, front.imag])))
        place_m = flat(self._poses[:, :3, 3]) - SENSOR_AHEAD_M * np.exp(1j * yaw_rad)
        self._logged, now = [Vehicle(*each, 0.0) for each in zip(place_m, yaw_rad, strict=True)], PAST_FRAMES - 1

        way_m, period_s = self._logged[now - 2].seen(place_m[now]).real, drive.period_s
        steering_rad = np.arctan(WHEELBASE_M * (yaw_rad[now] - yaw_rad[now - 2]) / max(way_m, 0.5))
        self.start = Vehicle(place_m[now], yaw_rad[now], max(way_m / (2 * period_s), 0), 0.0, steering_rad)
        # A standing vehicle's poses jitter, so the route takes a point for each metre. It runs on past the log's ends.
        kept = [self._logged[0].ahead_m(-back_m) for back_m in range(10, 0, -1)]
        for own_m in *place_m, *self._logged[-1].ahead_m(np.arange(1, 200)):
            kept += [own_m] * int(abs(own_m - kept[-1]) >= 0.99)
        self.route = Route.through(np.array(kept))
        self._way_m = np.maximum.accumulate(self.route.find(place_m)[0])
        self._height_m = -on_ground(drive.scan(drive.frames[now]).points_m)[2, 3]

    def pose(self, vehicle: Vehicle) -> Pose:
        """It is as high as the log was there, and leans as that did."""
        way_m = self.route.find(vehicle.place_m)[0]
        nearest, height_m = np.abs(self._way_m - way_m).argmin(), np.interp(way_m, self._way_m, self._poses[:, 2, 3])
        logged = self._poses[nearest]
        return _upright(vehicle, height_m) @ invert(_upright(self._logged[nearest], logged[2, 3])) @ logged

    def _position(self, frame: int) -> int:
        return min(frame + PAST_FRAMES, len(self._log)) - 1

    def boxes(self, frame: int, vehicle: Vehicle) -> Boxes:
        assert self._log.boxes is not None
        return self._log.boxes[self._position(frame)]

    def on_road(self, vehicle: Vehicle) -> bool:
        return bool((np.abs(self.route.find(vehicle.corners_m)[1]) <= CORRIDOR_M).all())

    def blocked(self, frame: int, vehicle: Vehicle) -> bool:
        """By the log's scan of that moment, without what it shows of its own vehicle."""
        position = self._position(frame)
        points_m = transform(self._poses[position], self._log.scan(self._log.frames[position]).points_m.astype(float))
        up_m, place_m = points_m[:, 2] - self.pose(vehicle)[2, 3] + self._height_m, flat(points_m)
        inside = _within(vehicle, place_m, 0) & ~_within(self._logged[position], place_m, 0.3)
        return bool((inside & (up_m > _BODY_M[0]) & (up_m < _BODY_M[1])).sum() >= _LEAST_POINTS)

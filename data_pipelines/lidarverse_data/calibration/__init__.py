"""Finds from a drive's scans what its files do not say: the sensor, how it is mounted, and how scans were processed."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lidarverse_data.calibration import beams, order, sweep
from lidarverse_data.calibration.diagnosis import Misfit, diagnosis, nearest_m, require_own_frame
from lidarverse_data.calibration.sweep import Compensation
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive, briefly
from lidarverse_data.errors import InputError
from lidarverse_data.poses import Pose, dot, invert, transform
from lidarverse_data.scan import Scan
from lidarverse_data.selection import Selection
from lidarverse_data.sensor import Sensor

_FEWEST_POINTS, _TRIES = 100, 8
_STANDING_M = 0.02  # of travel in a sweep, under which compensation changes nothing that matters


class _Fit(NamedTuple):
    sensor: Sensor
    measured: Scan
    compensation: Compensation | None
    cloud_from_sensor: Pose | None = None


def _beyond_vehicle(scan: Scan) -> Scan:
    return scan[dot(scan.points_m, scan.points_m) > Sensor.min_range_m**2]


def _usable(drive: Drive, positions: np.ndarray, errors: list[InputError]) -> Iterator[tuple[int, Scan]]:
    """One damaged file is for whoever needs it to report, and must not cost the drive its sensor."""
    for position in positions[:_TRIES].tolist():
        try:
            if len(_beyond_vehicle(scan := drive.scan(drive.frames[position]))) >= _FEWEST_POINTS:
                yield position, scan
        except InputError as error:
            errors.append(error)


def _first_usable(drive: Drive, positions: np.ndarray) -> tuple[int, Scan]:
    errors: list[InputError] = []
    if found := next(_usable(drive, positions, errors), None):
        return found
    tried = briefly(sorted(drive.frames[position] for position in positions[:_TRIES]))
    raise next(iter(errors), None) or Misfit(
        f"{drive.source} has no points in frames {tried}, or under {_FEWEST_POINTS} beyond {Sensor.min_range_m} m; "
        "expected whole sweeps in metres."
    )


def _rate_hz(drive: Drive, scan: Scan, usual_hz: float) -> float:
    """From the times of the points or else of the scans, which may be only some of those that were made."""
    between_s = np.median(np.diff(drive.times_s)) if drive.times_s is not None and len(drive) > 1 else 0
    if scan.time_s is not None:
        within_s = float(np.ptp(scan.time_s))
        covered = np.mean(np.histogram(np.arctan2(*scan.points_m.T[1::-1]), 36, (-np.pi, np.pi))[0] > 0)
        between_s = within_s if covered > 0.9 and abs(between_s - within_s) > 0.1 * within_s else between_s
    rate_hz = 1 / between_s if 1 / 35 < between_s < 1 / 4.5 else usual_hz
    return usual_hz if abs(rate_hz / usual_hz - 1) < 0.08 else round(float(rate_hz), 1)


def _forward_deg(drive: Drive) -> float:
    """The way in which the sensor travels, to 45 degrees. Backwards takes more proof, since vehicles reverse."""
    if drive.poses is None:
        return 0.0
    x, y, z = (invert(drive.poses[:-1]) @ drive.poses[1:])[:, :3, 3].sum(axis=0)
    if abs(z) > max(2, 2 * np.hypot(x, y)):
        raise InputError(
            f"The poses of {drive.source} move along the sensor's z axis, as a camera's do; expected those of a "
            "LiDAR whose z points up. Multiply each by the camera-from-LiDAR extrinsic."
        )
    angle_deg = 45.0 * round(np.rad2deg(np.arctan2(y, x)) / 45) + 0.0
    return angle_deg if np.hypot(x, y) > (20 if abs(angle_deg) > 100 else 2) else 0.0


def _fits(drive: Drive, position: int, scan: Scan, slowest_first: np.ndarray) -> Iterator[_Fit | None]:
    """Ever bolder explanations of a scan."""
    rate_hz = _rate_hz(drive, scan, 1 / drive.period_s)
    start_deg, found = order.start_deg(scan, rate_hz), None

    def fit(scan: Scan, found: Compensation | None, mount: Pose | None = None) -> _Fit | None:
        points_m = found.undo(scan, rate_hz) if found else scan.points_m
        sensor = drive.sensor or beams.beams_of(points_m, order.rings(scan))
        good = sensor and beams.misfit(sensor, points_m) < 1
        return _Fit(sensor, dataclasses.replace(scan, points_m=points_m), found, mount) if sensor and good else None

    motion = np.tile(np.eye(4), (len(drive), 1, 1)) if drive.motion is None else drive.motion
    if drive.compensated or (drive.compensated is None and _travels(motion[position])):
        phases = sweep.USUAL_PHASES if drive.pose_phase is None else (drive.pose_phase,)
        found = sweep.from_motion(scan, motion[position], rate_hz, start_deg, phases, certain=bool(drive.compensated))
    if found:
        yield fit(scan, found)
    yield fit(scan, None)
    require_own_frame(drive, position, scan)
    if found and (calm := next(_usable(drive, slowest_first, []), None)):  # bumps bend sweeps more than poses show
        yield fit(_beyond_vehicle(calm[1]), found._replace(motion=motion[calm[0]]))
    if (ring := order.rings(scan)) is None or len(order.sweeps_in(scan)) > 1:
        return
    for moved in False, True:
        found, mount = sweep.from_rings(scan, ring, rate_hz, start_deg, moved=moved)
        if np.linalg.norm(mount[:3, 3]) < 10 and -0.1 < found.pose_phase < 1.1:
            local = dataclasses.replace(scan, points_m=transform(invert(mount), scan.points_m))
            found = found._replace(pose_phase=float(np.clip(round(found.pose_phase, 2), 0, 1)))
            yield fit(local, found if _travels(found.motion) else None, mount if moved else None)


def _travels(motion: Pose) -> bool:
    return bool(np.linalg.norm(motion[:3, 3]) > _STANDING_M)


def _in_sensor_frame(drive: Drive, cloud_from_sensor: Pose) -> Drive:
    def moved(scan: Scan, _: int) -> Scan:
        return dataclasses.replace(
            scan, points_m=transform(invert(cloud_from_sensor).astype(np.float32), scan.points_m)
        )

    poses = None if drive.poses is None else drive.poses @ cloud_from_sensor
    (x, y, z), tilt_deg = cloud_from_sensor[:3, 3], np.rad2deg(np.arccos(min(cloud_from_sensor[2, 2], 1)))
    return drive.with_scans(moved, poses=poses, motion=None).noting(
        f"The points were not in the sensor's frame. Their rings put it at ({x:.2f}, {y:.2f}, {z:.2f}) m, tilted by "
        f"{tilt_deg:.1f} degrees; points and poses are now the sensor's."
    )


def _intensity_scale(scan: Scan) -> float:
    """1 and 255 are conventions. Beyond them there is none, so a power of two stands above nearly all returns."""
    if scan.intensity is None or scan.intensity.max() <= 1.5:
        return 1.0
    return (
        255.0
        if scan.intensity.max() <= 255
        else 2.0 ** math.ceil(math.log2(max(np.quantile(scan.intensity, 0.99), 256)))
    )


def _min_range_m(whole: Scan) -> float:
    """On a car, the nearest returns are of the car. Indoors, they are the scene."""
    range_m = np.linalg.norm(whole.points_m, axis=1)
    return 0.5 if np.mean((range_m > 1) & (range_m < Sensor.min_range_m)) > 0.15 else Sensor.min_range_m


def _explained(drive: Drive, whole: Scan, fit: _Fit) -> Drive:
    scan = _beyond_vehicle(whole)
    sensor, found = fit.sensor, fit.compensation
    if fit.cloud_from_sensor is not None:
        drive = _in_sensor_frame(drive, fit.cloud_from_sensor)
    rate_hz = _rate_hz(drive, scan, sensor.rate_hz)
    start_deg = order.start_deg(fit.measured, rate_hz)
    start_deg = found.start_deg if found and start_deg is None else start_deg
    if drive.sensor is None:
        forward_deg = _forward_deg(drive)
        sensor = dataclasses.replace(
            sensor.mounted(forward_deg, 180 + forward_deg), rate_hz=rate_hz, min_range_m=_min_range_m(whole)
        )
        sensor = beams.with_columns(sensor, fit.measured.points_m)
    if start_deg is not None:
        sensor = sensor.mounted(sensor.forward_deg, start_deg)

    # Sweeps that lie on their beams as they are took time, and a pose in their middle is never far wrong.
    raw_phase = 0.5 if drive.compensated is None and drive.pose_phase is None else drive.pose_phase
    drive = dataclasses.replace(
        drive,
        sensor=sensor,
        compensated=found is not None,
        pose_phase=found.pose_phase if found else raw_phase,
        intensity_scale=drive.intensity_scale or _intensity_scale(scan),
        motion=drive.motion if drive.compensated else None,
    )
    if found and len(drive) == 1 and (drive.motion is None or np.allclose(drive.motion, np.eye(4))):
        return dataclasses.replace(drive, motion=found.motion[None])  # no other pose tells of it
    return drive


def _calibrated(drive: Drive, allowed: np.ndarray) -> Drive:
    """Compensation shows best where the sensor is fast, and a world frame where it has come far."""
    travel_m = np.zeros(len(drive)) if drive.motion is None else np.linalg.norm(drive.motion[:, :3, 3], axis=1)
    travel_m[[0, -1]] /= 2  # their motion is known from one side only
    fastest_first = allowed[np.argsort(-travel_m[allowed].round(1), kind="stable")]
    position, scan = _first_usable(drive, fastest_first)
    if nearest_m(scan) > Sensor.max_range_m:  # angles alone would fit in any unit
        require_own_frame(drive, position, scan)
    fit = next(filter(None, _fits(drive, position, _beyond_vehicle(scan), fastest_first[::-1])), None)
    if fit is None and (count := len(order.sweeps_in(scan))) > 1:
        note = f"Each scan merges {count} sensors. The first is used; --topic 1 chooses the second."
        return _calibrated(drive.with_scans(lambda scan, _: order.sweeps_in(scan)[0]).noting(note), allowed)
    if fit is None:
        raise diagnosis(drive, position, scan)
    known = _explained(drive, scan, fit)
    last = drive.poses is not None and next(_usable(as_measured(known), allowed[::-1], []), None)
    if last and beams.misfit(fit.sensor, _beyond_vehicle(last[1]).points_m) > 1:
        require_own_frame(known, *last)
    return known


def calibrated(drive: Drive, frames: Selection | None = None, fallback: Sensor | None = None) -> Drive:
    """The drive with its sensor, compensation and intensity scale known. Only a few scans among `frames` are read.

    Points that fit no spinning sensor raise a diagnosis, unless a `fallback` is given to project them on regardless.
    """
    if drive.sensor is not None and drive.compensated is not None:
        return drive
    if not drive.has_scans:
        return dataclasses.replace(drive, sensor=drive.sensor or fallback, compensated=False)
    try:
        return _calibrated(
            drive, np.searchsorted(drive.frames, (drive if frames is None else drive.select(frames)).frames)
        )
    except Misfit:
        if fallback is None:
            raise
    sensor = drive.sensor or fallback
    drive = dataclasses.replace(drive, sensor=sensor, compensated=False, pose_phase=None)
    return drive.noting(f"The points fit no spinning sensor, and are projected on {sensor.name} as they are.")


def sensor_of(drive: Drive) -> Sensor:
    if (sensor := calibrated(drive).sensor) is None:
        raise InputError(f"{drive.source} has neither scans nor a sensor.json. Name a sensor with --sensor.")
    return sensor

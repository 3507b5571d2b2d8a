"""Between points as a source has them and as the sensor measured them, which is what lies on its beams."""

import dataclasses

import numpy as np
from jaxtyping import Float

from lidarverse_data.drive import Drive
from lidarverse_data.geometry import to_world
from lidarverse_data.levelling import levelled
from lidarverse_data.poses import Pose, Sweep, invert, part_of, rigid, transform, transform_partly
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor

Points = Float[np.ndarray, "n 3"]
Fractions = Float[np.ndarray, " n"]


def fraction_at(x: np.ndarray, y: np.ndarray, start_deg: float) -> Fractions:
    """How far a clockwise sweep has come when it looks this way."""
    turns = start_deg / 360 - np.arctan2(y, x) / (2 * np.pi)
    return turns - np.floor(turns)


def undone(points_m: Points, motion: Pose, pose_phase: float, when: Fractions | float) -> tuple[Points, Fractions]:
    """Compensated points where they were measured, and when. `when` is that, or the azimuth at which sweeps start."""
    start_m = transform(part_of(motion, pose_phase).astype(points_m.dtype), tuple(points_m.T))
    turn_back = invert(rigid(motion[:3, :3], np.zeros(3))).astype(points_m.dtype)
    travel_m = motion[:3, 3].tolist()

    def at(fraction: Fractions) -> Points:
        moved_m = tuple(part - fraction * by for part, by in zip(start_m, travel_m, strict=True))
        return np.array(transform_partly(turn_back, fraction, moved_m)).T

    if not isinstance(when, np.ndarray):  # a point's azimuth sets its time, and its time moves it
        x, y, _ = at(fraction_at(points_m[:, 0], points_m[:, 1], when)).T
        when = fraction_at(x, y, when)
    return at(when), when


def compensated(scan: Scan, sensor: Sensor, motion: Pose, pose_phase: float) -> Scan:
    """A scan with times, moved to the pose that holds at that phase."""
    assert scan.time_s is not None
    sweep = Sweep(invert(part_of(motion, pose_phase)).astype(np.float32), invert(motion).astype(np.float32))
    points_m = np.stack(to_world(sweep, scan.time_s * np.float32(sensor.rate_hz), tuple(scan.points_m.T)), axis=1)
    return dataclasses.replace(scan, points_m=points_m)


def rescaled(scan: Scan, factor: float, dtype: type) -> Scan:
    if scan.intensity is None or factor == 1:
        return scan
    return dataclasses.replace(scan, intensity=(scan.intensity.astype(np.float64) * factor).astype(dtype))


def as_measured(drive: Drive) -> Drive:
    """A calibrated drive with its compensation undone, and with 1 as the intensity of a strong return."""

    def measured(scan: Scan, position: int) -> Scan:
        scan = rescaled(scan, 1 / (drive.intensity_scale or 1), np.float64)  # so that it comes back exactly
        if not drive.compensated or drive.pose_phase is None:
            return scan
        assert drive.sensor is not None
        rate_hz = np.float32(drive.sensor.rate_hz)
        when = drive.sensor.start_deg if scan.time_s is None else scan.time_s * rate_hz
        motion = drive.path()[1] if drive.motion is None else drive.motion
        points_m, fraction = undone(scan.points_m, motion[position], drive.pose_phase, when)
        return dataclasses.replace(scan, points_m=levelled(drive.sensor, points_m, fraction), time_s=fraction / rate_hz)

    return drive.with_scans(measured, compensated=False, intensity_scale=1.0)


def as_recorded(drive: Drive, scan: Scan, position: int) -> Scan:
    """A measured or simulated scan for one of the drive's frames, with the drive's compensation and intensity scale."""
    if drive.compensated and drive.pose_phase is not None:
        assert drive.sensor is not None and drive.motion is not None
        scan = compensated(scan, drive.sensor, drive.motion[position], drive.pose_phase)
    return rescaled(scan, drive.intensity_scale or 1, np.float32)

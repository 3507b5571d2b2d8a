"""Which sensor made a scan."""

import numpy as np
from jaxtyping import Float

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import look_up
from lidarverse_data.poses import dot
from lidarverse_data.sensor import Sensor, load_sensor, sensor_names

_BEAM_WIDTH_DEG = 0.03  # nine points in ten lie this close to a beam of the right sensor


def _misfit_deg(sensor: Sensor, points_m: Float[np.ndarray, "n 3"]) -> float:
    pixel = look_up(sensor, points_m)
    elevation_rad = np.arcsin(np.clip(pixel.from_origin_m[2] / pixel.range_m, -1, 1))
    return float(np.rad2deg(np.quantile(np.abs(elevation_rad - sensor.elevation_rad[pixel.row]), 0.9)))


def _cones(points_m: Float[np.ndarray, "n 3"]) -> list[Sensor]:
    """The sensor whose beams are the distinct elevations of these points, if they have such."""
    x, y, z = points_m.astype(np.float64).T
    elevation_deg = np.rad2deg(np.arctan2(z, np.hypot(x, y)))
    order = np.argsort(-elevation_deg)
    groups = np.split(order, np.flatnonzero(np.diff(elevation_deg[order]) < -2 * _BEAM_WIDTH_DEG) + 1)
    beams = [group for group in groups if len(group) >= 8]
    if not 2 <= len(beams) <= 256:
        return []
    azimuth = np.sort(np.arctan2(y, x)[max(beams, key=len)])
    columns = int(np.clip(np.round(2 * np.pi / max(np.median(np.diff(azimuth)), 1e-4)), 2, Sensor.columns))
    phase_deg = np.rad2deg(np.angle(np.exp(1j * columns * (azimuth - np.pi)).mean())) / columns
    elevations = tuple(round(float(np.median(elevation_deg[beam])), 4) for beam in beams)
    return [Sensor("fitted", elevations, columns, first_azimuth_deg=round(180 + float(phase_deg), 4))]


def sensor_of(drive: Drive, fallback: Sensor | None = None) -> Sensor:
    """The drive's own sensor; else a built-in or a fitted one on whose beams its first scan lies."""
    if drive.sensor is not None:
        return drive.sensor
    points_m = drive.scan(drive.frames[0]).points_m
    points_m = points_m[dot(points_m, points_m) > Sensor.min_range_m**2]
    if len(points_m):
        for sensor in [*map(load_sensor, sensor_names()), *_cones(points_m)]:
            if _misfit_deg(sensor, points_m[:: len(points_m) // 5000 + 1]) < _BEAM_WIDTH_DEG:
                return sensor
    if fallback is None:
        raise InputError(
            f"Frame {drive.frames[0]} of {drive.source} lies on the beams of no known sensor; expected a spinning "
            "sensor's points in its own frame. Name the sensor with --sensor, or put a sensor.json beside the scans."
        )
    return fallback

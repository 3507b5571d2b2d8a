"""A vehicle rocks faster than its poses tell. So undone compensation leaves a slow wave in a sweep's elevations."""

import functools

import numpy as np
from jaxtyping import Float

from lidarverse_data.geometry import look_up
from lidarverse_data.sensor import Sensor

_PARTS, _SAMPLES = 24, 4000
_STEP_RAD, _WIDTH_RAD = np.deg2rad(0.01), np.deg2rad(0.03)
_SHIFTS = np.arange(-20, 21)  # in steps


@functools.lru_cache(maxsize=8)
def _closeness(sensor: Sensor) -> Float[np.ndarray, " steps"]:
    """To a beam, for each elevation from straight down."""
    off_rad = np.subtract.outer(np.arange(-np.pi / 2, np.pi / 2, _STEP_RAD), sensor.elevation_rad)
    return np.exp(-((np.abs(off_rad).min(axis=1) / _WIDTH_RAD) ** 2))


def levelled(
    sensor: Sensor, points_m: Float[np.ndarray, "n 3"], fraction: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "n 3"]:
    """Each part of the sweep is raised or lowered onto the beams, by up to 0.2 degrees, if that clearly fits better."""
    some = np.random.default_rng(0).integers(max(len(points_m), 1), size=min(_SAMPLES, len(points_m)))
    x, y, z = look_up(sensor, points_m[some]).from_origin_m
    step = np.rint((np.arctan2(z, np.hypot(x, y)) + np.pi / 2) / _STEP_RAD).astype(int)
    part = np.clip(fraction[some] * _PARTS, 0, _PARTS - 1).astype(int)
    scores = (part == np.arange(_PARTS)[:, None]) @ _closeness(sensor).take(step[:, None] - _SHIFTS, mode="clip")
    if scores.max(axis=1).sum() <= 1.1 * scores[:, _SHIFTS == 0].sum():
        return points_m
    # Evenly spaced beams fit as well a whole beam away, so a part leans to its neighbours' shift, and to none.
    scores = scores + (np.roll(scores, 1, axis=0) + np.roll(scores, -1, axis=0)) / 4
    shift_rad = _STEP_RAD * _SHIFTS[np.argmax(scores * (1 - 0.01 * np.abs(_SHIFTS)) - 1e-9 * np.abs(_SHIFTS), axis=1)]
    wave_rad = np.interp(fraction, (np.arange(_PARTS) + 0.5) / _PARTS, shift_rad).astype(points_m.dtype)
    x, y, z = points_m.T
    return np.array([x, y, z - wave_rad * np.hypot(x, y)]).T

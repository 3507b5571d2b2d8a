"""What was done to a scan after it was measured: compensation for motion, and a move into another frame."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarverse_data.calibration.beams import Rings, fit_lines, sharpness, thinned
from lidarverse_data.compensation import Fractions, Points, undone
from lidarverse_data.poses import Pose, from_euler, invert, transform
from lidarverse_data.scan import Scan

USUAL_PHASES = (0.5, 1.0, 0.0)
_USUAL_STARTS_DEG = (180, 0, 90, -90)
_CLEARLY_SHARPER = 1.03


class Compensation(NamedTuple):
    motion: Pose
    pose_phase: float
    start_deg: float

    def when(self, scan: Scan, rate_hz: float) -> Fractions | float:
        return self.start_deg if scan.time_s is None else scan.time_s * np.float32(rate_hz)

    def undo(self, scan: Scan, rate_hz: float) -> Points:
        return undone(scan.points_m, self.motion, self.pose_phase, self.when(scan, rate_hz))[0]


def from_motion(
    scan: Scan, motion: Pose, rate_hz: float, start_deg: float | None, phases: Sequence[float], *, certain: bool
) -> Compensation | None:
    """The way of undoing this motion that leaves the sharpest rings; unless it is `certain`, sharper than they are."""
    some = scan[thinned(np.arange(len(scan)), 3000)]

    def best_of(starts_deg: Sequence[float], phases: Sequence[float]) -> tuple[float, Compensation]:
        tried = (Compensation(motion, phase, start) for start, phase in itertools.product(starts_deg, phases))
        return max(((sharpness(each.undo(some, rate_hz)), each) for each in tried), key=lambda pair: pair[0])

    score, best = best_of(_USUAL_STARTS_DEG if start_deg is None else (start_deg,), phases)
    if start_deg is None and (other := best_of(range(10, 360, 10), phases))[0] > _CLEARLY_SHARPER * score:
        score, best = other
    return best if certain or score > _CLEARLY_SHARPER * sharpness(some.points_m) else None


def from_rings(
    scan: Scan, ring: Rings, rate_hz: float, start_deg: float | None, *, moved: bool
) -> tuple[Compensation, Pose]:
    """The motion, and with `moved` the sensor's pose in the cloud, that make each ring a cone. It needs no poses.

    A turn about z leaves cones as they are, so it is not found, and does no harm.
    """
    from scipy.optimize import least_squares

    chosen = thinned(np.arange(len(scan)), 3000)
    some, ring = scan[chosen], ring[chosen]
    points_m = some.points_m.astype(np.float64)

    def unpacked(x: np.ndarray, start_deg: float) -> tuple[Compensation, Pose]:
        motion = from_euler(x[:3], 0.0, *x[3:5])
        if moved:
            return Compensation(motion, 0.5, start_deg), from_euler(x[5:8], 0.0, *x[8:])
        return Compensation(motion, 0.5 + x[5], start_deg), np.eye(4)

    def off_deg(x: np.ndarray, start_deg: float, own_origins: bool) -> np.ndarray:
        found, mount = unpacked(x, start_deg)
        measured_m = found.undo(Scan(transform(invert(mount), points_m), time_s=some.time_s), rate_hz)
        # The small pull toward 0 settles what the rings cannot tell, such as the phase of a sensor that stands.
        return np.concatenate([fit_lines(measured_m, ring, own_origins=own_origins)[2], 0.05 * x])

    def fit(start_deg: float, own_origins: bool) -> tuple[float, np.ndarray, float]:
        x = np.zeros(10 if moved else 6)
        for scale_deg in 1.0, 0.03:
            done = least_squares(
                off_deg, x, loss="soft_l1", f_scale=scale_deg, max_nfev=8, args=(start_deg, own_origins)
            )
            x = done.x
        return done.cost * (1.5 if own_origins else 1), x, start_deg

    starts_deg = _USUAL_STARTS_DEG[:2] if start_deg is None else (start_deg,)
    _, x, start = min(itertools.starmap(fit, itertools.product(starts_deg, (False, True))), key=lambda one: one[0])
    found, mount = unpacked(x, start)
    if moved:  # a height that all beams share is the mount's
        measured_m = found.undo(Scan(transform(invert(mount), points_m), time_s=some.time_s), rate_hz)
        mount[:3, 3] += mount[:3, 2] * np.median(fit_lines(measured_m, ring, own_origins=True)[1][ring])
    return found, mount

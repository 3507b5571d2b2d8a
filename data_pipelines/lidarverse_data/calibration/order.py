"""What the order and the times of a file's points tell: their rings, where a sweep starts, and merged sensors."""

import numpy as np

from lidarverse_data.calibration.beams import Rings, fit_lines
from lidarverse_data.compensation import fraction_at
from lidarverse_data.errors import InputError
from lidarverse_data.scan import Scan

_FAR_M = 6.0  # nearer points' azimuths depend too much on where the origin is
_JUMP = 25 / 360


def rings(scan: Scan) -> Rings | None:
    """The scan's own; else those of points that are stored ring by ring, from the front or from the back."""
    if scan.row is not None and len(scan) and scan.row.min() >= 0 and len(np.unique(scan.row)) > 3:
        return scan.row.astype(int)
    x, y, _ = scan.points_m.T
    y = y * np.sign(np.median(np.diff(fraction_at(x, y, 0))))
    counted = [np.cumsum(np.diff(fraction_at(x, y, start_deg), prepend=0) < -0.5) for start_deg in (0, 180)]
    if not 3 < counted[0][-1] < len(scan) / 50:
        return None
    return min(counted, key=lambda ring: np.abs(fit_lines(scan.points_m, ring, own_origins=True)[2]).mean())


def _turns(scan: Scan) -> tuple[np.ndarray, np.ndarray] | None:
    """If points are stored as they were fired: the far ones, and how far the sensor turns on to each."""
    x, y, _ = scan.points_m.T
    (far,) = np.nonzero(np.hypot(x, y) > _FAR_M)
    steps = (np.diff(fraction := fraction_at(x[far], y[far], 0), prepend=fraction[:1]) + _JUMP) % 1 - _JUMP
    return (far, steps) if 0.5 < steps.sum() < 6.5 and (steps > _JUMP).sum() < 20 else None


def start_deg(scan: Scan, rate_hz: float) -> float | None:
    """The azimuth at which the sweep starts, if the points have times or are in their order, and it runs clockwise."""
    x, y, _ = scan.points_m.T
    if scan.time_s is not None:
        mean = np.exp(1j * (np.arctan2(y, x) + 2 * np.pi * rate_hz * scan.time_s)).mean()
        return round(float(np.rad2deg(np.angle(mean)))) if abs(mean) > 0.8 else None
    if (turns := _turns(scan)) is None or not 0.9 < turns[1].sum() < 1.1:
        return None
    first = turns[0][:20]
    return round(float(np.rad2deg(np.arctan2(y[first].sum(), x[first].sum()))))


def sweeps_in(scan: Scan) -> list[Scan]:
    """Merged clouds often hold one sensor's whole turn after another's."""
    far, steps = _turns(scan) or (np.zeros(0), np.zeros(0))
    cuts, turned, done = [0], np.cumsum(steps), 0.0
    while len(turned) and turned[-1] - done > 1.5:
        ends = ((steps > _JUMP) & (turned - steps - done > 0.9)) | (turned - done > 1.02)
        cuts.append(far[ends.argmax()])
        done = turned[ends.argmax()]
    return [scan[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True)]


def one_sweep(scan: Scan, number: int, source: object) -> Scan:
    found = sweeps_in(scan)
    if not 0 <= number < len(found):
        raise InputError(f"A scan of {source} holds {len(found)} sweeps; expected --topic 0 to {len(found) - 1}.")
    return found[number]

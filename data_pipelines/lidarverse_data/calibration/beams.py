"""A table of beams, from points as they were measured. On one beam, z / distance is linear in 1 / distance."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from lidarverse_data.compensation import Points
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import look_up
from lidarverse_data.sensor import MAX_ROWS, Sensor, load_sensor, sensor_names

Rings = Int[np.ndarray, " n"]

_MOST = 0.8  # the share of the points that is asked to fit
_SAME_TABLE_DEG, _LOOSEST_DEG = 0.04, 0.25
_FEWEST_POINTS = 8  # of a beam
_BIN_DEG = 0.04
_FLAT = 1e-7  # a variance of 1 / distance
_HEIGHTS_M = np.linspace(-0.3, 0.3, 121)  # at which a beam may start


def thinned(items: np.ndarray, count: int) -> np.ndarray:
    """At random, since a stride could keep hitting the same beams."""
    return items if len(items) <= count else items[np.sort(np.random.default_rng(0).choice(len(items), count, False))]


def _off_beam_deg(sensor: Sensor, points_m: Points) -> tuple[Float[np.ndarray, " n"], Rings]:
    pixel = look_up(sensor, points_m)
    elevation_rad = np.arcsin(np.clip(pixel.from_origin_m[2] / pixel.range_m, -1, 1))
    return np.rad2deg(np.abs(elevation_rad - sensor.elevation_rad[pixel.row])), pixel.row


def misfit(sensor: Sensor, points_m: Points) -> float:
    """Under 1 if most points lie near a beam, and much nearer than half way to the next."""
    off_deg, row = _off_beam_deg(sensor, thinned(points_m, 4000))
    apart_deg = np.abs(np.subtract.outer(sensor.elevation_deg, sensor.elevation_deg))
    allowed_deg = np.minimum(np.partition(apart_deg, 1)[:, 1] / 4, _LOOSEST_DEG)
    return float(np.quantile(off_deg / allowed_deg[row], _MOST))


def recognised(points_m: Points) -> Sensor | None:
    some_m = thinned(points_m, 4000)
    for sensor in map(load_sensor, sensor_names()):
        off_deg, row = _off_beam_deg(sensor, some_m)
        in_use = len(np.unique(row[off_deg < _SAME_TABLE_DEG])) > 0.7 * sensor.rows
        if in_use and np.quantile(off_deg, _MOST) < _SAME_TABLE_DEG and misfit(sensor, some_m) < 1:
            return sensor
    return None


def _bins(points_m: Points, heights_m: np.ndarray) -> Int[np.ndarray, "heights n"]:
    x, y, z = points_m.T
    elevation_deg = np.rad2deg(np.arctan2(z - heights_m[:, None].astype(z.dtype), np.hypot(x, y)))
    return ((elevation_deg + 90) / _BIN_DEG).astype(np.int32)


def sharpness(points_m: Points) -> float:
    """The chance that two points have one elevation, as seen from the best height. It needs no table."""
    counts = (np.bincount(bins) for bins in _bins(points_m, _HEIGHTS_M[::15]))
    return max(float(np.sum((count[1:] + count[:-1]) ** 2)) for count in counts) / len(points_m) ** 2


def fit_lines(points_m: Points, ring: Rings, *, own_origins: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each ring's slope and height at the axis, and how far each point is off its ring, in degrees."""
    x, y, z = points_m.astype(np.float64).T
    per_m = 1 / np.maximum(np.hypot(x, y), 0.1)
    slope, weight = z * per_m, np.ones(len(z))
    for _ in range(3):  # each turn listens less to the points that were far off
        total, u, s, uu, us = (np.bincount(ring, weight * v) for v in (1, per_m, slope, per_m**2, per_m * slope))
        total = np.maximum(total, 1e-9)
        spread, shared = uu / total - (u / total) ** 2, us / total - u * s / total**2
        # A ring on flat ground has one distance, which cannot tell height from slope. It goes by its neighbours.
        told = np.flatnonzero(spread > 100 * _FLAT)[np.argsort((s / total)[spread > 100 * _FLAT])]
        usual_m = np.interp(s / total, (s / total)[told], shared[told] / spread[told]) if len(told) else 0
        height_m = own_origins * (shared + _FLAT * usual_m) / (spread + _FLAT)
        rise = (s - height_m * u) / total
        off_deg = np.rad2deg((slope - rise[ring] - height_m[ring] * per_m) / (1 + slope**2))
        weight = 1 / (1 + (off_deg / (3 * np.median(np.abs(off_deg)) + 1e-4)) ** 2)
    return rise, height_m, off_deg


def _table(points_m: Points, ring: Rings) -> Sensor | None:
    """With one origin, unless an origin for each beam fits far better."""
    points_m, ring = points_m[ring >= 0], ring[ring >= 0]
    (seen,) = np.nonzero(np.bincount(ring) >= _FEWEST_POINTS)
    if not 4 <= len(seen) <= MAX_ROWS:
        return None
    one, each = (fit_lines(points_m, ring, own_origins=own) for own in (False, True))
    apart = np.quantile(np.abs(one[2]), _MOST) > 1.5 * np.quantile(np.abs(each[2]), _MOST) + 0.005
    rise, height_m, _ = each if apart else one
    down = seen[np.argsort(-rise[seen])]
    count = np.bincount(ring)[down]
    beside = np.minimum(np.append(0, count[:-1]), np.append(count[1:], 0))
    down = down[count > beside / 20]  # a beam sees about as much as its neighbours; strays do not
    if np.abs(height_m[down]).max() > 0.5:
        return None
    try:
        origins_m = tuple(height_m[down].round(4).tolist()) if apart else None
        return Sensor("fitted", tuple(np.rad2deg(np.arctan(rise[down])).round(4).tolist()), beam_origin_z_m=origins_m)
    except InputError:  # two rings of one elevation are no beams
        return None


def _voted_rings(points_m: Points, heights_m: np.ndarray) -> Rings:
    """A Hough transform. The beam with the most points takes them, and their votes are withdrawn; -1 is no beam."""
    bins, width = _bins(points_m, heights_m), int(180 / _BIN_DEG) + 2
    cells = bins + width * np.arange(len(heights_m))[:, None]
    votes, ring = np.bincount(cells.ravel(), minlength=width * len(heights_m)), np.full(len(points_m), -1)
    x, y, z = points_m.astype(np.float64).T
    flat_m, strongest, nearest_deg = np.hypot(x, y), 0, np.full(len(z), np.inf)
    for number in range(MAX_ROWS // 2):
        pairs = votes[:-1] + votes[1:]
        (height, first), most = divmod(int(pairs.argmax()), width), int(pairs.max())
        if most < max(_FEWEST_POINTS, (strongest := max(strongest, most)) / 50):
            break
        core = (ring == -1) & (bins[height] >= first) & (bins[height] <= first + 1)
        (rise,), (height_m,), _ = fit_lines(points_m[core], 0 * ring[core], own_origins=len(heights_m) > 1)
        off_deg = np.rad2deg(np.abs(np.arctan2(z - height_m, flat_m) - np.arctan(rise)))
        taken = core | ((ring == -1) & (off_deg < 1.5 * _BIN_DEG))
        is_fringe = most < strongest / 4 and np.median(nearest_deg[taken]) < 2.5 * _BIN_DEG  # of a stronger beam
        ring[taken], nearest_deg = -2 if is_fringe else number, np.minimum(nearest_deg, off_deg)
        votes -= np.bincount(cells[:, taken].ravel(), minlength=len(votes))
    return np.maximum(ring, -1)


def _tables(points_m: Points, ring: Rings | None) -> Iterator[Sensor | None]:
    yield recognised(points_m)
    if ring is not None:
        yield _table(points_m, ring)
    some_m = thinned(points_m, 30_000)
    for heights_m in np.zeros(1), _HEIGHTS_M:
        voted = _voted_rings(some_m, heights_m)
        table = _table(some_m, voted) if (voted >= 0).mean() > _MOST else None
        # Lines that were laid side by side to cover a smear leave no empty space between them.
        yield table if table and misfit(table, some_m) < 0.7 else None


def beams_of(points_m: Points, ring: Rings | None) -> Sensor | None:
    """A built-in sensor or a fitted one, if the points lie on its beams."""
    best, least = None, 1.0
    for sensor in filter(None, _tables(points_m, ring)):
        if (own := misfit(sensor, points_m)) < least:
            best, least = sensor, own
        if least < 0.15 or sensor.name != "fitted":
            break
    return best


def with_columns(sensor: Sensor, points_m: Points) -> Sensor:
    """No more columns than the sensor fires, which would leave holes. If it fires on a grid, that is the grid."""
    row, azimuth = look_up(sensor, points_m).row, np.arctan2(points_m[:, 1], points_m[:, 0]).astype(np.float64)
    steps = np.diff(np.sort(azimuth + 8 * row))
    steps = steps[steps > 1e-4]  # two returns of one ray are no step
    usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 1e-4
    fired = round(2 * np.pi / steps[np.abs(steps - usual) <= usual / 10].mean()) if len(steps) else sensor.columns
    columns = int(np.clip(fired, 16, sensor.columns))
    turn = np.exp(1j * columns * (azimuth - sensor.azimuth_rad[0] - sensor.row_offset_rad[row]))
    phases = np.bincount(row, turn.real, sensor.rows) + 1j * np.bincount(row, turn.imag, sensor.rows)
    if np.abs(phases).sum() < 0.9 * len(row):
        return dataclasses.replace(sensor, columns=columns if columns < 0.98 * sensor.columns else sensor.columns)
    if abs(phases.sum()) > 0.9 * len(row):
        first_deg = sensor.first_azimuth_deg + round(float(np.rad2deg(np.angle(phases.sum()))) / columns, 3)
        return dataclasses.replace(sensor, columns=columns, first_azimuth_deg=first_deg)
    offsets_deg = np.rad2deg(sensor.row_offset_rad + np.angle(phases) / columns).round(4)
    return dataclasses.replace(sensor, columns=columns, row_azimuth_offset_deg=tuple(offsets_deg.tolist()))

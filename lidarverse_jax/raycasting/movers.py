"""Objects that move and have no box: found where one scan sees through another's points, and given a velocity."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import ndimage

from lidarverse_data.geometry import project
from lidarverse_data.poses import Pose, Sweep, invert, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.points import CHUNK

Points = Float[np.ndarray, "n 3"]

_REACH_M = 60.0
_OBJECT_CELL_M, _MATCH_CELL_M, _MATCH_SLICE_M = 0.4, 0.15, 0.5
_LOWEST_M, _BODY_M, _HIGHEST_M, _LONGEST_M = 0.25, 2.5, 4.0, 20.0
_FASTEST_M_PER_S, _SLOWEST_M_PER_S = 30.0, 0.5
_FEWEST_POINTS, _SAMPLES, _STRAY_M = 6, 250, 4.0
# Of a long vehicle, which slides along its own side, only the ends show that it moves. So a count will do for a share.
_SEEN_THROUGH_SHARE, _SEEN_THROUGH_COUNT, _CLOSE_FIT = 0.25, 12, 0.75
_LEAST_GAIN, _NO_SHIFT = 0.15, (np.zeros(1, int),) * 2
_ALL_BUT = 0.8  # an object that is seen through so much is dropped if it cannot be followed
_LEAST_FIT, _FIT_PER_M_PER_S = 0.5, 0.01  # of its overlap with another scan. A wide search finds likenesses by chance


def _cells(points_m: Points, cell_m: float) -> tuple[np.ndarray, np.ndarray]:
    x, y = ((points_m[:, :2] + _REACH_M) / cell_m).astype(int).T
    return x, y


def _grid(cell_m: float, value: Any) -> np.ndarray:
    return np.full([int(2 * _REACH_M / cell_m) + 1] * 2, value)


@functools.partial(jax.jit, static_argnums=0)
def _passed(
    sensor: Sensor, sweep: Sweep, clear_m: Float[Array, "h w"], points_m: Float[Array, "3 n"]
) -> Bool[Array, " n"]:
    pixel = project(sensor, sweep, (points_m[0], points_m[1], points_m[2]), jax.lax.fori_loop)
    return pixel.in_fan & (clear_m[pixel.row, pixel.column] > 1.005 * pixel.range_m + 0.2)


class Sighting:
    """What stands on the ground in one scan, and how far it saw. Points are in the frame in which its sweep starts."""

    def __init__(self, sensor: Sensor, sweep: Sweep, time_s: float, range_m: np.ndarray, points_m: Points) -> None:
        self.sensor, self.sweep, self.time_s, self._range_m = sensor, sweep, time_s, range_m
        (near,) = np.nonzero((range_m.ravel() > 0) & (np.abs(points_m[:, :2]) < _REACH_M).all(axis=1))
        lowest_m, cells = _grid(1.0, np.inf), _cells(points_m[near], 1.0)
        np.minimum.at(lowest_m, cells, points_m[near, 2])
        height_m = points_m[near, 2] - ndimage.minimum_filter(lowest_m, 5)[cells]
        raised = (height_m > _LOWEST_M) & (height_m < _HIGHEST_M)
        self.pixels, self.points_m, self.height_m = near[raised], points_m[near[raised]], height_m[raised]

    def from_other(self, other: "Sighting") -> Pose:
        return invert(self.sweep.world_from_start) @ other.sweep.world_from_start

    @functools.cached_property
    def _clear_m(self) -> Float[Array, "h w"]:
        """The nearest return around each ray. With none at all, a dark surface may be anywhere."""
        columns = 2 * max(self.sensor.columns // 1000, 1) + 1
        nearest_m = ndimage.minimum_filter(
            np.where(self._range_m > 0, self._range_m, np.inf), (3, columns), mode=("nearest", "wrap")
        )
        return jax.device_put(np.nan_to_num(nearest_m, posinf=0))

    def sees_through(self, other: "Sighting") -> Bool[np.ndarray, " n"]:
        sweep = Sweep(other.from_other(self).astype(np.float32), np.float32(self.sweep.end_from_start))
        count = len(other.points_m)
        chunks_m = np.pad(other.points_m.T, ((0, 0), (0, CHUNK - count % CHUNK))).reshape(3, -1, CHUNK).swapaxes(0, 1)
        return np.concatenate([_passed(self.sensor, sweep, self._clear_m, own_m) for own_m in chunks_m])[:count]


class _Witness(NamedTuple):
    """Another scan, in the frame of the one whose objects are sought."""

    lag_s: float
    passed: Bool[np.ndarray, " n"]  # of that one's points
    occupied: np.ndarray  # by slice of height: 1 where it has a point, and less beside one
    vacated: np.ndarray  # where it has a point that that one sees through


def _slices(points_m: Points) -> np.ndarray:
    return np.clip((points_m[:, 2] + 3) / _MATCH_SLICE_M, 0, 11).astype(int)


def _witness(own: Sighting, other: Sighting) -> _Witness:
    points_m = transform(own.from_other(other), other.points_m)
    inside = (np.abs(points_m[:, :2]) < _REACH_M - 1).all(axis=1)
    vacated = _grid(_MATCH_CELL_M, False)
    occupied = np.zeros((12, *vacated.shape), np.uint8)
    place = np.ravel_multi_index(_cells(points_m[inside], _MATCH_CELL_M), vacated.shape)
    cells = np.unique(_slices(points_m[inside]) * vacated.size + place)

    def around(cells: np.ndarray, reach: int) -> np.ndarray:
        steps = np.arange(-reach, reach + 1)
        return cells[:, None, None] + steps[:, None] * len(vacated) + steps

    for reach, value in (2, 1), (1, 3), (0, 4):
        occupied.ravel()[around(cells, reach)] = value
    vacated.ravel()[around(place[own.sees_through(other)[inside]], 2)] = True
    return _Witness(other.time_s - own.time_s, other.sees_through(own), occupied, vacated)


def _overlaps(points_m: Points, witness: _Witness, shifts: Sequence[np.ndarray]) -> Float[np.ndarray, "x y"]:
    """Each axis's shifts are consecutive."""
    (xs, ys), (wide, deep) = _cells(points_m, _MATCH_CELL_M), map(len, shifts)
    x_range, y_range = (
        np.arange(c.min() + own[0], c.max() + own[-1] + 1) for c, own in zip((xs, ys), shifts, strict=True)
    )
    around = witness.occupied.take(x_range, 1, mode="clip").take(y_range, 2, mode="clip").astype(np.uint16)
    total = np.zeros((wide, deep), np.uint16)  # there are at most `_SAMPLES` points
    for z, x, y in np.c_[_slices(points_m), xs - xs.min(), ys - ys.min()].tolist():
        total += around[z, x : x + wide, y : y + deep]
    return total / (4 * len(points_m))


def _velocity(
    points_m: Points, passed: np.ndarray, witnesses: Sequence[_Witness], standing: float
) -> tuple[float, np.ndarray] | None:
    """How well the best one fits, if it clearly beats the fit of standing still.

    Each witness narrows the search for the next, which is more exact unless it saw another side of the object.
    """
    velocity, doubt, found = np.zeros(2), _FASTEST_M_PER_S, None
    for witness in witnesses:
        per_cell = _MATCH_CELL_M / witness.lag_s
        span = int(min(np.ceil(doubt / abs(per_cell)), 100))
        shifts = [round(own / per_cell) + np.arange(-span, span + 1) for own in velocity]
        overlap = _overlaps(points_m, witness, shifts) - 0.003 * np.hypot(*np.ix_(*shifts)) * abs(per_cell)
        best = np.unravel_index(overlap.argmax(), overlap.shape)
        crest = ndimage.label(overlap >= overlap.max() - 0.03)[0]
        shift = np.array([own[0] for own in shifts]) + ndimage.center_of_mass(crest == crest[best])
        velocity, doubt = shift * per_cell, 3 * abs(per_cell)
        x, y = np.clip(
            _cells(points_m, _MATCH_CELL_M) + shift.round().astype(int)[:, None], 0, len(witness.vacated) - 1
        )
        shown, fit, speed = max(passed.sum(), witness.vacated[x, y].sum()), overlap.max(), np.hypot(*velocity)
        still = max(standing, _overlaps(points_m, witness, _NO_SHIFT).item())
        has_left = shown > _SEEN_THROUGH_SHARE * len(x) and fit > still + _LEAST_GAIN
        is_within_itself = speed * abs(witness.lag_s) < np.ptp(points_m[:, :2], axis=0).max() / 3
        slides = is_within_itself and shown > _SEEN_THROUGH_COUNT and fit > max(_CLOSE_FIT, (1 + 3 * still) / 4)
        if (has_left or slides) and speed > _SLOWEST_M_PER_S and fit > _LEAST_FIT + _FIT_PER_M_PER_S * (speed - 5):
            found = fit, velocity
    return found


class Mover(NamedTuple):
    pixels: Int[np.ndarray, " n"]
    velocity_m_per_s: Float[np.ndarray, " 3"] | None  # in the scan's frame; None if it was not found again


def _groups(own: Sighting, among: np.ndarray) -> Int[np.ndarray, " n"]:
    """Points that touch, as seen from above, share a number. Those that are left out have 0."""
    cells, bodies = _cells(own.points_m, _OBJECT_CELL_M), _grid(_OBJECT_CELL_M, False)
    bodies[tuple(axis[among & (own.height_m < _BODY_M)] for axis in cells)] = True
    return ndimage.label(bodies, np.ones((3, 3)))[0][cells] * among


def _objects(own: Sighting, among: np.ndarray, suspect: np.ndarray) -> list[np.ndarray]:
    """The groups of which enough points are suspect."""
    label = _groups(own, among)
    enough = np.bincount(label, suspect) >= np.clip(0.1 * np.bincount(label), _FEWEST_POINTS, 100)
    groups = (np.flatnonzero(label == number) for number in np.flatnonzero(enough[1:]) + 1)
    return [members for members in groups if np.ptp(own.points_m[members, :2], axis=0).max() <= _LONGEST_M]


def movers(own: Sighting, sides: Sequence[Sequence[Sighting]], taken: Bool[np.ndarray, " pixels"]) -> list[Mover]:
    """`sides` holds earlier scans and later ones, each from the nearest in time on. `taken` pixels have a box."""
    witnesses, free = [[_witness(own, other) for other in side] for side in sides if side], ~taken[own.pixels]
    if not witnesses or not free.any():
        return []
    passed = np.any([witness.passed for side in witnesses for witness in side], axis=0)
    # What drives away stands in its own earlier shadow. It is known by the place that it left, nearer the sensor.
    vacated, flat_m = np.any([w.vacated for side in witnesses for w in side], axis=0), np.hypot(*own.points_m.T[:2])
    way_m = (own.points_m * (1 - back_m / np.maximum(flat_m, 9))[:, None] for back_m in np.arange(0, 8, 0.5))
    suspect = passed | np.any([vacated[_cells(points_m, _MATCH_CELL_M)] for points_m in way_m], axis=0)
    found: list[tuple[np.ndarray, np.ndarray | None]] = []

    def follow(members: np.ndarray, *, may_drop: bool) -> None:
        some = members[np.unique((own.points_m[members] // 0.3) @ [1, 1e3, 1e6], return_index=True)[1]]
        some = some[:: len(some) // _SAMPLES + 1]
        sides = witnesses if len(some) >= _FEWEST_POINTS else []
        standing = max(_overlaps(own.points_m[some], side[-1], _NO_SHIFT).item() for side in witnesses)
        fits = filter(None, (_velocity(own.points_m[some], passed[some], side, standing) for side in sides))
        if (best := max(fits, key=lambda fit: fit[0], default=None)) or (
            may_drop and passed[members].mean() > _ALL_BUT
        ):
            found.append((members, best and np.pad(best[1], (0, 1))))
            free[members] = False

    for members in _objects(own, free, suspect):
        follow(members, may_drop=True)
    # What passes close by parked cars is one group with them. It is the part whose cells are mostly seen through.
    cell = np.ravel_multi_index(_cells(own.points_m, _OBJECT_CELL_M), _grid(_OBJECT_CELL_M, False).shape)
    for members in _objects(own, free & (np.bincount(cell, passed - 0.5)[cell] > 0), passed):
        follow(members, may_drop=len(members) > 100)
    # A side that is seen at a slant falls apart into columns. Those that stand in an object's lane are part of it.
    label = _groups(own, free)
    is_stray = (label > 0) & (
        passed | (np.bincount(label[np.unique(cell, return_index=True)[1]], minlength=label.max() + 1)[label] <= 3)
    )
    for number, (members, velocity) in enumerate(found):
        if velocity is not None:
            along, across = (
                own.points_m[:, :2] @ [velocity[:2], [velocity[1], -velocity[0]]] / np.hypot(*velocity[:2])
            ).T
            in_lane = (
                np.abs(across - np.clip(across, across[members].min(), across[members].max())) < _OBJECT_CELL_M / 2
            )
            in_lane &= np.abs(along - np.clip(along, along[members].min(), along[members].max())) < _STRAY_M
            found[number] = np.append(members, np.flatnonzero(in_lane & is_stray)), velocity
    return [Mover(own.pixels[members], velocity) for members, velocity in found]

"""Boxes by frame, from a flat list of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lidarverse_data.scene import NO_BOXES, Boxes
from lidarverse_data.trajectory import Poses, Times

_RECENT_S, _LEAST_TRAVEL_M, _LEAST_SPEED_M_PER_S = 1.05, 0.5, 1.0


def _has_moved(time_s: Times, track: np.ndarray, centre_m: np.ndarray) -> np.ndarray:
    """Judged from the past second alone, so that no box tells a forecast of the future."""
    order = np.lexsort((time_s, track))
    apart_s = time_s[order] + np.unique(track[order], return_inverse=True)[1] * (np.ptp(time_s) + 2 * _RECENT_S)
    earlier = np.empty_like(order)
    earlier[order] = order[np.searchsorted(apart_s, apart_s - _RECENT_S)]
    least_m = np.maximum(_LEAST_TRAVEL_M, (time_s - time_s[earlier]) * _LEAST_SPEED_M_PER_S)
    return np.linalg.norm(centre_m - centre_m[earlier], axis=1) > least_m


def tracked_boxes(
    times_s: Times,
    position: ArrayLike,
    track: Sequence[object] | np.ndarray,
    label: Sequence[object] | np.ndarray,
    world_from_box: Poses,
    size_m: ArrayLike,
    moving: ArrayLike | None = None,
) -> tuple[Boxes, ...]:
    """One `Boxes` for each time. `position` says to which of them each label belongs."""
    position, size_m = np.asarray(position, int), np.asarray(size_m, np.float64).reshape(-1, 3)
    tracks, labels = np.array([str(x) for x in track], str), np.array([str(x).lower() for x in label], str)
    world_from_box = np.reshape(world_from_box, (-1, 4, 4))
    if moving is None and len(position):
        with np.errstate(invalid="ignore", over="ignore"):  # `Boxes` refuses what is not finite
            moving = _has_moved(times_s[position] - times_s[0], tracks, world_from_box[:, :3, 3])
    flags = np.asarray([] if moving is None else moving, bool)
    (order,) = np.nonzero((size_m != 0).all(axis=1))  # a box of no size is padding
    order = order[np.argsort(position[order], kind="stable")]
    return tuple(
        Boxes(world_from_box[own], size_m[own], tuple(tracks[own].tolist()), tuple(labels[own].tolist()), flags[own])
        for own in np.split(order, np.searchsorted(position[order], np.arange(1, len(times_s))))
    )


def boxes_from_rows(times_s: Times, rows: Sequence[tuple[Any, ...]]) -> tuple[Boxes, ...]:
    """Each row holds one label's arguments of `tracked_boxes`."""
    columns: Any = zip(*rows, strict=True)
    return tracked_boxes(times_s, *columns) if rows else (NO_BOXES,) * len(times_s)

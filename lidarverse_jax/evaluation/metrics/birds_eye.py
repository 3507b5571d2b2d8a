"""Distances between two sets of scans, by where their points lie as seen from above."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import jensenshannon

from lidarverse_jax.evaluation.metrics.clouds import Gaps, Points

Histogram = Int[np.ndarray, "100 100"]

_CELLS, _REACH_M, _SIGMA = 100, 80.0, 0.5
_BLOCK = 500  # scans compared at once, so that memory follows the sets and not their product


def histogram(points_m: Points, gate_m: tuple[float, float] = (3.0, 70.0)) -> Histogram:
    """That of LiDARGen, R2DM and LiDARCrafter: cells of 1.6 m. OpenDWM has no gate."""
    range_m = np.linalg.norm(points_m, axis=1)
    x, y = points_m[(range_m > gate_m[0]) & (range_m < gate_m[1]), :2].T
    return np.histogram2d(x, y, _CELLS, [(-_REACH_M, _REACH_M)] * 2)[0].astype(np.int32)


def jsd(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> float:
    """The Jensen-Shannon distance between two sets' summed histograms, with natural logarithms."""
    totals = [np.ravel(sum(own.astype(np.int64) for own in side)) for side in (first, second)]
    return float(jensenshannon(*totals)) if all(total.any() for total in totals) else np.inf


def _shares(histograms: Sequence[Histogram]) -> Float[np.ndarray, "n 100 100"]:
    counts = np.array(histograms, np.float64)
    counts /= counts.sum(axis=(1, 2), keepdims=True)
    return counts


def _mean_kernel(first: Sequence[Histogram], second: Sequence[Histogram], norm: str) -> float:
    """Less 1, since its values lie within 1e-3 of that."""
    total = 0.0
    for i, j in itertools.product(range(0, len(first), _BLOCK), range(0, len(second), _BLOCK)):
        if first is second and j < i:
            continue
        a, b = _shares(first[i : i + _BLOCK]), _shares(second[j : j + _BLOCK])
        if norm == "spectral":
            squared = np.array([np.linalg.norm(one - b, 2, axis=(1, 2)) ** 2 for one in a])
        else:
            a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
            squared = np.add.outer(np.vecdot(a, a), np.vecdot(b, b)) - 2 * a @ b.T
        total += np.expm1(-squared / (2 * _SIGMA**2)).sum() * (2 if first is second and j > i else 1)
    return total / (len(first) * len(second))


def mmd(
    first: Sequence[Histogram], second: Sequence[Histogram], norm: Literal["euclidean", "spectral"] = "euclidean"
) -> float:
    """With R2DM's norm, or that of LiDARGen and OpenDWM. It is biased by about 1 / n, so sets should be of one size."""
    if not all(own.any() for own in (*first, *second)):
        return np.inf
    within = _mean_kernel(first, first, norm) + _mean_kernel(second, second, norm)
    return float(within - 2 * _mean_kernel(first, second, norm))


def _cells(points_m: Points, reach_m: float, cell_m: float) -> Int[np.ndarray, "n 2"]:
    inside_m = points_m[(np.abs(points_m[:, :2]) < reach_m).all(axis=1), :2]
    return np.unique(np.floor(inside_m / cell_m).astype(np.int64) + round(reach_m / cell_m), axis=0)


def lidm_occupancy(points_m: Points, reach_m: float) -> np.ndarray:
    """LiDM's histogram for `jsd`: 1 in each occupied cell of 5 cm. Its reach is 50 m for 64 beams, and 30 for 32."""
    grid = np.zeros((round(40 * reach_m),) * 2, bool)
    grid[tuple(_cells(points_m, reach_m, 0.05).T)] = True
    return grid


def lidm_minimum_matching(real: Iterable[Points], generated: Iterable[Points], reach_m: float) -> float:
    """What LiDM calls MMD: for each real scan's cells of 0.5 m, the least Chamfer distance to any generated scan's."""
    true, made = ([_cells(points_m, reach_m, 0.5) / (4 * reach_m) for points_m in side] for side in (real, generated))
    return float(np.mean([min(Gaps.between(other, one).chamfer_m2() for other in made) for one in true]))

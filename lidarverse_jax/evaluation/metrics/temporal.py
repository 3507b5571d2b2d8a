"""How well the scans of one sequence agree with each other. Real scans do not score 0, so compare with theirs."""

from typing import NamedTuple

import numpy as np

from lidarverse_data import icp
from lidarverse_data.poses import Pose, transform
from lidarverse_jax.evaluation.metrics.clouds import Gaps, Points, nearest


def ctc_m2(earlier_m: Points, later_m: Points, later_from_earlier: Pose) -> float:
    """LiDARCrafter's: the `half` Chamfer distance between two scans at their true poses."""
    return Gaps.between(transform(later_from_earlier, earlier_m), later_m).chamfer_m2() if len(later_m) else np.inf


def ttce_m(earlier_m: Points, later_m: Points, later_from_earlier: Pose, *, from_truth: bool = False) -> float:
    """LiDARCrafter's: the mean error, over the axes, of the translation that ICP finds.

    From rest, as published, ICP finds no motion far beyond 2 m, and the score is a third of the distance driven.
    """
    if min(len(earlier_m), len(later_m)) < 3:
        return np.inf
    found = icp.point_to_point(earlier_m, later_m, later_from_earlier if from_truth else np.eye(4))
    return float(np.abs(found[:3, 3] - later_from_earlier[:3, 3]).mean())


def lidardm_normals(points_m: Points) -> Points:
    """From up to 30 neighbours within 0.1 m. With fewer than three it is z, so on sparse scans it mostly is."""
    index = icp.search_tree(points_m).query(points_m, 30, distance_upper_bound=0.1, workers=-1)[1]
    (dense,) = np.nonzero(index[:, 2] < len(points_m))
    near = (index[dense] < len(points_m))[..., None]
    around_m = (points_m.take(index[dense], axis=0, mode="clip") - points_m[dense, None]) * near
    around_m -= around_m.sum(axis=1, keepdims=True) / near.sum(axis=1, keepdims=True) * near
    normals = np.tile([0.0, 0.0, 1.0], (len(points_m), 1))
    normals[dense] = np.linalg.eigh(np.swapaxes(around_m, 1, 2) @ around_m)[1][..., 0]
    return normals


class IcpEnergy(NamedTuple):
    total_m2: float
    average_m2: float
    outliers: float


def icp_energy(source_m: Points, target_m: Points, normals: Points | None = None) -> IcpEnergy:
    """LidarDM's: what one point-to-plane fit leaves between two scans that are already aligned."""
    if min(len(source_m), len(target_m)) <= 6:  # a rigid motion fits so few exactly
        return IcpEnergy(np.inf, np.inf, 1.0)
    source_m, target_m = source_m.astype(np.float64), target_m.astype(np.float64)
    gap_m, index = nearest(source_m, target_m)
    normal = (lidardm_normals(target_m) if normals is None else normals)[index]
    slopes, off_m = np.c_[np.cross(source_m, normal), normal], np.vecdot(target_m[index] - source_m, normal)
    total_m2 = float(np.sum((slopes @ np.linalg.lstsq(slopes, off_m)[0] - off_m) ** 2))
    return IcpEnergy(total_m2, total_m2 / len(source_m), float(np.mean(gap_m > 0.5)))

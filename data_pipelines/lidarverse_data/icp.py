"""Registration of one scan on another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from lidarverse_data.poses import Pose, from_euler, rigid, transform

Points = Float[np.ndarray, "n 3"]

_NEIGHBOURS = 10
_GATES_M = (2.0, 2.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.25)


def search_tree(points: Float[np.ndarray, "n d"]) -> Any:
    """With the settings that are quickest on scans, whose points lie along rings."""
    from scipy.spatial import KDTree

    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)


def one_per_voxel(points_m: Points, voxel_m: float) -> Points:
    cell = np.floor(points_m / voxel_m).astype(np.int64)
    return points_m[np.unique(cell @ [1, 2**21, 2**42], return_index=True)[1]].astype(np.float64)


def registered(
    source_m: Points,
    target_m: Points,
    guesses: Sequence[Pose],
    voxel_m: float = 0.4,
    gates_m: Sequence[float] = _GATES_M,
) -> Pose:
    """`target_from_source`, point to plane, within about the first gate of one of the guesses."""
    source_m, target_m = one_per_voxel(source_m, 2 * voxel_m), one_per_voxel(target_m, voxel_m)
    if len(target_m) < _NEIGHBOURS:
        return guesses[0]
    tree = search_tree(target_m)
    around_m = target_m[tree.query(target_m, _NEIGHBOURS)[1]]
    around_m -= around_m.mean(axis=1, keepdims=True)
    spread, axes = np.linalg.eigh(np.swapaxes(around_m, 1, 2) @ around_m)
    is_flat = (spread[:, 0] < 0.1 * spread[:, 1]) & (spread[:, 1] > 0.05 * spread[:, 2])  # a lone ring is a line

    def refined(pose: Pose) -> tuple[float, Pose]:
        for gate_m in gates_m:
            moved_m = transform(pose, source_m)
            gap_m, nearest = tree.query(moved_m, distance_upper_bound=gate_m + voxel_m)
            kept = np.isfinite(gap_m) & is_flat.take(nearest, mode="clip")
            moved_m, normal = moved_m[kept], axes[nearest[kept], :, 0]
            off_m = np.sum((target_m[nearest[kept]] - moved_m) * normal, axis=1)
            slopes, weight = np.c_[normal, np.cross(moved_m, normal)], 1 / (1 + (3 * off_m / gate_m) ** 2) ** 2
            step = np.linalg.solve(slopes.T * weight @ slopes + 1e-3 * np.eye(6), slopes.T @ (weight * off_m))
            pose = from_euler(step[:3], *step[:2:-1]) @ pose
        # What faces every way tells guesses apart. The road, and the walls along it, fit wherever the sensor is.
        return float(np.linalg.slogdet(normal.T * weight @ normal)[1]), pose

    return max(map(refined, guesses), key=lambda scored: scored[0])[1]


def point_to_point(source_m: Points, target_m: Points, guess: Pose, gate_m: float = 2.0, turns: int = 30) -> Pose:
    """As Open3D does it, for published metrics. It is drawn to lay one scan's rings on the other's."""
    from scipy.spatial.transform import Rotation

    tree, pose, before = search_tree(target_m), guess, np.full(2, np.inf)
    for _ in range(turns):
        moved_m = transform(pose, source_m.astype(np.float64))
        gap_m, nearest = tree.query(moved_m, distance_upper_bound=gate_m, workers=-1)
        if (kept := np.isfinite(gap_m)).sum() < 3:
            break
        fit = np.array([kept.mean(), np.sqrt(np.mean(gap_m[kept] ** 2))])
        if (np.abs(fit - before) < 1e-6).all():
            break
        ours_m, theirs_m, before = moved_m[kept], target_m[nearest[kept]].astype(np.float64), fit
        turn = Rotation.align_vectors(theirs_m - theirs_m.mean(0), ours_m - ours_m.mean(0))[0].as_matrix()
        pose = rigid(turn, theirs_m.mean(0) - turn @ ours_m.mean(0)) @ pose
    return pose

"""Paths of poses on the host, in float64."""

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep, invert, part_of

Poses = Float[np.ndarray, "t 4 4"]


def checked_poses(poses: object, source: object) -> Poses:
    """4x4 or 3x4 matrices as exact rigid transforms. Rounding is repaired, and anything worse is refused."""
    given = np.asarray(poses, np.float64)
    if given.shape[1:] not in ((4, 4), (3, 4)) or len(given) == 0:
        raise InputError(f"{source} has shape {given.shape}; expected one or more 4x4 sensor-to-world matrices.")
    exact = np.tile(np.eye(4), (len(given), 1, 1))
    exact[:, :3] = np.nan_to_num(given[:, :3])
    left, _, right = np.linalg.svd(exact[:, :3, :3])
    exact[:, :3, :3] = left @ right
    rigid = (np.abs(exact[:, : given.shape[1]] - given) < 0.02).all(axis=(1, 2)) & (np.linalg.det(left @ right) > 0)
    if not rigid.all():
        raise InputError(
            f"Pose {np.argmin(rigid) + 1} of {source} is not a finite rigid transform; "
            "expected a rotation and a translation, row by row."
        )
    return exact


def sweep_motion(poses: Poses, times_s: Float[np.ndarray, " t"] | None = None, period_s: float = 0.1) -> Poses:
    """How far the sensor moves in each sweep (`start_from_end`), at the velocity that takes it to its next pose."""
    if len(poses) < 2:
        return np.tile(np.eye(4), (len(poses), 1, 1))
    steps = invert(poses[:-1]) @ poses[1:]
    if times_s is not None:
        steps = part_of(steps, period_s / np.diff(times_s))
    return np.concatenate([steps, steps[-1:]])


def sweeps(poses: Poses, motion: Poses | None, pose_phase: float | None) -> Sweep:
    """The sweeps in which each pose holds at `pose_phase`. Without a phase, scans take no time."""
    if motion is None or pose_phase is None:
        return Sweep(poses, np.tile(np.eye(4), (len(poses), 1, 1)))
    return Sweep(poses @ invert(part_of(motion, pose_phase)), invert(motion))


def continued(poses: Poses, motion: Poses, count: int) -> tuple[Poses, Poses]:
    """The path and its sweep motion, with `count` more frames at constant velocity."""
    more = [poses[-1] @ np.linalg.matrix_power(motion[-1], ahead + 1) for ahead in range(count)]
    return np.array([*poses, *more]), np.array([*motion, *[motion[-1]] * count])


def path_length_m(poses: Poses) -> float:
    return float(np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).sum())

"""Paths of poses on the host, in float64."""

import itertools

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep, invert, part_of, rigid

Poses = Float[np.ndarray, "t 4 4"]
Times = Float[np.ndarray, " t"]

_FARTHEST_M, _LONGEST_STEP_S = 1e9, 1.1


def checked_poses(poses: object, source: object) -> Poses:
    """4x4 or 3x4 matrices as exact rigid transforms. Rounding is repaired, and anything worse is refused."""
    given = np.asarray(poses, np.float64)
    if given.shape[1:] not in ((4, 4), (3, 4)) or len(given) == 0:
        raise InputError(f"{source} has shape {given.shape}; expected one or more 4x4 sensor-to-world matrices.")
    exact = np.tile(np.eye(4), (len(given), 1, 1))
    exact[:, :3] = np.where(np.abs(given[:, :3]) < _FARTHEST_M, given[:, :3], 0)
    left, _, right = np.linalg.svd(exact[:, :3, :3])
    exact[:, :3, :3] = left @ right
    is_rigid = (np.abs(exact[:, : given.shape[1]] - given) < 0.02).all(axis=(1, 2)) & (np.linalg.det(left @ right) > 0)
    if not is_rigid.all():
        raise InputError(
            f"Pose {np.argmin(is_rigid) + 1} of {source} is not a finite rigid transform; "
            "expected a rotation and a translation, row by row."
        )
    return exact


def from_quaternions(wxyz: ArrayLike, position_m: ArrayLike) -> Poses:
    from scipy.spatial.transform import Rotation

    wxyz, position_m = np.array(wxyz, np.float64).reshape(-1, 4), np.array(position_m, np.float64).reshape(-1, 3)
    if not (unit := np.abs(np.linalg.norm(wxyz, axis=1) - 1) < 0.02).all():
        raise ValueError(f"quaternion {np.argmin(unit) + 1} is not of length 1")
    return rigid(Rotation.from_quat(wxyz, scalar_first=True).as_matrix(), position_m)


def covers(times_s: Times, at_s: Times, slack_s: float) -> np.ndarray:
    """Whether each time is near one of the poses', or between two that are close enough to interpolate."""
    after = np.searchsorted(times_s, at_s)
    before_s, after_s = np.append(-np.inf, times_s)[after], np.append(times_s, np.inf)[after]
    return (np.minimum(at_s - before_s, after_s - at_s) <= slack_s) | (after_s - before_s <= _LONGEST_STEP_S)


def interpolated(times_s: Times, poses: Poses, at_s: Times) -> Poses:
    """Between the poses around each time. Past either end, the nearest step goes on."""
    if len(poses) < 2:
        return np.repeat(poses, len(at_s), axis=0)
    before = np.clip(np.searchsorted(times_s, at_s, side="right") - 1, 0, len(poses) - 2)
    share = (at_s - times_s[before]) / (times_s[before + 1] - times_s[before])
    return poses[before] @ part_of(invert(poses[before]) @ poses[before + 1], share)


def sweep_motion(poses: Poses, times_s: Times | None = None, period_s: float = 0.1, pose_phase: float = 0.0) -> Poses:
    """How far the sensor moves in each sweep (`start_from_end`), at the velocities before and after its pose."""
    if len(poses) < 2:
        return np.tile(np.eye(4), (len(poses), 1, 1))
    steps = invert(poses[:-1]) @ poses[1:]
    if times_s is not None:
        steps = part_of(steps, period_s / np.diff(times_s))
    arriving, leaving = np.concatenate([steps[:1], steps]), np.concatenate([steps, steps[-1:]])
    return leaving @ part_of(invert(leaving) @ arriving, pose_phase) if pose_phase else leaving


def sweeps(poses: Poses, motion: Poses | None, pose_phase: float | None) -> Sweep:
    """The sweeps in which each pose holds at `pose_phase`. Without a phase, scans take no time."""
    if motion is None or pose_phase is None:
        return Sweep(poses, np.tile(np.eye(4), (len(poses), 1, 1)))
    return Sweep(poses @ invert(part_of(motion, pose_phase)), invert(motion))


def continued(poses: Poses, motion: Poses, count: int) -> tuple[Poses, Poses]:
    """The path and its sweep motion, with `count` more frames at constant velocity."""
    more = itertools.accumulate([motion[-1]] * count, np.matmul, initial=poses[-1])
    return np.array([*poses[:-1], *more]), np.array([*motion, *[motion[-1]] * count])


def path_length_m(poses: Poses) -> float:
    return float(np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).sum())

"""Poses for a drive that has none, from registering each scan, point to plane, on a few earlier ones.

Point to point would lay ring on ring, and take a slow drive to stand still.
"""

import collections
import dataclasses

import numpy as np

from lidarverse_data import icp, trajectory
from lidarverse_data.drive import Drive, briefly
from lidarverse_data.errors import InputError
from lidarverse_data.poses import dot, from_euler, invert, part_of, transform
from lidarverse_data.selection import Selection
from lidarverse_data.trajectory import Poses, Times

_FEWEST_POINTS, _NEAREST_M = 100, 1.5
_KEY_SCANS, _KEY_M, _VOXEL_M = 4, 1.5, 0.4  # the local map: how many scans, the way between them, and its grain
FIRST_STEPS = list(from_euler(np.array([(0, 0, 0), (2, 0, 0), (-2, 0, 0), (0, 2, 0), (0, -2, 0)], float), 0.0))


def _registered(drive: Drive, clock_s: Times) -> tuple[Times, Poses]:
    """Of the scans that have points, in the frame of the first."""
    times_s: list[float] = []
    poses: list[np.ndarray] = []
    keys: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_KEY_SCANS)  # the newest first
    for time_s, scan in zip(clock_s, drive.scans(), strict=True):
        if len(scan) < _FEWEST_POINTS:
            continue
        points_m, steps, pose = scan.points_m[dot(scan.points_m, scan.points_m) > _NEAREST_M**2], FIRST_STEPS, np.eye(4)
        if len(poses) > 1:
            steps = [part_of(invert(poses[-2]) @ poses[-1], (time_s - times_s[-1]) / (times_s[-1] - times_s[-2]))]
        if poses:
            key_from_world = invert(keys[0][0])
            map_m = np.concatenate([transform(key_from_world @ own, own_m) for own, own_m in keys])
            guesses = [key_from_world @ poses[-1] @ step for step in steps]
            pose = keys[0][0] @ icp.registered(points_m, map_m, guesses, _VOXEL_M)
        times_s.append(time_s)
        poses.append(trajectory.checked_poses([pose], f"the odometry of {drive.source}")[0])
        if len(keys) < _KEY_SCANS - 1 or np.linalg.norm(pose[:3, 3] - keys[0][0][:3, 3]) > _KEY_M:
            keys.appendleft((poses[-1], icp.one_per_voxel(points_m, _VOXEL_M)))
    if not poses:
        raise InputError(f"{drive.source} has no poses, and too few points to estimate them. Add poses.txt.")
    return np.array(times_s), np.array(poses)


def with_estimated_poses(drive: Drive, frames: Selection | None = None) -> Drive:
    """A drive that has poses as it is. Otherwise they come from these scans, by default all, and no other is read.

    The drive then starts with the first of them. Past the last, its velocity stays as it was.
    """
    if drive.poses is not None:
        return drive
    read, clock_s = drive if frames is None else drive.select(frames), drive.clock_s()
    places = np.searchsorted(drive.frames, read.frames)
    known_s = clock_s[places[0] : places[-1] + 1]
    poses = trajectory.interpolated(*_registered(read, clock_s[places]), known_s)
    motion = trajectory.sweep_motion(poses, known_s, float(np.median(np.diff(clock_s))) if len(drive) > 1 else 1)
    ahead = drive.frames[places[-1] + 1 :]
    note = f"The poses were estimated with ICP from scans {briefly(read.frames)}" + (
        ", and go on at constant velocity after them." if ahead else "."
    )
    drive = dataclasses.replace(drive[places[0] :], poses=trajectory.continued(poses, motion, len(ahead))[0])
    return drive.noting(note if len(read) > 1 else "There are no poses, so the sensor is taken to stand at the origin.")

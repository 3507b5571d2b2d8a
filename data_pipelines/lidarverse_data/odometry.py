"""Poses for a drive that has none, from KISS-ICP (Vizzo et al., 2023)."""

import dataclasses
from typing import Any

import numpy as np

from lidarverse_data import icp, trajectory
from lidarverse_data.drive import Drive, briefly
from lidarverse_data.errors import InputError, optional
from lidarverse_data.poses import dot, from_euler, invert, part_of
from lidarverse_data.scan import Scan
from lidarverse_data.selection import Selection
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import Poses, Times

_FEWEST_POINTS, _SEED_SCANS, _NEAREST_M = 100, 4, 1.5
_SLOW_M, _KEY_M = 0.6, 1.0  # a step from scan to scan, and the way from one reference scan to the next
FIRST_STEPS = list(from_euler(np.array([(0, 0, 0), (2, 0, 0), (-2, 0, 0), (0, 2, 0), (0, -2, 0)], float), 0.0))


def _new_odometry(source: str, first: Scan) -> Any:
    purpose = f"{source} has no poses, and estimating them"
    config = optional("kiss_icp.config", "odometry", purpose).KISSConfig()
    config.data.min_range, config.data.max_range, config.data.deskew = Sensor.min_range_m, Sensor.max_range_m, False
    config.mapping.voxel_size = float(np.clip(np.quantile(np.linalg.norm(first.points_m, axis=1), 0.99) / 100, 0.2, 1))
    config.adaptive_threshold.initial_threshold = 0.3  # the first guess that it gets is a good one
    config.registration.max_num_threads = 1  # sums in one order give the same bytes each time
    return optional("kiss_icp.kiss_icp", "odometry", purpose).KissICP(config)


def _registered(drive: Drive, clock_s: Times) -> tuple[Times, Poses]:
    """Of the scans that have points, in the frame of the first.

    Against a map of one scan, or of scans from one place, KISS-ICP lays ring on ring and stands still. So the first few
    scans, and those of slow stretches, are registered point to plane.
    """
    times_s: list[float] = []
    poses: list[np.ndarray] = []
    reference_m, reference_pose, step = np.zeros((0, 3)), np.eye(4), np.eye(4)
    for time_s, scan in zip(clock_s, drive.scans(), strict=True):
        if len(scan) < _FEWEST_POINTS:
            continue
        points_m = scan.points_m[dot(scan.points_m, scan.points_m) > _NEAREST_M**2].astype(np.float64, order="C")
        if len(poses) > 1:
            step = part_of(invert(poses[-2]) @ poses[-1], (time_s - times_s[-1]) / (times_s[-1] - times_s[-2]))
        is_seed = len(poses) < _SEED_SCANS
        by_planes = is_seed or np.linalg.norm(step[:3, 3]) < _SLOW_M
        if not poses:
            odometry, pose = _new_odometry(drive.source, scan) if len(drive) > _SEED_SCANS else None, step
        elif by_planes:
            guesses = [invert(reference_pose) @ poses[-1] @ own for own in ([step] if poses[1:] else FIRST_STEPS)]
            pose = reference_pose @ icp.registered(points_m, reference_m, guesses)
        else:
            assert odometry is not None
            odometry.last_pose, odometry.last_delta = poses[-1], step
            odometry.register_frame(points_m, np.zeros(0))
            pose = odometry.last_pose.copy()
        if odometry and by_planes:
            odometry.local_map.update(odometry.voxelize(points_m)[1], pose)
        times_s.append(time_s)
        poses.append(trajectory.checked_poses([pose], f"the odometry of {drive.source}")[0])
        if is_seed or np.linalg.norm(pose[:3, 3] - reference_pose[:3, 3]) > _KEY_M:
            reference_m, reference_pose = points_m, poses[-1]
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
    method = "KISS-ICP" if len(read) > _SEED_SCANS else "ICP"
    note = f"The poses were estimated with {method} from scans {briefly(read.frames)}" + (
        ", and go on at constant velocity after them." if ahead else "."
    )
    drive = dataclasses.replace(drive[places[0] :], poses=trajectory.continued(poses, motion, len(ahead))[0])
    return drive.noting(note if len(read) > 1 else "There are no poses, so the sensor is taken to stand at the origin.")

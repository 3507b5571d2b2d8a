"""A log's poses drift by decimetres between scans. Registering the observed scans on each other takes that out."""

import collections
import functools
from collections.abc import Callable, Iterable

import numpy as np

from lidarverse_data import icp, trajectory
from lidarverse_data.poses import Pose, invert
from lidarverse_data.trajectory import Poses, Times

_PARTNER_S = 0.35  # a scan is registered on the latest one within this time, so that errors add up slowly
_FARTHEST_M, _KEPT_TIMES = 15.0, 256
_MOST_M, _MOST_RAD = 0.5, 0.03  # a larger change is more likely a failure of the registration
_LEAST_M, _LEAST_RAD = 0.015, 0.0005  # and a smaller one its noise


def _step(source_m: np.ndarray, target_m: np.ndarray, logged: Pose) -> Pose:
    if np.linalg.norm(logged[:3, 3]) > _FARTHEST_M:
        return logged
    found = icp.registered(source_m, target_m, [logged], voxel_m=0.3, gates_m=(0.5, 0.5, 0.25, 0.25, 0.12, 0.12))
    change = invert(logged) @ found
    by_m, by_rad = np.linalg.norm(change[:3, 3]), np.linalg.norm(change[:3, :3] - np.eye(3)) / np.sqrt(2)
    return found if by_m < _MOST_M and by_rad < _MOST_RAD and (by_m > _LEAST_M or by_rad > _LEAST_RAD) else logged


def corrections(poses: Poses, times_s: Times, clouds_backwards: Iterable[np.ndarray]) -> Callable[[float], Pose]:
    """For any time, what takes the logged world to the registered one. The last scan stays where it is.

    The clouds come from the last to the first, each in the frame of its pose.
    """
    refined, later = poses.copy(), collections.deque[tuple[int, np.ndarray]]()
    for position, cloud_m in zip(range(len(poses) - 1, -1, -1), clouds_backwards, strict=True):
        while len(later) > 1 and times_s[later[0][0]] - times_s[position] > _PARTNER_S:
            later.popleft()
        if later:
            partner, partner_m = later[0]
            refined[position] = refined[partner] @ _step(cloud_m, partner_m, invert(poses[partner]) @ poses[position])
        later.append((position, cloud_m))

    @functools.lru_cache(_KEPT_TIMES)  # each box asks
    def at(time_s: float) -> Pose:
        within_s = np.clip([time_s], times_s[0], times_s[-1])
        ours, logged = (trajectory.interpolated(times_s, own, within_s)[0] for own in (refined, poses))
        return ours @ invert(logged)

    return at

"""The ground in a scan."""

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Pose, rigid

_GATES_M = (0.6, 0.4, 0.25, 0.15, 0.1)
_NEAR_M = 6.0  # points count for much less beyond this distance from the place


def on_ground(points_m: Float[np.ndarray, "n 3"], x_m: float = 0.0, y_m: float = 0.0, yaw_rad: float = 0.0) -> Pose:
    """The pose, in the points' frame, of something that stands on the ground at that place."""
    points_m = points_m[points_m[:, 2] < 0].astype(np.float64)
    if len(points_m) < 20:
        raise InputError(f"A scan has {len(points_m)} points below the sensor; expected a view of the ground.")
    flat_m, height_m = np.c_[points_m[:, :2] - [x_m, y_m], np.ones(len(points_m))], points_m[:, 2]
    around_sensor_m = np.hypot(*points_m[:, :2].T)
    plane = np.array([0, 0, np.quantile(height_m[around_sensor_m <= np.median(around_sensor_m)], 0.2)])
    # The ground is surest around the sensor, and is followed from there to the place.
    for distance_m in around_sensor_m, np.hypot(*flat_m[:, :2].T):
        for gate_m in _GATES_M:
            off_m = height_m - flat_m @ plane
            weight = (np.abs(off_m) < gate_m) / (1 + (distance_m / _NEAR_M) ** 2) ** 2
            plane += np.linalg.solve(flat_m.T * weight @ flat_m + 1e-3 * np.eye(3), flat_m.T @ (weight * off_m))
    heading = np.array([np.cos(yaw_rad), np.sin(yaw_rad)])
    forward, up = np.array([*heading, plane[:2] @ heading]), np.array([*-plane[:2], 1])
    axes = np.stack([forward, np.cross(up, forward), up], axis=1)
    return rigid(axes / np.linalg.norm(axes, axis=0), np.array([x_m, y_m, plane[2]]))

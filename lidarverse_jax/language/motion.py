"""DriveLaW's motion prompt (arXiv 2512.23421): the ego motion as a sentence. The poses remain the exact control."""

import numpy as np

from lidarverse_data.poses import from_euler, invert
from lidarverse_data.trajectory import Poses, checked_poses

_TURNING_DEG_PER_S = 5.0


def motion_prompt(poses: Poses, period_s: float = 0.1, forward_deg: float = 0.0) -> str:
    """For sensor poses at that interval. A single pose tells no motion, and gives an empty prompt."""
    world_from_vehicle = checked_poses(poses, "the poses") @ from_euler(np.zeros(3), np.deg2rad(forward_deg))
    if len(world_from_vehicle) < 2:
        return ""
    path = invert(world_from_vehicle[0]) @ world_from_vehicle
    speeds = np.linalg.norm(np.diff(path[:, :3, 3], axis=0), axis=1) / period_s
    yaw_deg, speed = np.rad2deg(np.unwrap(np.arctan2(path[:, 1, 0], path[:, 0, 0]))[-1]), speeds.mean()
    pace = "Low" if speed < 5 else "Moderate" if speed < 15 else "Highway"
    change = "steady" if abs(speeds[-1] - speeds[0]) <= 0.5 * (len(speeds) - 1) * period_s else "changing"
    is_turning = abs(yaw_deg) > _TURNING_DEG_PER_S * len(speeds) * period_s
    manoeuvre = ("turning left" if yaw_deg > 0 else "turning right") if is_turning else "going straight"
    forward_m, left_m = path[-1, :2, 3]
    return (
        f"{pace} speed, {change}, {manoeuvre}. {'Back' if forward_m < -0.05 else 'Forward'} {abs(forward_m):.1f} m, "
        f"{'right' if left_m < -0.05 else 'left'} {abs(left_m):.1f} m, yaw {round(yaw_deg)} deg, {speed:.1f} m/s."
    )

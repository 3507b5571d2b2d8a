"""LaGen's ego state (arXiv 2511.21256): how the vehicle moved since the frame before. It holds no absolute pose."""

from typing import Any

import numpy as np
from jaxtyping import Float

from lidarverse_data.poses import compose, from_euler, invert, namespace, rotate
from lidarverse_data.sensor import Sensor

EGO_FEATURES = 10
_LIMIT = 3.0  # a jump in logged poses must not drive the network out of its range


def ego_state(sensor: Sensor, poses: Float[Any, "t 4 4"]) -> Float[Any, "t features"]:
    """Each number is about 1 in ordinary driving. The first frame has zeros, which stand for no ego state."""
    xp, step = namespace(poses), compose(invert(poses[:-1]), poses[1:])
    vehicle_from_sensor = from_euler(np.zeros(3), -np.deg2rad(sensor.forward_deg))
    forward_m, left_m, up_m = rotate(vehicle_from_sensor, step[:, :3, 3]).T
    yaw_rad, speed_mps = xp.arctan2(step[:, 1, 0], step[:, 0, 0]), forward_m * sensor.rate_hz
    acceleration = xp.diff(speed_mps, prepend=speed_mps[:1]) * sensor.rate_hz
    there = xp.ones_like(yaw_rad)
    moved = forward_m, 5 * left_m, up_m, 20 * xp.sin(yaw_rad), 20 * (1 - xp.cos(yaw_rad))
    rates = speed_mps / 10, acceleration / 5, 2 * yaw_rad * sensor.rate_hz, there / sensor.rate_hz
    features = xp.clip(xp.stack([there, *moved, *rates], axis=-1), -_LIMIT, _LIMIT)
    return xp.pad(features, ((1, 0), (0, 0))).astype(np.float32)

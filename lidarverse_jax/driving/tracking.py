"""From a plan to pedals and steering."""

import numpy as np

from lidarverse_data.actions import WHEELBASE_M
from lidarverse_data.errors import InputError
from lidarverse_data.vehicle import PLAN_POSES, PLAN_TIMES_S, Plan, Vehicle
from lidarverse_jax.driving.episode import FULL_ACTION, Pedals

_STEADINESS_S = 0.1  # how much a change of acceleration counts, against a metre off the plan
_STEERING_LAG_S = 0.15


def _accelerations(vehicle: Vehicle, way_m: np.ndarray, period_s: float) -> np.ndarray:
    """The steadiest that keep to the plan's distances, by least squares."""
    count = round(PLAN_TIMES_S[-1] / period_s)
    gained_m = period_s * np.maximum(PLAN_TIMES_S[:, None] - period_s * (np.arange(count) + 0.5), 0)
    weight = (_STEADINESS_S / period_s) ** 0.5
    change = weight * (np.eye(count) - np.eye(count, k=-1))
    wanted = np.r_[way_m - vehicle.speed_mps * PLAN_TIMES_S, change[0] * vehicle.acceleration_mps2]
    return np.linalg.lstsq(np.vstack([gained_m, change]), wanted)[0]


def follow(vehicle: Vehicle, plan: Plan, period_s: float = 0.1) -> Pedals:
    """Acceleration in m/s² and steering in rad, for each frame of the plan. It steers by pure pursuit."""
    if np.shape(plan) != (PLAN_POSES, 3) or not np.isfinite(plan).all():
        raise InputError(
            f"Got a plan of shape {np.shape(plan)}; expected {PLAN_POSES} finite rows of x, y and heading."
        )
    x_m, y_m, heading_rad = np.transpose(plan)
    path_m = np.r_[0, x_m + 1j * y_m, x_m[-1] + 1j * y_m[-1] + 30 * np.exp(1j * heading_rad[-1])]
    steps_m = np.diff(path_m)
    forward = (steps_m * np.exp(-1j * np.r_[heading_rad, heading_rad[-1]])).real > 0
    way_m = np.cumsum(np.r_[0, np.abs(steps_m) * forward])

    now, driven_m, pedals = vehicle._replace(place_m=0j, yaw_rad=0.0), 0.0, []
    for acceleration_mps2 in _accelerations(vehicle, way_m[1:-1], period_s):
        aim_m = now.seen(np.interp(driven_m + max(2.5, 0.6 * now.speed_mps), way_m, path_m))
        wanted_rad = np.arctan2(2 * WHEELBASE_M * aim_m.imag, abs(aim_m) ** 2)
        steering_rad = wanted_rad + (now.steering_rad - wanted_rad) * np.exp(-period_s / _STEERING_LAG_S)
        pedals.append(np.clip([acceleration_mps2, steering_rad], -FULL_ACTION, FULL_ACTION))
        before, now = now, now.driven(pedals[-1][0], pedals[-1][1], period_s)
        driven_m += abs(now.place_m - before.place_m)
    return np.array(pedals)

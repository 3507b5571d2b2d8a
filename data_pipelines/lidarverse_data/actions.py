"""Speed and steering, and the poses that a kinematic bicycle model makes of them."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Pose, from_euler, invert
from lidarverse_data.trajectory import Poses

MAX_SPEED_MPS, MAX_STEERING_RAD = 70.0, 1.0
WHEELBASE_M, SENSOR_AHEAD_M = 2.8, 1.0


def arc(way_m: Any, steering_rad: Any, wheelbase_m: float) -> tuple[Any, Any]:
    """Where the rear axle ends, as x + iy from its start, and how far it has turned."""
    turn_rad = way_m * np.tan(steering_rad) / wheelbase_m
    return way_m * np.sinc(turn_rad / (2 * np.pi)) * np.exp(0.5j * turn_rad), turn_rad


@dataclasses.dataclass(frozen=True, eq=False)
class Actions:
    """Each is held for one scan's interval, and leads to that scan. A single number serves for all of them."""

    speed_mps: ArrayLike  # of the rear axle; below 0 it reverses
    steering_rad: ArrayLike = 0.0  # of the front wheels, to the left
    wheelbase_m: float = WHEELBASE_M
    sensor_ahead_m: float = SENSOR_AHEAD_M  # of the rear axle

    def __post_init__(self) -> None:
        if not (0 < self.wheelbase_m < math.inf and math.isfinite(self.sensor_ahead_m)):
            raise InputError(
                f"Got a wheelbase of {self.wheelbase_m} m and a sensor {self.sensor_ahead_m} m ahead of the rear axle; "
                "expected finite lengths, the first above 0."
            )
        for values, name, limit in zip(
            self.table.T, ("speed", "steering"), (MAX_SPEED_MPS, MAX_STEERING_RAD), strict=True
        ):
            if len(wrong := np.flatnonzero(~(np.abs(values) <= limit))):
                unit = "m/s" if name == "speed" else f"rad ({math.degrees(limit):.0f} degrees)"
                raise InputError(f"Action {wrong[0] + 1} has {name} {values[wrong[0]]:g}; expected ±{limit:g} {unit}.")

    @property
    def table(self) -> Float[np.ndarray, "t 2"]:
        speed, steering = (np.atleast_1d(np.asarray(x, np.float64)) for x in (self.speed_mps, self.steering_rad))
        if (
            speed.ndim != 1
            or steering.ndim != 1
            or len({len(speed), len(steering), 1}) > 2
            or 0 in (speed.size, steering.size)
        ):
            raise InputError(
                f"Got speeds of shape {speed.shape} and steering of {steering.shape}; expected one for each scan."
            )
        return np.stack(np.broadcast_arrays(speed, steering), axis=1)

    def __len__(self) -> int:
        return len(self.table)

    def poses(self, start: Pose, period_s: float, sensor_from_vehicle: Pose) -> Poses:
        """The sensor's pose after each action. Only the turn of `sensor_from_vehicle` counts: x ahead, and z up."""
        speed_mps, steering_rad = self.table.T
        chord_m, turn_rad = arc(speed_mps * period_s, steering_rad, self.wheelbase_m)
        steps = from_euler(np.c_[chord_m.real, chord_m.imag, 0 * turn_rad], turn_rad)
        sensor_from_axle = sensor_from_vehicle.copy()
        sensor_from_axle[:3, 3] = -self.sensor_ahead_m * sensor_from_vehicle[:3, 0]
        axles = np.array(list(itertools.accumulate(steps, np.matmul)))
        return start @ sensor_from_axle @ axles @ invert(sensor_from_axle)

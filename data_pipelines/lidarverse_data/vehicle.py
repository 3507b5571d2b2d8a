"""The vehicle that a policy drives, and the route that it is to follow. Places on the ground are complex: x + iy."""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Complex, Float

from lidarverse_data.actions import SENSOR_AHEAD_M, WHEELBASE_M, arc
from lidarverse_data.poses import namespace
from lidarverse_data.scene import Boxes, footprints, rectangles_meet

COMMANDS = ("left", "straight", "right", "unknown")
SIZE_M, CENTRE_AHEAD_M = (4.6, 1.9), 1.4  # its length and width, and its middle's distance from the rear axle
PLAN_POSES, PLAN_STEP_S = 8, 0.5
PLAN_TIMES_S = PLAN_STEP_S * np.arange(1, PLAN_POSES + 1)

Plan = Float[Any, "*b poses 3"]  # x, y and heading of the rear axle, seen from where it is now

_COMMAND_AHEAD_M, _TURN_RAD = 25.0, 0.6


def flat(position_m: Float[Any, "*n 3"]) -> Complex[Any, "*n"]:
    return position_m[..., 0] + 1j * position_m[..., 1]


class Vehicle(NamedTuple):
    """Its state, or as arrays its states over time."""

    place_m: Any  # of the rear axle
    yaw_rad: Any
    speed_mps: Any
    acceleration_mps2: Any = 0.0
    steering_rad: Any = 0.0

    def ahead_m(self, distance_m: Any) -> Any:
        return self.place_m + distance_m * namespace(self.yaw_rad).exp(1j * self.yaw_rad)

    @property
    def sensor_m(self) -> Any:
        return self.ahead_m(SENSOR_AHEAD_M)

    @property
    def corners_m(self) -> Complex[np.ndarray, "4 *t"]:
        offsets_m = [CENTRE_AHEAD_M + (x * SIZE_M[0] + 1j * y * SIZE_M[1]) / 2 for x in (1, -1) for y in (1, -1)]
        return np.array([self.ahead_m(offset_m) for offset_m in offsets_m])

    def seen(self, place_m: Any) -> Any:
        """Places in its own frame."""
        return (place_m - self.place_m) * namespace(self.yaw_rad).exp(-1j * self.yaw_rad)

    def touches(self, boxes: Boxes, ahead_m: float = 0.0, length_m: float = SIZE_M[0]) -> Bool[np.ndarray, " m"]:
        """Which boxes meet its footprint, or one that is moved ahead or has another length."""
        own = self.ahead_m(CENTRE_AHEAD_M + ahead_m), self.yaw_rad, length_m, SIZE_M[1]
        return rectangles_meet(own, footprints(boxes.world_from_box, boxes.size_m))

    def driven(self, acceleration_mps2: float, steering_rad: float, period_s: float) -> "Vehicle":
        """Braking stops it, and does not reverse it."""
        speed_mps = max(self.speed_mps + acceleration_mps2 * period_s, 0.0)
        chord_m, turn_rad = arc((self.speed_mps + speed_mps) / 2 * period_s, steering_rad, WHEELBASE_M)
        gained_mps2 = (speed_mps - self.speed_mps) / period_s
        return Vehicle(self.ahead_m(chord_m), self.yaw_rad + turn_rad, speed_mps, gained_mps2, steering_rad)


class Route(NamedTuple):
    """The middle of a lane, as points at most a few metres apart."""

    place_m: Complex[Any, " n"]
    way_m: Float[Any, " n"]  # along it
    heading_rad: Float[Any, " n"]

    @classmethod
    def through(cls, place_m: Complex[Any, " n"]) -> Self:
        xp = namespace(place_m)
        way_m = xp.pad(xp.cumsum(abs(xp.diff(place_m))), (1, 0))
        return cls(place_m, way_m, xp.unwrap(xp.angle(xp.gradient(place_m))))

    def at(self, way_m: Any) -> tuple[Any, Any]:
        """The place and the heading."""
        xp = namespace(self.way_m)
        x, y, heading = (xp.interp(way_m, self.way_m, own) for own in (self.place_m.real, self.place_m.imag, self[2]))
        return x + 1j * y, heading

    def curvature_per_m(self, way_m: Any) -> Any:
        return (self.at(way_m + 1.5)[1] - self.at(way_m - 1.5)[1]) / 3

    def find(self, place_m: Any) -> tuple[Any, Any]:
        """How far along it places are, and how far to its left."""
        xp = namespace(self.way_m)
        nearest = abs(xp.asarray(place_m)[..., None] - self.place_m).argmin(axis=-1)
        offset_m = (place_m - self.place_m[nearest]) * xp.exp(-1j * self.heading_rad[nearest])
        return self.way_m[nearest] + offset_m.real, offset_m.imag

    def command(self, place_m: Any) -> Any:
        """Its number in `COMMANDS`: how the route turns within the next 25 m."""
        way_m = self.find(place_m)[0]
        turn_rad = self.at(way_m + _COMMAND_AHEAD_M)[1] - self.at(way_m)[1]
        return 1 - 1 * (turn_rad > _TURN_RAD) + 1 * (turn_rad < -_TURN_RAD)

"""A PDMS-style score: the terms of NAVSIM's (Dauner et al., 2024), on other scenes and with another controller."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy.signal import savgol_filter

from lidarverse_data.scene import Boxes
from lidarverse_data.vehicle import SIZE_M, Route, Vehicle

_MOVING_MPS, _CREEPING_MPS = 0.05, 0.005
_LOOKS_AHEAD_S = 0.0, 0.3, 0.6, 0.9
_OUT_OF_LANE_M = 0.75
_AHEAD_RAD, _BEHIND_RAD = np.deg2rad([30, 150])
_SHORT_M = 5.0


class Driven(NamedTuple):
    """From the start on. The boxes go on for another second."""

    vehicles: Sequence[Vehicle]
    boxes: Sequence[Boxes]
    on_road: Bool[np.ndarray, " t"]
    route: Route
    period_s: float

    def astray(self, frame: int) -> bool:
        return not self.on_road[frame] or abs(self.route.find(self.vehicles[frame].place_m)[1]) > _OUT_OF_LANE_M


def _bearing_rad(vehicle: Vehicle, boxes: Boxes, index: np.intp) -> float:
    return abs(np.angle(vehicle.seen(complex(*boxes.world_from_box[index, :2, 3]))))


def no_collision(driven: Driven) -> bool:
    """None that is its fault. An object that has met it otherwise no longer counts."""
    excused: set[str] = set()
    for frame, (vehicle, boxes, later) in enumerate(zip(driven.vehicles, driven.boxes, driven.boxes[1:], strict=False)):
        for i in np.flatnonzero(vehicle.touches(boxes)):
            moved = dict(zip(later.track, later.world_from_box, strict=True)).get(boxes.track[i], np.inf)
            stands = np.linalg.norm((moved - boxes.world_from_box[i])[:2, 3]) <= _MOVING_MPS * driven.period_s
            head_on = vehicle.touches(boxes, SIZE_M[0] / 2, 0)[i]
            at_fault = stands or (_bearing_rad(vehicle, boxes, i) < _BEHIND_RAD and (head_on or driven.astray(frame)))
            if at_fault and vehicle.speed_mps > _MOVING_MPS and boxes.track[i] not in excused:
                return False
            excused.add(boxes.track[i])
    return True


def time_to_collision(driven: Driven) -> bool:
    """Whether going straight on would always have been safe for nearly a second."""
    for frame, vehicle in enumerate(driven.vehicles):
        for ahead_s in _LOOKS_AHEAD_S if vehicle.speed_mps >= _CREEPING_MPS else ():
            boxes = driven.boxes[frame + round(ahead_s / driven.period_s)]
            for i in np.flatnonzero(vehicle.touches(boxes, vehicle.speed_mps * ahead_s)):
                if _bearing_rad(vehicle, boxes, i) < (_BEHIND_RAD if driven.astray(frame) else _AHEAD_RAD):
                    return False
    return True


def comfort(vehicles: Sequence[Vehicle], period_s: float) -> bool:
    _, yaw_rad, speed_mps, gain_mps2, _ = map(np.array, zip(*vehicles, strict=True))

    def smooth(values: np.ndarray, seconds: float, order: int) -> np.ndarray:
        return savgol_filter(values, round(seconds / period_s) | 1, 2 + (order > 1), deriv=order, delta=period_s)

    turning, gain_mps2 = smooth(yaw_rad, 0.5, 1), smooth(gain_mps2, 0.8, 0)
    sideways_mps2 = smooth(speed_mps * turning, 0.8, 0)
    limits = (
        (gain_mps2 + (4.05 - 2.40) / 2, (4.05 + 2.40) / 2),
        (sideways_mps2, 4.89),
        (smooth(np.hypot(gain_mps2, sideways_mps2), 1.5, 1), 8.37),
        (smooth(gain_mps2, 1.5, 1), 4.13),
        (turning, 0.95),
        (smooth(yaw_rad, 0.5, 2), 1.93),
    )
    return all((np.abs(values) < limit).all() for values, limit in limits)


def safe_progress_m(driven: Driven) -> float:
    first_m, last_m = driven.route.find(np.array([driven.vehicles[n].place_m for n in (0, -1)]))[0]
    return max(float(last_m - first_m), 0) * no_collision(driven) * bool(driven.on_road.all())


def pdms_style(driven: Driven, expert_m: float) -> dict[str, float]:
    """The score and its five terms, each from 0 to 100. `expert_m` is the expert's safe progress."""
    unhurt, on_road, own_m = no_collision(driven), driven.on_road.all(), safe_progress_m(driven)
    progress = own_m / best_m if (best_m := max(own_m, expert_m)) > _SHORT_M else unhurt * on_road
    timely, gentle = time_to_collision(driven), comfort(driven.vehicles, driven.period_s)
    terms: dict[str, Any] = {
        "pdms_style": unhurt * on_road * (5 * progress + 5 * timely + 2 * gentle) / 12,
        "no_collision": unhurt,
        "drivable_area": on_road,
        "time_to_collision": timely,
        "comfort": gentle,
        "progress": progress,
    }
    return {name: 100 * float(value) for name, value in terms.items()}

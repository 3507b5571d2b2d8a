"""Whether an edited scan matches its boxes. It counts points in NumPy, and shares no code with the editing."""

import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.poses import Pose, invert, transform
from lidarverse_data.scene import Boxes

Points = Float[np.ndarray, "n 3"]

_ABOVE_GROUND_M = 0.2
_INSET_M = 0.25  # rays that graze a box may pass its object


def _in_box(pose: Pose, box: Boxes, points_m: Points) -> tuple[Points, Float[np.ndarray, " 3"]]:
    """The points and the sensor, in the frame of the first of the boxes."""
    box_from_sensor = invert(box.world_from_box[0]) @ pose
    return transform(box_from_sensor, points_m.astype(np.float64)), box_from_sensor[:3, 3]


def held(pose: Pose, box: Boxes, points_m: Points) -> int:
    """Returns in the box, above the ground. Points are in the frame of `pose`, with their motion compensated."""
    local_m, half_m = _in_box(pose, box, points_m)[0], box.size_m[0] / 2
    return int(((np.abs(local_m) <= half_m).all(axis=1) & (local_m[:, 2] > _ABOVE_GROUND_M - half_m[2])).sum())


def rays_meeting(
    pose: Pose, box: Boxes, points_m: Points, margin_m: float
) -> tuple[Bool[np.ndarray, " n"], np.ndarray]:
    """Whose rays meet the grown box, however far they go; and at what share of their range they enter it."""
    (local_m, origin_m), half_m = _in_box(pose, box, points_m), box.size_m[0] / 2 + margin_m
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = (np.array([-half_m, half_m])[:, None] - origin_m) / (local_m - origin_m)
    enter, leave = shares.min(axis=0).max(axis=1), shares.max(axis=0).min(axis=1)
    return (enter <= leave) & (leave > 0), enter


def seen_through(pose: Pose, box: Boxes, points_m: Points) -> int:
    """Returns from behind the box, whose rays went through its middle."""
    meets, enter = rays_meeting(pose, box, points_m, -_INSET_M)
    beyond = (np.abs(_in_box(pose, box, points_m)[0]) > box.size_m[0] / 2 + 0.05).any(axis=1)
    return int((meets & (enter < 1) & beyond).sum())


def altered_elsewhere(pose: Pose, boxes: Boxes, before_m: Points, after_m: Points, margin_m: float = 0.6) -> int:
    """Points that only one of two scans has, bit for bit, on rays that pass no box within the margin."""

    def elsewhere(points_m: Points) -> set[bytes]:
        near = [rays_meeting(pose, boxes[[i]], points_m, margin_m)[0] for i in range(len(boxes))]
        return set(map(bytes, np.ascontiguousarray(points_m[~np.any(near, axis=0)])))

    return len(elsewhere(before_m) ^ elsewhere(after_m))

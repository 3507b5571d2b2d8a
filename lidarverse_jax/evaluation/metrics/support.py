"""Whether objects are where their boxes say."""

import numpy as np
from jaxtyping import Bool

from lidarverse_data.geometry import inside_box
from lidarverse_data.poses import Pose
from lidarverse_jax.evaluation.metrics.clouds import Points


def supported(predicted_m: Points, true_m: Points, cloud_from_box: Pose, size_m: np.ndarray) -> Bool[np.ndarray, " m"]:
    """For each box that holds 30 true points, whether it holds 10 predicted ones. The mean is the support recall."""

    def count(points_m: Points, pose: Pose, size_m: np.ndarray) -> int:
        near_m = points_m[np.abs(points_m[:, 0] - pose[0, 3]) < np.linalg.norm(size_m)]
        return int(inside_box(near_m, pose, size_m).sum())

    boxes = (box for box in zip(cloud_from_box, size_m, strict=True) if count(true_m, *box) >= 30)
    return np.array([count(predicted_m, *box) >= 10 for box in boxes], bool)

"""Errors between two clouds of points."""

from typing import Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.icp import search_tree

Points = Float[np.ndarray, "n 3"]

NEAR_FIELD_M = np.array([70.0, 70.0, 4.5])  # the half sizes of 4D-Occ's box


def nearest(points: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance from each point to its nearest, which is infinite among none, and that one's index."""
    return search_tree(among).query(points, workers=-1)


def in_near_field(points_m: Points) -> Bool[np.ndarray, " n"]:
    return (np.abs(points_m) <= NEAR_FIELD_M).all(axis=1)


class Gaps(NamedTuple):
    """Squared distances from each point to the other cloud."""

    predicted_m2: Float[np.ndarray, " p"]
    true_m2: Float[np.ndarray, " g"]

    @classmethod
    def between(cls, predicted_m: np.ndarray, true_m: np.ndarray) -> Self:
        return cls(nearest(predicted_m, true_m)[0] ** 2, nearest(true_m, predicted_m)[0] ** 2)

    def chamfer_m2(self, variant: Literal["half", "sum"] = "half") -> float:
        """`half` is that of 4D-Occ, LiDM and LiDARCrafter; `sum` is that of LiDAR4D and LiDAR-RT."""
        if not len(self.true_m2) or not len(self.predicted_m2):
            return np.inf if len(self.true_m2) else np.nan
        return float(self.predicted_m2.mean() + self.true_m2.mean()) / {"half": 2, "sum": 1}[variant]

    def f_score(self, threshold_m2: float = 0.05) -> float:
        """LiDAR4D's threshold is on the squared distance, so its radius is 22 cm and not 5."""
        precision, recall = (np.sum(own < threshold_m2) / max(len(own), 1) for own in self)
        return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def inner_chamfer_m2(predicted_m: Points, true_m: Points) -> float:
    """`half`, with both clouds cropped to the near field."""
    return Gaps.between(*(own[in_near_field(own)] for own in (predicted_m, true_m))).chamfer_m2()


class RayErrors(NamedTuple):
    l1_m: float
    absrel: float  # a fraction


def _mean_errors(error_m: np.ndarray, range_m: np.ndarray, count: int) -> RayErrors:
    return RayErrors(float(error_m.sum() / count), float((error_m / range_m).sum() / count))


def _matched_range_m(predicted_m: Points, predicted_keys: np.ndarray, true_keys: np.ndarray) -> np.ndarray:
    return np.pad(np.linalg.norm(predicted_m, axis=1), (0, 1), constant_values=np.inf)[
        nearest(true_keys, predicted_keys)[1]
    ]


def angular_ray_errors(predicted_m: Points, true_m: Points) -> RayErrors:
    """Each true ray against the predicted one nearest in angle, from the origin. So a dropped ray costs nothing."""
    if not len(true_m):
        return RayErrors(np.nan, np.nan)
    range_m = np.linalg.norm(true_m, axis=1)
    rays = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (predicted_m, true_m))
    return _mean_errors(np.abs(_matched_range_m(predicted_m, *rays) - range_m), range_m, len(true_m))


def occ_ray_errors(predicted_m: Points, true_m: Points, origin_m: Float[np.ndarray, " 3"]) -> RayErrors:
    """4D-Occ's: rays are matched by two angles of its own, and both ranges are clipped to the near field."""
    predicted_m, true_m = (
        own[np.linalg.norm(own - origin_m, axis=1) > 0.01] - origin_m for own in (predicted_m, true_m)
    )
    if not len(true_m) or not len(predicted_m):
        return RayErrors(*[np.inf if len(true_m) else np.nan] * 2)
    keys = (np.arctan2(own[:, [0, 2]], own[:, 1:2]) for own in (predicted_m, true_m))
    range_m, found_m = np.linalg.norm(true_m, axis=1), _matched_range_m(predicted_m, *keys)
    with np.errstate(divide="ignore", invalid="ignore"):
        faces_m = (np.array([-NEAR_FIELD_M, NEAR_FIELD_M])[:, None] - origin_m) * range_m[:, None] / true_m
    enter_m, leave_m = np.maximum(np.nanmax(faces_m.min(axis=0), axis=1), 0), np.nanmin(faces_m.max(axis=0), axis=1)
    clipped_m = np.clip(range_m, enter_m, leave_m)
    length_m = np.where(in_near_field(true_m + origin_m), range_m, clipped_m - enter_m)
    kept = (enter_m <= leave_m) & (length_m > 0.01)
    return _mean_errors(np.abs(clipped_m - np.clip(found_m, enter_m, leave_m))[kept], length_m[kept], len(true_m))

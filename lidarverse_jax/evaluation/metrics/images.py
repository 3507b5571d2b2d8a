"""Errors between two range images of one sensor. A pixel with no return holds 0."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.scan import nearest_pixels

Image = Float[np.ndarray, "*b h w"]
Mask = Bool[np.ndarray, "*b h w"]

PEAK_RANGE_M = 80.0


class PixelErrors(NamedTuple):
    rmse: float
    mae: float
    medae: float
    psnr_db: float


def pixel_errors(predicted: Image, true: Image, peak: float) -> PixelErrors:
    """LiDAR4D's and LiDAR-RT's, over all pixels: a wrong drop costs the whole range, and empty sky lowers the error."""
    error = np.abs(np.clip(predicted, 1e-6, peak).astype(np.float64) - np.clip(true, 1e-6, peak))
    squared = np.mean(error**2)
    psnr_db = 10 * np.log10(peak**2 / squared) if squared else np.inf
    return PixelErrors(float(np.sqrt(squared)), float(error.mean()), float(np.median(error)), float(psnr_db))


class DropErrors(NamedTuple):
    rmse: float
    accuracy: float
    f1: float


def drop_errors(return_probability: Image, returns: Mask, variant: Literal["lidar4d", "lidar_rt"]) -> DropErrors:
    """LiDAR4D's F1 is that of the returns. LiDAR-RT's is that of the drops, and far lower."""
    predicted = return_probability > {"lidar4d": 0.5, "lidar_rt": 0.6}[variant]
    wrong, hits = np.sum(predicted != returns), np.sum((predicted == returns) & (returns == (variant == "lidar4d")))
    error = (return_probability if variant == "lidar4d" else predicted).astype(np.float64) - returns
    f1 = 2 * hits / (2 * hits + wrong) if hits + wrong else 1.0
    return DropErrors(float(np.sqrt(np.mean(error**2))), float(1 - wrong / returns.size), float(f1))


def returned(predicted_m: Image, true_m: Image) -> float:
    """The share of the true returns whose ray returns in the prediction."""
    return float(np.mean(predicted_m[true_m > 0] > 0)) if true_m.any() else np.nan


def l1_where_both_return_m(predicted_m: Image, true_m: Image) -> float:
    both = (predicted_m > 0) & (true_m > 0)
    return float(np.abs(predicted_m - true_m)[both].mean()) if both.any() else np.inf


def nearest_filled(range_m: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    """Each empty pixel takes the range of the nearest that is not."""
    return range_m[nearest_pixels(range_m > 0)] if range_m.any() else np.full_like(range_m, np.inf)

"""The figures of one predicted sequence against the true one, scan by scan. `VARIANTS` says what each is."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.geometry import lift, to_points
from lidarverse_data.poses import Pose, Sweep, invert, transform
from lidarverse_data.scan import Scan, in_pixels
from lidarverse_jax.evaluation.metrics import birds_eye, clouds, images, support, temporal

Images = Float[np.ndarray, "t h w"]
Scores = dict[str, float]
Extractor = Callable[[np.ndarray, np.ndarray | None], Any]  # from points and their intensity to a vector

GATE_M = 3.5, 70.0
_GATED = "returns from 3.5 to 70 m"
VARIANTS = {
    "l1_m": f"each true ray against the predicted one nearest in angle; {_GATED}",
    "absrel": "as l1_m, over the true range; a fraction",
    "returned": f"the share of the true rays that return in the prediction; {_GATED}",
    "chamfer_m2": f"half (4D-Occ, LiDM); {_GATED}",
    "chamfer_sum_m2": f"sum (LiDAR4D, LiDAR-RT); {_GATED}",
    "f_score": f"LiDAR4D's, within 0.05 m² (22 cm); {_GATED}",
    "stray": f"the share of the predicted points that are over 0.5 m from every true one; {_GATED}",
    "uncovered": "the share of the true rays on which raycast has no return",
    "uncovered_l1_m": "on those rays. Where a row has no return it takes its nearest, so raycast's is plain filling",
    "range_rmse_m": "LiDAR4D's, over all pixels, clipped to 80 m",
    "intensity_rmse": "LiDAR4D's, over all pixels, on a scale of 1",
    "drop_accuracy": "the share of all rays that return in both scans or in neither",
    "drop_f1": "LiDAR-RT's, with drops as the positive class",
    "occ_l1_m": "4D-Occ's, clipped to the near field of the last observed scan",
    "occ_absrel": "4D-Occ's; a fraction",
    "inner_chamfer_m2": "half, within the near field of the last observed scan (4D-Occ)",
    "pixel_l1_m": "on the model's grid, over true returns, before the predicted mask",
    "pixel_absrel": "as pixel_l1_m, over the true range",
    "support_recall": "of the boxes with 30 true points, the share with 10 predicted ones",
    "jsd": "the Jensen-Shannon distance of summed bird's-eye histograms (R2DM): 3 to 70 m, natural logarithm",
    "mmd": "R2DM's, with the Euclidean norm; biased by about 1 / scans",
    "frechet": "the Fréchet distance in the named extractor's features; it is no FRD, FPD or FUD",
    "ctc1_m2": "LiDARCrafter's, 1 frame apart",
    "ctc4_m2": "LiDARCrafter's, 4 frames apart",
    "ctc1_ratio": "to the real scans' value; 1 is ideal",
    "ctc4_ratio": "to the real scans' value; 1 is ideal",
    "ttce4_m": "LiDARCrafter's, 4 frames apart, from rest; it saturates beyond 2 m of travel",
    "ttce4_from_truth_m": "the same, started from the true motion",
    "icp_energy_m2": "LidarDM's average energy, with scans aligned by their poses",
    "empty_scans": "predictions with no point, whose errors are infinite (null in JSON)",
}


def range_images(drive: Drive) -> Images:
    drive = as_measured(calibrated(drive))
    return np.array([scan.range_image(sensor_of(drive)) for scan in drive.scans()])


def range_error(predicted_m: Images, true_m: Images) -> Scores:
    """Pixel by pixel. A dropped ray has no error, so the share that returned always stands beside it."""
    return {
        "l1_m": images.l1_where_both_return_m(predicted_m, true_m),
        "returned": images.returned(predicted_m, true_m),
    }


def _gated(range_m: np.ndarray) -> np.ndarray:
    return (range_m > GATE_M[0]) & (range_m < GATE_M[1])


class Scored:
    """A scan, as it was measured, on the grid of one of a drive's frames."""

    def __init__(self, scan: Scan, drive: Drive, position: int) -> None:
        self._drive, self.sensor = drive[position], sensor_of(drive)
        self.range_m, winner = scan.winners(self.sensor)
        self.intensity = None if scan.intensity is None else in_pixels(scan.intensity, winner)

    @property
    def pose(self) -> Pose:
        return self._drive.path()[0][0]

    @functools.cached_property
    def gated_m(self) -> clouds.Points:
        return to_points(self.sensor, self.range_m)[_gated(self.range_m)]

    @functools.cached_property
    def points_m(self) -> clouds.Points:
        """Compensated to the frame's pose, if it has one."""
        if self._drive.poses is None:
            return to_points(self.sensor, self.range_m)[self.range_m > 0]
        start, motion = (part[0] for part in self._drive.sweeps())  # type: ignore[index]
        return lift(self.sensor, Sweep(np.float32(invert(self.pose) @ start), np.float32(motion)), self.range_m)[
            self.range_m > 0
        ]

    def boxes(self) -> tuple[Pose, np.ndarray] | None:
        own = self._drive.boxes[0] if self._drive.boxes and self._drive.poses is not None else None
        return None if own is None else (invert(self.pose) @ own.world_from_box, own.size_m)


def paired(made: Scored, true: Scored, uncovered: Bool[np.ndarray, "h w"] | None = None) -> Scores:
    gaps, along = clouds.Gaps.between(made.gated_m, true.gated_m), clouds.angular_ray_errors(made.gated_m, true.gated_m)
    drops, counted = images.drop_errors(made.range_m > 0, true.range_m > 0, "lidar_rt"), _gated(true.range_m)
    found = {
        **along._asdict(),
        "returned": images.returned(made.range_m, true.range_m * counted),
        "chamfer_m2": gaps.chamfer_m2("half"),
        "chamfer_sum_m2": gaps.chamfer_m2("sum"),
        "f_score": gaps.f_score(),
        "stray": np.sum(gaps.predicted_m2 > 0.5**2) / max(len(gaps.predicted_m2), 1),
        "range_rmse_m": images.pixel_errors(made.range_m, true.range_m, images.PEAK_RANGE_M).rmse,
        "drop_accuracy": drops.accuracy,
        "drop_f1": drops.f1,
    }
    if made.intensity is not None and true.intensity is not None:
        found["intensity_rmse"] = images.pixel_errors(made.intensity, true.intensity, 1.0).rmse
    if uncovered is not None and (rays := uncovered & counted).any():
        error_m = np.abs(images.nearest_filled(made.range_m) - true.range_m)[rays]
        found |= {"uncovered": rays.sum() / counted.sum(), "uncovered_l1_m": error_m.mean()}
    return found


def in_near_field(made: Scored, true: Scored, reference: Pose) -> Scores:
    step = invert(reference) @ true.pose
    pair = transform(step, made.points_m), transform(step, true.points_m)
    l1_m, absrel = clouds.occ_ray_errors(*pair, step[:3, 3])
    return {"occ_l1_m": l1_m, "occ_absrel": absrel, "inner_chamfer_m2": clouds.inner_chamfer_m2(*pair)}


def over_time(recent: Sequence[Scored]) -> Scores:
    """Of the last of five consecutive scans, against the first and the one before."""
    first, before, last = recent[0], recent[-2], recent[-1]
    far, near = ((own.points_m, last.points_m, invert(last.pose) @ own.pose) for own in (first, before))
    return {
        "ctc1_m2": temporal.ctc_m2(*near),
        "ctc4_m2": temporal.ctc_m2(*far),
        "ttce4_m": temporal.ttce_m(*far),
        "ttce4_from_truth_m": temporal.ttce_m(*far, from_truth=True),
        "icp_energy_m2": temporal.icp_energy(transform(near[2], near[0]), near[1]).average_m2,
    }


def frame_scores(
    frames: Iterable[dict[str, Scored]],
    *,
    is_paired: bool = True,
    reference: Pose | None = None,
    temporal_every: int = 0,
    extractor: Extractor | None = None,
) -> Iterator[dict[str, dict[str, Any]]]:
    """For each frame's rows, of which `real` is the truth. `temporal_every` needs consecutive frames with poses."""
    recent: collections.deque[dict[str, Scored]] = collections.deque(maxlen=5)
    for number, rows in enumerate(frames):
        recent.append(rows)
        true, found = rows["real"], {}
        uncovered = rows["raycast"].range_m == 0 if "raycast" in rows else None
        for name, made in rows.items():
            own: dict[str, Any] = {"histogram": birds_eye.histogram(made.points_m)}
            if extractor:
                intensity = None if made.intensity is None else made.intensity[made.range_m > 0]
                own["features"] = np.ravel(extractor(made.points_m, intensity))
            if temporal_every and number >= 4 and (number - 4) % temporal_every == 0:
                own |= over_time([earlier[name] for earlier in recent])
            if made is not true:
                own |= (paired(made, true, uncovered) if is_paired else {}) | {"empty_scans": not made.range_m.any()}
                own |= {} if reference is None else in_near_field(made, true, reference)
                if boxes := true.boxes():
                    held = support.supported(made.points_m, true.points_m, *boxes)
                    own |= {"supported": held.sum(), "boxes": len(held)}
            found[name] = own
        yield found

"""Range errors along rays, for forecasts of any drive and for generation on procedural streets."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.geometry import inside_box, lift
from lidarverse_jax.simulation import tasks
from lidarverse_jax.weights.package import Model

Images = Float[np.ndarray, "t h w"]
Scores = dict[str, float]


def range_images(drive: Drive) -> Images:
    drive = as_measured(calibrated(drive))
    return np.array([scan.range_image(sensor_of(drive)) for scan in drive.scans()])


def range_error(predicted_m: Images, true_m: Images) -> Scores:
    """A dropped ray has no error, so the share of true returns that were predicted always stands beside it."""
    both = (predicted_m > 0) & (true_m > 0)
    l1_m = np.abs(predicted_m - true_m)[both].mean() if both.any() else np.inf
    return {"l1_m": float(l1_m), "returned": float(both.sum() / (true_m > 0).sum())}


def forecast_errors(models: Iterable[Model], windows: Iterable[tuple[Drive, range, range]]) -> dict[str, Scores]:
    """For each model, and for repeating the last observed scan, over windows of (drive, observed, frames)."""
    models, truths = list(models), []
    predictions: dict[str, list[Images]] = {"repeat": [], **{model.name: [] for model in models}}
    for seed, (drive, observed, frames) in enumerate(windows):
        drive = calibrated(drive, observed)
        truths.append(range_images(drive.select(frames)))
        predictions["repeat"].append(np.repeat(range_images(drive.select(observed[-1:])), len(frames), axis=0))
        for model in models:
            future = tasks.forecasting(model, drive, observed, frames, None, seed, None).run()
            predictions[model.name].append(range_images(future))
    return {name: range_error(np.concatenate(made), np.concatenate(truths)) for name, made in predictions.items()}


def _on_cars(drive: Drive, range_m: Images) -> Bool[np.ndarray, "t h w"]:
    """Returns within a car's box, other than the ground beneath it."""
    world_m, found = lift(sensor_of(drive), drive.sweeps(), range_m), np.zeros(range_m.shape, bool)
    for frame, boxes in enumerate(drive.boxes or ()):
        for i in np.flatnonzero(np.array(boxes.label) == "car"):
            raised = world_m[frame, ..., 2] > boxes.world_from_box[i, 2, 3] - boxes.size_m[i, 2] / 2 + 0.1
            found[frame] |= raised & inside_box(world_m[frame], boxes.world_from_box[i], boxes.size_m[i])
    return found & (range_m > 0)


def cars_placed(model: Model, scenes: Iterable[Drive]) -> Scores:
    """The share of true car pixels that generation from map and boxes puts within 1 m. No return is a miss."""
    hits = []
    for seed, scene in enumerate(scenes):
        true_m = range_images(scene)
        made_m = range_images(tasks.generation(model, scene, scene.frames, seed, None).run())
        hits.append(((made_m > 0) & (np.abs(made_m - true_m) <= 1))[_on_cars(scene, true_m)])
    return {"within_1_m": float(np.concatenate(hits).mean()), "pixels": sum(map(len, hits))}

"""Whether generation from a map puts cars where their boxes are, pixel by pixel."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool

from lidarverse_data.calibration import sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.geometry import inside_box, lift
from lidarverse_jax.evaluation.scores import Images, Scores, range_images
from lidarverse_jax.simulation import tasks
from lidarverse_jax.weights.package import Model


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
        made_m = range_images(tasks.generation(model, scene, scene.frames, tasks.Options(seed)).run())
        hits.append(((made_m > 0) & (np.abs(made_m - true_m) <= 1))[_on_cars(scene, true_m)])
    return {"within_1_m": float(np.concatenate(hits).mean()), "pixels": sum(map(len, hits))}

"""Procedural streets beside a real one, in its own sensor.

python experiments/street_statistics.py PANDASET_002 > experiments/results/street_statistics.json
"""

import argparse
import json
from pathlib import Path

import numpy as np

import lidarverse_jax as lv
from lidarverse_data.calibration import sensor_of
from lidarverse_data.geometry import inside_box, lift, to_points
from lidarverse_data.ground import on_ground
from lidarverse_data.poses import invert, transform
from lidarverse_jax.evaluation.scores import range_images


def statistics(drive: lv.Drive) -> dict[str, float]:
    """Of a drive's first scan."""
    sensor, range_m = sensor_of(drive), range_images(drive[:1])[0]
    returned, log = range_m > 0, np.log(np.where(range_m > 0, range_m, np.nan))
    step, bend = (np.abs(np.diff(log, order)) for order in (1, 2))
    points_m = to_points(sensor, range_m)[returned]
    level_m = transform(invert(on_ground(points_m)), points_m)
    far = np.abs(np.hypot(level_m[:, 0], level_m[:, 1]) - 35) < 10
    sector = np.floor(np.arctan2(level_m[:, 1], level_m[:, 0]) / np.pi * 8)
    lowest_m = [level_m[far & (sector == own), 2].min() for own in np.unique(sector[far])]

    boxes, world_m = drive.boxes[0], lift(sensor, drive[:1].sweeps(), range_m[None])[0]
    cars = boxes[np.char.lower(boxes.label) == "car"]
    on_car = returned & inside_box(world_m[..., None, :], cars.world_from_box, cars.size_m).any(axis=-1)
    amid_car = np.roll(on_car, 3, axis=1) & np.roll(on_car, -3, axis=1)
    return {
        "returned": returned.mean(),
        "lost below -15 degrees": 1 - returned[np.array(sensor.elevation_deg) < -15].mean(),
        "lost amid cars": 1 - returned[amid_car].mean() if amid_car.any() else np.nan,
        "at a depth edge": np.mean(step[np.isfinite(step)] > 0.1),
        "rough": np.mean((np.abs(bend - 0.055) < 0.045)[np.isfinite(bend)]),
        "relief at 35 m, in m": np.median(lowest_m - np.min(lowest_m)),
        "median range, in m": np.median(range_m[returned]),
        "median intensity": np.median(drive.scan(drive.frames[0]).intensity) / (drive.intensity_scale or 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drive", type=Path)
    real = lv.read_drive(parser.parse_args().drive)
    own = sensor_of(real).mounted(0.0, 180.0)
    sets = {"real": [real[first:] for first in range(0, len(real), 5)]}
    for name in "plain", "natural":
        sets[name] = [lv.procedural_drive(seed, 1, own, natural=name == "natural") for seed in range(64)]
    found = {}
    for name, drives in sets.items():
        rows = [statistics(drive) for drive in drives]
        columns = {figure: [row[figure] for row in rows] for figure in rows[0]}
        found[name] = {
            figure: np.nanquantile(values, (0.05, 0.5, 0.95)).round(3).tolist() for figure, values in columns.items()
        }
    print(json.dumps({"quantiles": (0.05, 0.5, 0.95), "rows": found}))


if __name__ == "__main__":
    main()

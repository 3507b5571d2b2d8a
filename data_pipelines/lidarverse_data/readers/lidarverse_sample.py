"""The authors' prepared `sample_XXX.npz`: range images and their rays, with poses, boxes and map if it has them."""

import dataclasses
import functools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.archives import MAX_CLIP_BYTES, open_arrays
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import invert
from lidarverse_data.readers import nvidia
from lidarverse_data.readers.files import Source, itself
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Map
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.tracks import tracked_boxes
from lidarverse_data.trajectory import Times, checked_poses

_CLASSES = ("car", "truck", "pedestrian", "cyclist", "other")


def find(path: Path) -> list[str]:
    if path.suffix.lower() != ".npz" or path.name.startswith("sample") or not zipfile.is_zipfile(path):
        return itself(path, path.suffix.lower() == ".npz" and path.name.startswith("sample"))
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        return itself(path, "ray_directions.npy" in archive.namelist())


def _sensor(stored: Any) -> Sensor:
    rays, names = (
        stored["ray_directions"],
        {"rate_hz": "fps", "min_range_m": "min_range_m", "max_range_m": "max_range_m"},
    )
    rays, usual = rays.reshape(-1, *rays.shape[-3:])[0], load_sensor("pai_pandar128")
    settings = {name: float(stored[key]) for name, key in names.items() if key in stored}
    if rays.shape == usual.rays.shape and np.abs(rays - usual.rays).max() < 1e-5:
        return dataclasses.replace(usual, **settings)  # type: ignore[arg-type]
    return Sensor.from_rays(rays, **settings)  # type: ignore[arg-type]


def _scene(stored: Any, times_s: Times) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "pose_sensor_start_end" in stored:
        start, end = (checked_poses(stored["pose_sensor_start_end"][:, side], "its poses") for side in (0, 1))
        found |= {"poses": start, "motion": invert(start) @ end}
    if "box_valid" in stored:
        valid, names = stored["box_valid"].astype(bool), ("track_id", "class", "object_to_world", "lwh", "is_moving")
        track, kind, poses, size_m, moving = (stored[f"box_{name}"][valid] for name in names)
        labels = np.take(_CLASSES, kind, mode="clip")
        found["boxes"] = tracked_boxes(
            times_s, np.nonzero(valid)[0], track, labels, poses.astype(np.float64), size_m, moving
        )
    if "map_vertices" in stored:
        kinds = np.take(list(nvidia.LAYERS.values()), stored["map_kinds"]).tolist()
        found["map"] = Map.from_lines(
            zip(kinds, np.split(stored["map_vertices"], stored["map_offsets"])[1:-1], strict=True)
        )
    return found


def read(source: Source) -> Drive:
    source.choice(["lidar"])
    path = source.path

    @functools.cache
    def images() -> np.ndarray:  # one compressed array holds them all
        with open_arrays(path, path, MAX_CLIP_BYTES) as stored:
            range_m = stored["range_m"] * stored.get("valid_mask", True)
        return np.nan_to_num(range_m.reshape(-1, *sensor.shape).astype(np.float32), posinf=0, neginf=0)

    with open_arrays(path, path, MAX_CLIP_BYTES) as stored:
        sensor = _sensor(stored)
        times_s = (
            stored["timestamp_us"] / 1e6 if "timestamp_us" in stored else np.arange(len(images())) / sensor.rate_hz
        )
        scene = _scene(stored, times_s)

    def scan(frame: int) -> Scan:
        with reading(path, "a range image for each frame"):
            return Scan.from_range_image(sensor, images()[frame], measured=True)

    frames = tuple(range(len(times_s)))
    return Drive(
        frames, scan, times_s=times_s, sensor=sensor, pose_phase=0.0, format=source.reader, source=str(path), **scene
    )

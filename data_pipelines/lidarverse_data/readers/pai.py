"""A clip of NVIDIA PAI, as Cosmos-Transfer-LidarGen-Example has it: sparse range images of 128x3600."""

import dataclasses
from pathlib import Path

import numpy as np

from lidarverse_data.archives import Tar, open_arrays
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.geometry import in_range
from lidarverse_data.poses import invert
from lidarverse_data.readers import nvidia
from lidarverse_data.readers.files import Source, entries
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.trajectory import checked_poses

_NATIVE_COLUMNS, _POOLED = 3600, 3


def find(path: Path) -> list[str]:
    return [file.stem for file in entries(path / "lidar", ".tar")] if (path / "metadata").is_dir() else []


def _scan(sensor: Sensor, parts: dict[str, np.ndarray]) -> Scan:
    """On the sensor's grid in the authors' way, which their weights were trained on: the nearest of three columns."""
    native = np.zeros((2, sensor.rows, _NATIVE_COLUMNS), np.float32)
    native[:, parts["row"], parts["col"]] = parts["range"], parts.get("intensity", 0 * parts["range"])
    kept = ((np.arange(sensor.columns) + 0.5) * (_NATIVE_COLUMNS // _POOLED) / sensor.columns).astype(int)
    triples = native.reshape(2, sensor.rows, -1, _POOLED)[:, :, kept]
    nearest = np.where(triples[0] > 0, triples[0], np.inf).argmin(axis=-1)
    range_m, intensity = np.take_along_axis(triples, nearest[None, ..., None], axis=-1)[..., 0]
    seen = in_range(sensor, range_m)
    scan = Scan.from_range_image(sensor, np.where(seen, range_m, 0), measured=True)
    return dataclasses.replace(scan, intensity=intensity[seen] if "intensity" in parts else None)


def read(source: Source) -> Drive:
    source.choice(["pandar128"])
    root, clip, sensor = source.path, source.name, load_sensor("pai_pandar128")
    file, archive = root / "metadata" / f"{clip}.npz", Tar(root / "lidar" / f"{clip}.tar")
    with reading(file, "frame_indices, timestamps_list and pose_list"), open_arrays(file, file) as metadata:
        ids, times_s = [int(frame) for frame in metadata["frame_indices"]], metadata["timestamps_list"][:, 0] / 1e6
        start, end = (checked_poses(metadata["pose_list"][:, side], file) for side in (0, 1))
    members = {kind: nvidia.by_frame(archive, f".lidar_{kind}.npz") for kind in ("row", "col", "range", "intensity")}
    id_of = dict(zip(nvidia.frame_numbers(ids), ids, strict=True))

    def scan(frame: int) -> Scan:
        with reading(f"Frame {id_of[frame]} in {archive.path}", "its rows, columns and ranges"):
            names = {kind: own[id_of[frame]] for kind, own in members.items() if own}
            return _scan(sensor, {kind: archive.arrays(name)["arr_0"] for kind, name in names.items()})

    boxes, vector_map = nvidia.read_boxes(root, clip, ids, times_s), nvidia.read_map(root / "hdmap_raw", clip)
    motion = invert(start) @ end
    return Drive(tuple(id_of), scan, start, times_s, sensor, boxes, vector_map, 0.0, motion, "pai", str(source))

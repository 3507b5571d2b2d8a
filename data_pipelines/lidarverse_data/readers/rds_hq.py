"""A clip of NVIDIA's RDS-HQ (Cosmos-Drive-Dreams): a tar for each layer. Without `lidar_raw` it is a scene."""

import dataclasses
import io
from pathlib import Path

import numpy as np

from lidarverse_data.archives import Tar, open_arrays, read_json
from lidarverse_data.clouds import scan_from
from lidarverse_data.drive import Drive, no_scans
from lidarverse_data.errors import InputError, reading
from lidarverse_data.poses import from_euler
from lidarverse_data.readers import nvidia
from lidarverse_data.readers.files import Source, entries
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor, load_sensor

_CLOCK_HZ, _EVERY, _LAST_COLUMN = 30, 3, 3599
_ROOF_M = 1.9


def find(path: Path) -> list[str]:
    return sorted({file.stem for layer in ("lidar_raw", "vehicle_pose") for file in entries(path / layer, ".tar")})


def _sensor(file: Path) -> Sensor:
    usual = load_sensor("pai_pandar128")
    if not file.exists():
        return usual
    with reading(file, "row_elevations_rad"):
        return dataclasses.replace(
            usual, elevation_deg=tuple(np.rad2deg(read_json(file)["row_elevations_rad"]).tolist())
        )


def _scan(archive: Tar, name: str, rate_hz: float) -> Scan:
    with reading(what := f"{name} in {archive.path}", "xyz, compensated to the start of the sweep"):
        stored = archive.arrays(name)
        fields = dict(zip("xyz", stored["xyz"].T, strict=True)) | {
            k: stored[k] for k in ("intensity", "row") if k in stored
        }
        timed = {"time": stored["column"] / (_LAST_COLUMN * rate_hz)} if "column" in stored else {}
        return scan_from(what, fields | timed)


def read(source: Source) -> Drive:
    source.choice(["lidar_raw"])
    root, clip = source.path, source.name
    sensor, has_scans = (
        _sensor(root / "lidar_sensor_config" / f"{clip}.json"),
        (root / "lidar_raw" / f"{clip}.tar").exists(),
    )
    archive = Tar(root / ("lidar_raw" if has_scans else "vehicle_pose") / f"{clip}.tar")
    names = nvidia.by_frame(archive, ".lidar_raw.npz" if has_scans else ".vehicle_pose.npy")
    if not (names := {frame: name for frame, name in names.items() if has_scans or frame % _EVERY == 0}):
        raise InputError(f"{archive.path} holds no frames; expected members named CLIP.FRAME.KIND. Download it again.")

    def pose(name: str) -> np.ndarray:
        with reading(what := f"{name} in {archive.path}", "a pose"):
            if not has_scans:
                return np.load(io.BytesIO(archive.read(name))) @ from_euler(np.array([0, 0, _ROOF_M]), 0.0)
            with open_arrays(what, io.BytesIO(archive.read(name))) as stored:
                return stored["lidar_to_world"].reshape(4, 4)

    ids, name_of = list(names), dict(zip(nvidia.frame_numbers(list(names)), names.values(), strict=True))
    times_s = np.array(ids) / _CLOCK_HZ
    return Drive(
        tuple(name_of),
        (lambda frame: _scan(archive, name_of[frame], sensor.rate_hz)) if has_scans else no_scans(str(source)),
        np.array([pose(name) for name in names.values()]),
        times_s,
        sensor if not has_scans or (root / "lidar_sensor_config" / f"{clip}.json").exists() else None,
        nvidia.read_boxes(root, clip, ids, times_s),
        nvidia.read_map(root, clip),
        pose_phase=0.0,
        compensated=None if has_scans else False,  # drives converted from other datasets are not what the format says
        has_scans=has_scans,
        format="rds_hq",
        source=str(source),
        notes=() if has_scans else (f"There are no scans, so the sensor is put {_ROOF_M} m above the vehicle's pose.",),
    )

"""A sequence of PandaSet: the Pandar64's points, brought from the world back into the sensor's frame."""

import dataclasses
from pathlib import Path

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.archives import inflated, read_bytes, read_json
from lidarverse_data.clouds import scan_from
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import from_euler, invert, transform
from lidarverse_data.readers.files import Source, entries, itself, numbered, rows_for
from lidarverse_data.readers.pickles import read_table
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tracks import boxes_from_rows
from lidarverse_data.trajectory import Poses, Times

_SUFFIXES, _TURN_S = (".pkl.gz", ".pkl"), 0.1
# The front camera's entry in the devkit's static_extrinsic_calibration.yaml, which the download itself lacks.
_CAMERA_FROM_LIDAR = (
    (0.016213200031258722, 0.0030578899383849464, 0.7114721800418571, -0.7025205466606356),
    (0.0002585796504896516, -0.03907777167811011, -0.0440125762408362),
)
# From there to the point at which the beams meet, as fitted to one scan. Without it, near points land a row too high.
_LIDAR_FROM_BEAMS = from_euler(np.array([0, 0.028, 0.014]), 0.0, np.deg2rad(0.03))


def find(path: Path) -> list[str]:
    return itself(path, entries(path / "lidar", *_SUFFIXES))


def _table(file: Path) -> dict[str, np.ndarray]:
    data = read_bytes(file)
    return read_table(file, inflated(file, data) if file.suffix.lower() == ".gz" else data)


def _poses(camera: Path, frames: tuple[int, ...]) -> tuple[Poses, Times]:
    """lidar/poses.json is the vehicle's, at another time. The camera's poses hold in the middle of each sweep."""
    with reading(file := camera / "poses.json", "the front camera's poses"):
        rows = read_json(file)
        wxyz, position_m = (
            [[row[part][k] for k in keys] for row in rows] for part, keys in (("heading", "wxyz"), ("position", "xyz"))
        )
        poses = trajectory.from_quaternions(wxyz, position_m) @ trajectory.from_quaternions(*_CAMERA_FROM_LIDAR)
        poses = rows_for(frames, poses @ _LIDAR_FROM_BEAMS, file, by_number=True)
    with reading(file := camera / "timestamps.json", "the front camera's times"):
        return poses, rows_for(frames, np.array(read_json(file), np.float64), file, by_number=True)


def _boxes(folder: Path, frames: tuple[int, ...], times_s: Times) -> tuple[Boxes, ...]:
    files, labels = numbered(entries(folder, *_SUFFIXES), folder), []
    for place, frame in enumerate(frames):
        with reading(file := files.get(frame, folder / f"{frame:02d}.pkl.gz"), "a pickled table of cuboids"):
            every = _table(file)
            rows = {name: column[every["cuboids.sensor_id"] != 1] for name, column in every.items()}
            centre_m = np.transpose([rows[f"position.{axis}"] for axis in "xyz"])
            poses = from_euler(centre_m, rows["yaw"] + np.pi / 2)  # a cuboid's length lies along its y
            size_m, moving = np.transpose([rows[f"dimensions.{axis}"] for axis in "yxz"]), rows["stationary"] == 0
            labels += [(place, *row) for row in zip(rows["uuid"], rows["label"], poses, size_m, moving, strict=True)]
    return boxes_from_rows(times_s, labels)


def read(source: Source) -> Drive:
    source.choice(["pandar64"])
    path, cuboids = source.path, source.path / "annotations" / "cuboids"
    files = numbered(entries(path / "lidar", *_SUFFIXES), path / "lidar")
    poses, times_s = _poses(path / "camera" / "front_camera", tuple(files))
    place = {frame: position for position, frame in enumerate(files)}

    def scan(frame: int) -> Scan:
        with reading(files[frame], "a pickled table of x, y, z, i, t and d"), np.errstate(all="ignore"):
            every = _table(files[frame])
            own = {name: every[name][every["d"] == 0] for name in "xyzit"}
            local_m = transform(invert(poses[place[frame]]), (own["x"], own["y"], own["z"]))
            found = scan_from(files[frame], dict(zip("xyz", local_m, strict=True)) | {"i": own["i"], "t": own["t"]})
        if found.time_s is None:
            return found
        late_s = np.float32(np.nanmin(own["t"]) - times_s[place[frame]] + _TURN_S / 2)
        return dataclasses.replace(found, time_s=found.time_s + late_s)

    return Drive(
        tuple(files),
        scan,
        poses,
        times_s,
        load_sensor("pandaset_pandar64").mounted(forward_deg=-90, start_deg=90),
        _boxes(cuboids, tuple(files), times_s) if entries(cuboids, *_SUFFIXES) else None,
        pose_phase=0.5,
        compensated=True,
        intensity_scale=255.0,
        format="pandaset",
        source=str(source),
    )

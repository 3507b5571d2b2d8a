"""A plain folder of scans with `poses.txt`. An output folder is one, with more files."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.clouds import read_cloud
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, reading
from lidarverse_data.readers.files import child, cloud_files, numbered_clouds, rows_for
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tables import read_numbers, read_poses
from lidarverse_data.writer import FORMAT_VERSION, POINT_FIELDS

EXPECTS = "a folder of .bin, .pcd or .ply scans"


def matches(path: Path) -> bool:
    return bool(cloud_files(child(path, "scans")) or cloud_files(path))


def _read_json(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with reading(file, "a JSON object"):
        content = dict(json.loads(file.read_bytes()))
        if content.get("format_version", 1) > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {content['format_version']}; this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade lidarverse-jax."
            )
    return content


def read(path: Path) -> Drive:
    files = numbered_clouds(child(path, "scans") if cloud_files(child(path, "scans")) else path)
    run, scene = _read_json(path / "run.json"), _read_json(path / "scene.json")
    frames = tuple(files)
    poses_file, times_file, sensor_file = (child(path, name) for name in ("poses.txt", "times.txt", "sensor.json"))
    poses = read_poses(poses_file) if poses_file.exists() else None
    times_s = read_numbers(times_file, (1,), "one time in seconds a line")[:, 0] if times_file.exists() else None
    if run.get("frames") is not None and poses is not None and times_s is not None:
        # An output lists its frames, so its rows stay matched when it was interrupted or scans were removed.
        with reading(path / "run.json", "a list of frames that covers the scans"):
            line = {frame: number for number, frame in enumerate(run["frames"])}
            poses, times_s = (rows[[line[frame] for frame in frames]] for rows in (poses, times_s))
    with reading(path / "scene.json", "boxes by frame and map lines"):
        by_frame, lines = scene.get("boxes"), scene.get("map")
        boxes = None if by_frame is None else tuple(Boxes.from_json(by_frame.get(str(frame), [])) for frame in frames)
        vector_map = None if lines is None else Map.from_json(lines)

    def scan(frame: int) -> Scan:
        cloud, extras = read_cloud(files[frame]), path / "fields" / f"{files[frame].stem}.npz"
        if run.get("has_intensity") is False:
            cloud = dataclasses.replace(cloud, intensity=None)
        if not extras.exists():
            return cloud
        with reading(extras, "arrays with one value for each point"), np.load(extras) as stored:
            fields = {name: stored[name] for name in POINT_FIELDS if name in stored}
        if wrong := [len(field) for field in fields.values() if len(field) != len(cloud)]:
            raise InputError(f"{files[frame]} has {len(cloud)} points; {extras} expects {wrong[0]}. Copy both again.")
        return dataclasses.replace(cloud, **fields)

    return Drive(
        frames,
        scan,
        poses=None if poses is None else rows_for(frames, poses, poses_file),
        times_s=None if times_s is None else rows_for(frames, times_s, times_file),
        sensor=load_sensor(sensor_file) if sensor_file.exists() else None,
        boxes=boxes,
        map=vector_map,
        pose_phase=run.get("pose_phase"),
        format="lidarverse" if "format_version" in run else "folder",
        source=str(path),
        run=run.get("simulation", {}),
    )

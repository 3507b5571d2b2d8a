"""A plain folder of scans, with poses, times, a sensor and a scene if it has them. An output folder is one."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data import clouds, trajectory
from lidarverse_data.archives import open_arrays, read_json
from lidarverse_data.calibration.order import one_sweep, sweeps_in
from lidarverse_data.drive import Drive, no_scans
from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.readers.files import Source, child, entries, itself, numbered, rows_for, stamps_in_names
from lidarverse_data.readers.scene_file import boxes_and_map
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tables import read_numbers, read_poses, read_timed_poses, seconds
from lidarverse_data.trajectory import Poses, Times
from lidarverse_data.writer import FORMAT_VERSION, POINT_FIELDS

_POSES = ("poses.txt", "poses.csv", "poses.tum")


def _scans(path: Path) -> list[Path]:
    if path.is_file():
        return [path] * (path.suffix.lower() in clouds.READERS)
    files = entries(child(path, "scans"), *clouds.READERS) or entries(path, *clouds.READERS)
    return [file for file in files if file.stem.lower() not in ("poses", "times")]


def find(path: Path) -> list[str]:
    return itself(path, _scans(path) or (child(path, "scene.json").exists() and _poses_file(path)))


def _poses_file(path: Path) -> Path | None:
    found = [file for name in _POSES if (file := child(path, name)).exists()]
    if len(found) > 1:
        raise InputError(f"{path} holds {found[0].name} and {found[1].name}; expected one file of poses. Remove one.")
    return found[0] if found else None


def _description(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with reading(file, "a JSON object"):
        content = dict(read_json(file))
        require_version(file, content.get("format_version", 1), FORMAT_VERSION)
    return content


def _at_scans(frames: tuple[int, ...], times_s: Times | None, file: Path) -> tuple[Poses, Times | None]:
    """Poses on the scans' clock are interpolated. Otherwise there must be one for each scan."""
    poses, stamps_s = read_timed_poses(file)
    if stamps_s is None:
        return rows_for(frames, poses, file), times_s
    if times_s is None:
        return rows_for(frames, poses, file), rows_for(frames, stamps_s, file)
    slack_s = np.median(np.diff(times_s)) / 2 if len(times_s) > 1 else 0.05
    if not stamps_s[0] - slack_s <= times_s[0] <= times_s[-1] <= stamps_s[-1] + slack_s:
        return rows_for(frames, poses, file), times_s
    if not (covered := trajectory.covers(stamps_s, times_s, slack_s)).all():
        raise InputError(
            f"{file} has a gap in time around frame {frames[np.argmin(covered)]}. Fill it, or split there."
        )
    return trajectory.interpolated(stamps_s, poses, times_s), times_s


def _path_of(path: Path, files: dict[int, Path], listed: list[int] | None) -> dict[str, Any]:
    """An output lists its frames, so its rows stay matched when it was interrupted or scans were removed."""
    frames, times_file, poses_file = tuple(listed or files), child(path, "times.txt"), _poses_file(path)
    stamps = None if listed else stamps_in_names(files.values())
    if times_file.exists():
        stamps = rows_for(frames, read_numbers(times_file, (1,), "one time in seconds a line")[:, 0], times_file)
    times_s = None if stamps is None else seconds(stamps)
    poses = motion = None
    if poses_file:
        poses, times_s = _at_scans(frames, times_s, poses_file)
    if listed and poses_file and (file := path / "motion.txt").exists():
        motion = rows_for(frames, read_poses(file), file)
    with reading(path / "run.json", "a list of frames that covers the scans"):
        line = {frame: number for number, frame in enumerate(frames)}
        kept = [line[frame] for frame in files]
    rows = {"poses": poses, "times_s": times_s, "motion": motion}
    return {name: values[kept] for name, values in rows.items() if values is not None}


def read(source: Source) -> Drive:
    path, found = source.path, _scans(source.path)
    run, scene_file = _description(path / "run.json"), child(path, "scene.json")
    files = numbered(found, path) if found else dict.fromkeys(range(len(read_poses(_poses_file(path) or path))), path)
    if source.topic is not None and not source.topic.isdecimal():
        raise InputError(f"Got --topic {source.topic}; expected the number of a sensor in {path}'s merged clouds.")

    def scan(frame: int) -> Scan:
        cloud, extras = clouds.read_cloud(files[frame], source.topic), path / "fields" / f"{files[frame].stem}.npz"
        if source.topic is not None and len(sweeps_in(cloud)) > 1:
            return one_sweep(cloud, int(source.topic), source)
        if run.get("has_intensity") is False:
            cloud = dataclasses.replace(cloud, intensity=None)
        if not extras.exists():
            return cloud
        with reading(extras, "arrays with one value for each point"), open_arrays(extras, extras) as stored:
            fields = {name: stored[name] for name in POINT_FIELDS if name in stored}
        if wrong := [field.size for field in fields.values() if field.shape != (len(cloud),)]:
            raise InputError(f"{files[frame]} has {len(cloud)} points; {extras} expects {wrong[0]}. Copy both again.")
        return dataclasses.replace(cloud, **fields)

    sensor_file, phase, compensated = child(path, "sensor.json"), run.get("pose_phase"), run.get("motion_compensated")
    compensated = None if compensated and "pose_phase" not in run else compensated  # the phase has to be found
    boxes, vector_map = boxes_and_map(scene_file, _description(scene_file), tuple(files))
    return Drive(
        tuple(files),
        scan if found else no_scans(str(path)),
        **_path_of(path, files, run.get("frames")),
        sensor=load_sensor(sensor_file) if sensor_file.exists() else None,
        boxes=boxes,
        map=vector_map,
        pose_phase=0.5 if compensated is False and phase is None else phase,
        compensated=None if compensated is None else bool(compensated) and phase is not None,
        intensity_scale=run.get("intensity_scale"),
        has_scans=bool(found),
        format="lidarverse" if "format_version" in run else "folder",
        source=str(path),
        run=dict(run.get("simulation", {})),
        notes=tuple(map(str, run.get("notes", ()))),
    )

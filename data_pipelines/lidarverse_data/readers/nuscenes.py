"""A scene of nuScenes: every sweep of LIDAR_TOP that is on disk, with the key frames' boxes interpolated."""

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.archives import read_bytes, read_json
from lidarverse_data.clouds import scan_from
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, reading
from lidarverse_data.readers.files import Source, entries
from lidarverse_data.readers.nuscenes_map import map_around
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tracks import boxes_from_rows
from lidarverse_data.trajectory import Poses, Times

Row = dict[str, Any]

_BEAMS, _TURN_S = 32, 0.05


class _Tables(NamedTuple):
    by_token: dict[str, Row]
    sweeps: dict[str, list[Row]]  # by scene
    annotations: dict[str, list[Row]]  # by scene


def _versions(path: Path) -> list[Path]:
    folders = [path] if (path / "sample_data.json").exists() else entries(path)
    return [folder for folder in folders if (folder / "sample_data.json").exists()]


def _scenes(path: Path) -> dict[str, tuple[Path, Row]]:
    with reading(path, "nuScenes' table of scenes"):
        return {str(row["name"]): (v, row) for v in _versions(path) for row in read_json(v / "scene.json")}


def find(path: Path) -> list[str]:
    return sorted(_scenes(path))


@functools.lru_cache(maxsize=1)
def _tables(version: Path, modified: tuple[int, ...]) -> _Tables:
    """The full tables take gigabytes, so other sensors' rows are dropped as they are parsed."""

    def rows(name: str, wanted: Any = bool) -> list[Row]:
        found = read_json(version / f"{name}.json", object_hook=lambda row: row if wanted(row) else None)
        return [row for row in found if row]

    sweeps = rows("sample_data", lambda row: "LIDAR_TOP" in row["filename"])
    poses = {row["ego_pose_token"] for row in sweeps}
    small = (row for name in ("calibrated_sensor", "sample", "instance", "category", "log") for row in rows(name))
    by_token = {row["token"]: row for row in (*small, *rows("ego_pose", lambda row: row["token"] in poses))}
    tables = _Tables(by_token, collections.defaultdict(list), collections.defaultdict(list))
    for by_scene, own in (tables.sweeps, sweeps), (tables.annotations, rows("sample_annotation")):
        for row in own:
            by_scene[by_token[row["sample_token"]]["scene_token"]].append(row)
    return tables


def _poses(rows: list[Row]) -> Poses:
    return trajectory.from_quaternions([row["rotation"] for row in rows], [row["translation"] for row in rows])


def _boxes(annotations: list[Row], by_token: dict[str, Row], times_s: Times) -> tuple[Boxes, ...]:
    tracks, labels = collections.defaultdict(dict), []  # type: ignore[var-annotated]
    for row in annotations:
        tracks[row["instance_token"]][by_token[row["sample_token"]]["timestamp"] / 1e6] = row
    for track, by_time in tracks.items():
        keys_s, rows = np.array(sorted(by_time)), [by_time[time_s] for time_s in sorted(by_time)]
        (places,) = np.nonzero((times_s >= keys_s[0]) & (times_s <= keys_s[-1]))
        (width, length, height), label = rows[0]["size"], by_token[by_token[track]["category_token"]]["name"]
        poses = trajectory.interpolated(keys_s, _poses(rows), times_s[places])
        labels += [(i, track, label, pose, (length, width, height)) for i, pose in zip(places, poses, strict=True)]
    return boxes_from_rows(times_s, labels)


def _scan(file: Path) -> Scan:
    """Points come in firing order, misses included, so their place in the file is their time."""
    with reading(file, "float32 x, y, z, intensity and ring"):
        table = np.frombuffer(read_bytes(file), "<f4").reshape(-1, 5)
        firing = np.arange(len(table)) // _BEAMS
        fields = dict(zip(("x", "y", "z", "intensity", "ring"), table.T, strict=True))
        return scan_from(file, fields | {"time": firing * _TURN_S / firing.max(initial=1)})


def read(source: Source) -> Drive:
    source.choice(["LIDAR_TOP"])
    version, scene = _scenes(source.path)[source.name]
    root, modified = version.resolve().parent, tuple(file.stat().st_mtime_ns for file in entries(version))
    with reading(version, "nuScenes' tables"):
        by_token, sweeps, annotations = _tables(version.resolve(), modified)
        rows = sorted(sweeps[scene["token"]], key=lambda row: row["timestamp"])
        files = [root / row["filename"] for row in rows]
        if not (present := [position for position, file in enumerate(files) if file.exists()]):
            raise InputError(f"{root} holds no LIDAR_TOP file of {source.name}. Download its sweeps.")
        ego, mount = (
            _poses([by_token[row[f"{name}_token"]] for row in rows]) for name in ("ego_pose", "calibrated_sensor")
        )
        times_s = np.array([row["timestamp"] for row in rows]) / 1e6
        boxes = _boxes(annotations[scene["token"]], by_token, times_s) if annotations[scene["token"]] else None
        expansion = root / "maps" / "expansion" / f"{by_token[scene['log_token']]['location']}.json"
    whole = Drive(
        tuple(range(len(rows))),
        lambda frame: _scan(files[frame]),
        ego @ mount,
        times_s,
        load_sensor("nuscenes_hdl32e").mounted(forward_deg=90, start_deg=180),
        boxes,
        map_around(expansion, ego[:, :3, 3]) if expansion.exists() else None,
        pose_phase=1.0,
        compensated=True,
        intensity_scale=255.0,
        format="nuscenes",
        source=str(source),
    )
    # With one pose, the motion to undo has to be found from the rings.
    return whole[present] if len(rows) > 1 else dataclasses.replace(whole, compensated=None)

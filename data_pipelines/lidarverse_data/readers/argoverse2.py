"""A log of Argoverse 2's sensor or LiDAR set. A sweep merges two sensors in the vehicle's frame; one is taken out."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.archives import read_json, require_size
from lidarverse_data.clouds import require_points, scan_from
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, reading
from lidarverse_data.poses import from_euler, invert, transform
from lidarverse_data.readers.files import Source, entries, itself
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.tracks import tracked_boxes
from lidarverse_data.trajectory import Poses

Columns = dict[str, np.ndarray]

_SENSORS, _BEAMS, _TURN_S = ("up_lidar", "down_lidar"), 32, 0.1


def find(path: Path) -> list[str]:
    return itself(path, (path / "city_SE3_egovehicle.feather").exists() or entries(path / "sensors/lidar", ".feather"))


def _columns(file: Path) -> Columns:
    from pyarrow import dataset

    with reading(file, "a Feather table"):
        require_size(file, file.stat().st_size)
        stored = dataset.dataset(file, format="feather")
        require_points(file, stored.count_rows())
        (table := stored.to_table()).validate(full=True)
        return {name: table[name].to_numpy() for name in table.column_names}


def _poses(columns: Columns) -> Poses:
    wxyz, position_m = (
        np.transpose([columns[n] for n in names]) for names in (("qw", "qx", "qy", "qz"), ("tx_m", "ty_m", "tz_m"))
    )
    return trajectory.from_quaternions(wxyz, position_m)


def _boxes(file: Path, stamps_ns: np.ndarray, city_from_ego: Poses) -> tuple[Boxes, ...]:
    with reading(file, "Argoverse 2's annotations"):
        every = _columns(file)
        rows = {name: column[np.isin(every["timestamp_ns"], stamps_ns)] for name, column in every.items()}
        place = np.searchsorted(stamps_ns, rows["timestamp_ns"])
        size_m, poses = np.transpose([rows[f"{n}_m"] for n in ("length", "width", "height")]), _poses(rows)
        return tracked_boxes(
            stamps_ns / 1e9, place, rows["track_uuid"], rows["category"], city_from_ego[place] @ poses, size_m
        )


def _lines(vectors: dict[str, Any]) -> Iterator[tuple[str, list[dict[str, float]]]]:
    for lane in vectors["lane_segments"].values():
        for side in "left", "right":
            painted = lane[f"{side}_lane_mark_type"] != "NONE"
            yield "lane_line" if painted else "lane_boundary", lane[f"{side}_lane_boundary"]
    for crossing in vectors["pedestrian_crossings"].values():
        yield "crosswalk", crossing["edge1"] + crossing["edge2"][::-1] + crossing["edge1"][:1]
    outlines = [area["area_boundary"] + area["area_boundary"][:1] for area in vectors["drivable_areas"].values()]
    edges = [edge for outline in outlines for edge in itertools.pairwise(outline)]
    places = [frozenset((point["x"], point["y"]) for point in edge) for edge in edges]
    uses = collections.Counter(places)  # where two areas meet, the road goes on
    yield from (("road_edge", list(edge)) for edge, place in zip(edges, places, strict=True) if uses[place] == 1)


def _map(file: Path) -> Map:
    with reading(file, "Argoverse 2's vector map"):
        lines = ((kind, tuple((p["x"], p["y"], p["z"]) for p in line)) for kind, line in _lines(read_json(file)))
        return Map.from_lines(
            dict.fromkeys((kind, min(line, line[::-1])) for kind, line in lines)
        )  # neighbours share one


def read(source: Source) -> Drive:
    path, name = source.path, source.choice(_SENSORS)
    files = sorted(entries(path / "sensors/lidar", ".feather"), key=lambda file: int(file.stem))
    if not files:
        raise InputError(f"{path} holds no sweeps; expected sensors/lidar/*.feather. Download them.")
    with reading(file := path / "calibration/egovehicle_SE3_sensor.feather", "the sensors' poses"):
        ego_from_sensor = _poses(mounts := _columns(file))[mounts["sensor_name"].tolist().index(name)]
    if ego_from_sensor[2, 2] < 0:  # models need z up
        ego_from_sensor = ego_from_sensor @ from_euler(np.zeros(3), 0.0, roll_rad=np.pi)
    stamps_ns = np.array([int(file.stem) for file in files], np.int64)
    with reading(file := path / "city_SE3_egovehicle.feather", "the vehicle's poses"):
        logged = _columns(file)
        logged_s, at_s = ((x - stamps_ns[0]) / 1e9 for x in (logged["timestamp_ns"], stamps_ns))
        if not (np.diff(logged_s) > 0).all() or not trajectory.covers(logged_s, at_s, _TURN_S).all():
            raise ValueError("its times do not cover the sweeps' in order")
        start, end = (trajectory.interpolated(logged_s, _poses(logged), at_s + later_s) for later_s in (0, _TURN_S))

    def scan(frame: int) -> Scan:
        with reading(files[frame], "a sweep with x, y, z, laser_number and offset_ns"):
            fields = _columns(files[frame])
            own = fields["laser_number"] // _BEAMS == _SENSORS.index(name)
            found = scan_from(files[frame], {name: column[own] for name, column in fields.items()})
        return dataclasses.replace(
            found, points_m=transform(invert(ego_from_sensor).astype(np.float32), found.points_m)
        )

    vectors = [file for file in entries(path / "map", ".json") if file.name.startswith("log_map_archive")]
    poses = trajectory.checked_poses(start @ ego_from_sensor, source)
    return Drive(
        tuple(range(len(files))),
        scan,
        poses,
        stamps_ns / 1e9,
        boxes=_boxes(file, stamps_ns, start) if (file := path / "annotations.feather").exists() else None,
        map=_map(vectors[0]) if vectors else None,
        pose_phase=0.0,
        motion=trajectory.checked_poses(invert(poses) @ end @ ego_from_sensor, source),
        compensated=True,
        intensity_scale=255.0,
        format="argoverse2",
        source=str(source),
    )

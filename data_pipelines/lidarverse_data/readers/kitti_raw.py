"""A synchronised drive of KITTI raw: Velodyne scans, OXTS poses and tracklets."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float

from lidarverse_data.clouds import read_cloud
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import from_euler, invert, rigid
from lidarverse_data.readers.files import numbered_clouds, rows_for
from lidarverse_data.scene import Boxes
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tables import read_numbers
from lidarverse_data.trajectory import Poses, checked_poses

EXPECTS = "a KITTI raw drive with velodyne_points"

_EARTH_RADIUS_M = 6_378_137.0
_CALIBRATION = "calib_imu_to_velo.txt"


def matches(path: Path) -> bool:
    return (path / "velodyne_points" / "data").is_dir()


def _lidar_from_imu(path: Path) -> Float[np.ndarray, "4 4"]:
    file = path / _CALIBRATION if (path / _CALIBRATION).exists() else path.resolve().parent / _CALIBRATION
    with reading(file, "the day's calibration, with lines R: and T:"):
        entries = dict(line.split(":", 1) for line in file.read_text("utf-8-sig").splitlines() if ":" in line)
        rotation, translation = (np.array(entries[name].split(), np.float64) for name in "RT")
        return checked_poses([rigid(rotation.reshape(3, 3), translation)], file)[0]


def _poses(path: Path, frames: Sequence[int]) -> Poses:
    """In the frame of the first scan."""
    records = [
        read_numbers(path / "oxts" / "data" / f"{frame:010d}.txt", (30,), "an OXTS record of 30 numbers")
        for frame in frames
    ]
    latitude, longitude, altitude_m, roll, pitch, yaw = np.array([record[0, :6] for record in records]).T
    scale_m = _EARTH_RADIUS_M * np.cos(np.deg2rad(latitude[0]))
    mercator = np.deg2rad(longitude), np.log(np.tan(np.deg2rad(90 + latitude) / 2))
    position_m = np.stack([scale_m * mercator[0], scale_m * mercator[1], altitude_m], axis=1)
    poses = from_euler(position_m - position_m[0], yaw, pitch, roll) @ invert(_lidar_from_imu(path))
    return checked_poses(invert(poses[0]) @ poses, path / "oxts")


def _times_s(path: Path, frames: Sequence[int]) -> Float[np.ndarray, " t"] | None:
    for file in path / "velodyne_points" / "timestamps.txt", path / "oxts" / "timestamps.txt":
        if file.exists():
            with reading(file, "one date and time a line"):
                lines = filter(None, map(str.strip, file.read_text("utf-8-sig").splitlines()))
                stamps = np.array(list(lines), "datetime64[ns]")
                return rows_for(frames, (stamps - stamps[0]) / np.timedelta64(1, "s"), file)
    return None


def _boxes(file: Path, poses: dict[int, Float[np.ndarray, "4 4"]], period_s: float) -> tuple[Boxes, ...]:
    by_frame: dict[int, list[dict[str, object]]] = {frame: [] for frame in poses}
    for track, item in enumerate(ElementTree.parse(file).findall("tracklets/item")):
        size_m = [float(item.findtext(side, "")) for side in "lwh"]
        trail: list[tuple[int, np.ndarray]] = []
        for frame, entry in enumerate(item.findall("poses/item"), int(item.findtext("first_frame", ""))):
            if frame not in poses:
                continue
            x, y, bottom, yaw = (float(entry.findtext(name, "")) for name in ("tx", "ty", "tz", "rz"))
            pose = poses[frame] @ from_euler(np.array([x, y, bottom + size_m[2] / 2]), yaw)
            # Motion is judged from the past second alone, so that no box tells a forecast of the future.
            trail = [*trail[-10:], (frame, pose[:3, 3])]
            moving = np.linalg.norm(pose[:3, 3] - trail[0][1]) > max(0.5, (frame - trail[0][0]) * period_s)
            label = item.findtext("objectType", "").lower()
            by_frame[frame].append(
                {"track": track, "label": label, "moving": moving, "size_m": size_m, "pose": pose[:3].ravel()}
            )
    return tuple(Boxes.from_json(boxes) for boxes in by_frame.values())


def read(path: Path) -> Drive:
    files, sensor = numbered_clouds(path / "velodyne_points" / "data"), load_sensor("kitti_hdl64e")
    frames, boxes, tracklets = tuple(files), None, path / "tracklet_labels.xml"
    poses = _poses(path, frames) if (path / "oxts" / "data").is_dir() else None
    if poses is not None and tracklets.exists():
        with reading(tracklets, "KITTI's tracklet labels"):
            boxes = _boxes(tracklets, dict(zip(frames, poses, strict=True)), 1 / sensor.rate_hz)
    return Drive(
        frames,
        lambda frame: read_cloud(files[frame]),
        poses,
        _times_s(path, frames),
        sensor,
        boxes,
        pose_phase=0.5,  # a frame is stamped when the sensor faces forward, half way through its sweep
        format="kitti_raw",
        source=str(path),
    )

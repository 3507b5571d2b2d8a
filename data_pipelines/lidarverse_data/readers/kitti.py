"""What KITTI's three layouts share: scans, calibration files and OXTS records."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from lidarverse_data.clouds import read_cloud
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import Pose, from_euler, invert
from lidarverse_data.readers.files import Source, entries, numbered
from lidarverse_data.sensor import load_sensor
from lidarverse_data.tables import read_lines
from lidarverse_data.trajectory import Poses, checked_poses

OXTS = (30,), "an OXTS record of 30 numbers"
_EARTH_RADIUS_M = 6_378_137.0


def scan_files(folder: Path) -> dict[int, Path]:
    return numbered(entries(folder, ".bin"), folder)


def calibration(file: Path, *names: str) -> Pose:
    """The transform on one line, or with its rotation and its translation on two. A line's name may lack its colon."""
    expected = f"a calibration with {' and '.join(names)}"
    lines = {line.words[0].rstrip(":"): line.words[1:] for line in read_lines(file, expected) if line.words}
    with reading(file, expected):
        matrix = np.hstack([np.array(lines[name], np.float64).reshape(3, -1) for name in names])
        return checked_poses([np.pad(matrix, ((0, 0), (0, 4 - matrix.shape[1])))], file)[0]


def oxts_poses(records: Float[np.ndarray, "t 30"], lidar_from_imu: Pose, source: Path) -> Poses:
    """Of the LiDAR, in the frame of the first."""
    latitude, longitude, altitude_m, roll, pitch, yaw = records[:, :6].T
    with np.errstate(all="ignore"):  # what is not finite is refused below
        scale_m = _EARTH_RADIUS_M * np.cos(np.deg2rad(latitude[0]))
        mercator = np.deg2rad(longitude), np.log(np.tan(np.deg2rad(90 + latitude) / 2))
        position_m = np.stack([scale_m * mercator[0], scale_m * mercator[1], altitude_m], axis=1)
        poses = from_euler(position_m - position_m[0], yaw, pitch, roll) @ invert(lidar_from_imu)
        return checked_poses(invert(poses[0]) @ poses, source)


def drive(source: Source, files: dict[int, Path], **fields: Any) -> Drive:
    """A frame is stamped when the sensor faces forward, half way through its sweep."""
    source.choice(["velodyne"])
    return Drive(
        tuple(files),
        lambda frame: read_cloud(files[frame]),
        sensor=load_sensor("kitti_hdl64e"),
        pose_phase=0.5,
        intensity_scale=1.0,
        format=source.reader,
        source=str(source),
        **fields,
    )

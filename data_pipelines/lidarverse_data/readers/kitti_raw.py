"""A synchronised drive of KITTI raw: Velodyne scans, OXTS poses and tracklets."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from lidarverse_data.archives import read_bytes
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import from_euler
from lidarverse_data.readers import kitti
from lidarverse_data.readers.files import Source, itself, rows_for
from lidarverse_data.scene import Boxes
from lidarverse_data.tables import read_numbers
from lidarverse_data.tracks import boxes_from_rows
from lidarverse_data.trajectory import Poses, Times

_CALIBRATION = "calib_imu_to_velo.txt"


def find(path: Path) -> list[str]:
    return itself(path, (path / "velodyne_points" / "data").is_dir())


def _poses(path: Path, frames: Sequence[int]) -> Poses:
    records = [read_numbers(path / "oxts" / "data" / f"{frame:010d}.txt", *kitti.OXTS)[0] for frame in frames]
    file = path / _CALIBRATION if (path / _CALIBRATION).exists() else path.resolve().parent / _CALIBRATION
    return kitti.oxts_poses(np.array(records), kitti.calibration(file, "R", "T"), path / "oxts")


def _times_s(path: Path, frames: Sequence[int]) -> Times | None:
    for file in path / "velodyne_points" / "timestamps.txt", path / "oxts" / "timestamps.txt":
        if file.exists():
            with reading(file, "one date and time a line"):
                lines = read_bytes(file).decode("utf-8-sig").splitlines()
                stamps = np.array([line.strip() for line in lines if line.strip()[:1].isdecimal()], "datetime64[ns]")
                times_s = (stamps - stamps[0]) / np.timedelta64(1, "s")
                return rows_for(
                    frames, times_s, file, by_number=len(stamps) > frames[-1]
                )  # a lost scan's line is empty
    return None


def _boxes(file: Path, drive: Drive) -> tuple[Boxes, ...]:
    place, labels = {frame: position for position, frame in enumerate(drive.frames)}, []
    for track, item in enumerate(ElementTree.fromstring(read_bytes(file)).findall("tracklets/item")):
        size_m = [float(item.findtext(side, "")) for side in "lwh"]
        for frame, entry in enumerate(item.findall("poses/item"), int(item.findtext("first_frame", ""))):
            if frame in place:
                x, y, bottom, yaw = (float(entry.findtext(name, "")) for name in ("tx", "ty", "tz", "rz"))
                pose = drive.path()[0][place[frame]] @ from_euler(np.array([x, y, bottom + size_m[2] / 2]), yaw)
                labels.append((place[frame], track, item.findtext("objectType", ""), pose, size_m))
    return boxes_from_rows(drive.clock_s(), labels)


def read(source: Source) -> Drive:
    path, tracklets = source.path, source.path / "tracklet_labels.xml"
    files = kitti.scan_files(path / "velodyne_points" / "data")
    poses = _poses(path, tuple(files)) if (path / "oxts" / "data").is_dir() else None
    drive = kitti.drive(source, files, poses=poses, times_s=_times_s(path, tuple(files)))
    if poses is None or not tracklets.exists():
        return drive
    with reading(tracklets, "KITTI's tracklet labels"):
        return dataclasses.replace(drive, boxes=_boxes(tracklets, drive))

"""A sequence of KITTI tracking. Only what the front camera sees has a box."""

import dataclasses
from pathlib import Path

import numpy as np

from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.poses import from_euler, invert, transform
from lidarverse_data.readers import kitti
from lidarverse_data.readers.files import Source, entries, rows_for
from lidarverse_data.scene import Boxes
from lidarverse_data.tables import read_lines, read_numbers
from lidarverse_data.tracks import boxes_from_rows

_LABELS = "lines of frame, track, type and 14 numbers"


def find(path: Path) -> list[str]:
    return [entry.name for entry in entries(path / "velodyne") if entry.is_dir()] if (path / "calib").is_dir() else []


def _boxes(file: Path, calibration: Path, drive: Drive) -> tuple[Boxes, ...]:
    lidar_from_camera = invert(kitti.calibration(calibration, "R_rect") @ kitti.calibration(calibration, "Tr_velo_cam"))
    place, labels = {str(frame): position for position, frame in enumerate(drive.frames)}, []
    for words in (line.words for line in read_lines(file, _LABELS) if line.words and line.words[0] in place):
        if words[2].lower() != "dontcare":
            height, width, length, x, bottom, z, turn = map(float, words[10:17])
            centre_m = transform(lidar_from_camera, np.array([x, bottom - height / 2, z]))
            pose = drive.path()[0][place[words[0]]] @ from_euler(centre_m, -turn - np.pi / 2)
            labels.append((place[words[0]], words[1], words[2], pose, (length, width, height)))
    return boxes_from_rows(drive.clock_s(), labels)


def read(source: Source) -> Drive:
    oxts, calibration, labels = (source.path / kind / f"{source.name}.txt" for kind in ("oxts", "calib", "label_02"))
    files = kitti.scan_files(source.path / "velodyne" / source.name)
    if not oxts.exists():
        return kitti.drive(source, files)
    records = rows_for(tuple(files), read_numbers(oxts, *kitti.OXTS), oxts, by_number=True)
    drive = kitti.drive(
        source, files, poses=kitti.oxts_poses(records, kitti.calibration(calibration, "Tr_imu_velo"), oxts)
    )
    if not labels.exists():
        return drive
    with reading(labels, _LABELS):
        return dataclasses.replace(drive, boxes=_boxes(labels, calibration, drive))

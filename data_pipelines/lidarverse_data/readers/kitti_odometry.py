"""A sequence of KITTI odometry or SemanticKITTI: compensated scans, and the poses of camera 0."""

from pathlib import Path

from lidarverse_data.drive import Drive
from lidarverse_data.poses import invert
from lidarverse_data.readers import kitti
from lidarverse_data.readers.files import Source, entries, itself, rows_for
from lidarverse_data.tables import read_numbers, read_poses


def find(path: Path) -> list[str]:
    is_sequence = (path / "calib.txt").exists() or path.resolve().parent.name == "sequences"
    return itself(path, is_sequence and entries(path / "velodyne", ".bin"))


def read(source: Source) -> Drive:
    path, files = source.path, kitti.scan_files(source.path / "velodyne")
    frames, poses, times_s = tuple(files), None, None
    for file in path.resolve().parent.parent / "poses" / f"{source.name}.txt", path / "poses.txt":
        if file.exists():  # SemanticKITTI's own come last, and win
            camera_from_lidar = kitti.calibration(path / "calib.txt", "Tr")
            poses = (
                invert(camera_from_lidar) @ rows_for(frames, read_poses(file), file, by_number=True) @ camera_from_lidar
            )
    if (file := path / "times.txt").exists():
        times_s = rows_for(frames, read_numbers(file, (1,), "one time in seconds a line")[:, 0], file, by_number=True)
    return kitti.drive(source, files, poses=poses, times_s=times_s, compensated=True)

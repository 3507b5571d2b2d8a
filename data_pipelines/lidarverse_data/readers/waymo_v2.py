"""A segment of the Waymo Open Dataset, version 2: a Parquet file in the folder of each component. It has no map."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.archives import MAX_CLIP_BYTES, require_size
from lidarverse_data.drive import Drive
from lidarverse_data.errors import reading
from lidarverse_data.readers import waymo
from lidarverse_data.readers.files import Source, entries

_STAMP, _LASER = "key.frame_timestamp_micros", "key.laser_name"
_BOX = [f"[LiDARBoxComponent].box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"]


def find(path: Path) -> list[str]:
    if path.suffix == ".parquet":
        return [path.stem] * (path.parent.parent / "vehicle_pose" / path.name).exists()
    return [file.stem for file in entries(path / "vehicle_pose", ".parquet") or entries(path / "lidar", ".parquet")]


def _opened(file: Path) -> Any:
    from pyarrow import parquet

    stored = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    for group in range(stored.num_row_groups):
        require_size(f"A row group of {file}", stored.metadata.row_group(group).total_byte_size, 2 * MAX_CLIP_BYTES)
    return stored


def _rows(file: Path, *columns: str) -> list[dict[str, Any]]:
    with reading(file, "a Parquet table"):
        stored = _opened(file)
        require_size(file, 256 * stored.metadata.num_rows)
        return stored.read(list(columns) or None).to_pylist()


class _Images:
    """A row group holds many frames, so it is decoded a row at a time, and reading in order goes on where it was."""

    def __init__(self, file: Path, component: str) -> None:
        self._file, self._columns = file, [f"[{component}].range_image_return1.{part}" for part in ("values", "shape")]
        self._row = {row[_STAMP]: n for n, row in enumerate(_rows(file, _STAMP, _LASER)) if row[_LASER] == waymo.TOP}
        self._batches: Iterator[tuple[int, Any]] = iter(())
        self._ahead = range(0)

    def __call__(self, stamp_us: int) -> np.ndarray:
        with reading(self._file, "TOP's range image of each frame"):
            row = self._row[stamp_us]
            if row not in self._ahead:
                stored = _opened(self._file)
                ends = np.cumsum([0, *(stored.metadata.row_group(g).num_rows for g in range(stored.num_row_groups))])
                group = int(np.searchsorted(ends, row, side="right")) - 1
                self._ahead = range(ends[group], ends[group + 1])
                self._batches = enumerate(stored.iter_batches(1, [group], self._columns), self._ahead.start)
            self._ahead = range(row + 1, self._ahead.stop)
            values, shape = next(batch for number, batch in self._batches if number == row).select(self._columns)
            return values.flatten().to_numpy().reshape(shape[0].as_py())


def _calibration(file: Path) -> waymo.Calibration:
    with reading(file, "TOP's calibration"):
        row = {row[_LASER]: row for row in _rows(file)}[waymo.TOP]
        parts = "extrinsic.transform", *(f"beam_inclination.{part}" for part in ("values", "min", "max"))
        extrinsic, inclinations_rad, *limits_rad = (row[f"[LiDARCalibrationComponent].{part}"] for part in parts)
        return waymo.calibration(extrinsic, inclinations_rad, limits_rad)


def _labels(file: Path, stamps_us: list[int]) -> list[waymo.Label]:
    place, numbers = {stamp: n for n, stamp in enumerate(stamps_us)}, [*_BOX, "[LiDARBoxComponent].box.heading"]
    with reading(file, "boxes"):
        return [
            (place[row[_STAMP]], row["key.laser_object_id"], row["[LiDARBoxComponent].type"], [row[n] for n in numbers])
            for row in _rows(file)
            if row[_STAMP] in place
        ]


def read(source: Source) -> Drive:
    root = source.path.parent.parent if source.path.is_file() else source.path
    components = "vehicle_pose", "lidar_calibration", "lidar", "lidar_pose", "lidar_box"
    pose, calibration, lidar, pixel_pose, box = (root / name / f"{source.name}.parquet" for name in components)
    with reading(pose, "the vehicle's poses"):
        by_time = {row[_STAMP]: row["[VehiclePoseComponent].world_from_vehicle.transform"] for row in _rows(pose)}
        stamps_us = sorted(by_time)
        poses = np.reshape([by_time[stamp] for stamp in stamps_us], (-1, 4, 4))
    top = _calibration(calibration) if calibration.exists() or lidar.exists() else None
    labels = _labels(box, stamps_us) if box.exists() else None
    if not lidar.exists():
        return waymo.drive(source, stamps_us, poses, top, None, labels)
    returns = _Images(lidar, "LiDARComponent")
    pixel_poses = _Images(pixel_pose, "LiDARPoseComponent") if pixel_pose.exists() else lambda _: None
    found = waymo.drive(
        source, stamps_us, poses, top, lambda n: (returns(stamps_us[n]), pixel_poses(stamps_us[n])), labels
    )
    return dataclasses.replace(found, compensated=pixel_pose.exists())

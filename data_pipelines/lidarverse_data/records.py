"""One drive as one ArrayRecord shard of a training set. It is the unit of work, on any runner."""

import dataclasses
import functools
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.folders import whole_file, write_whole
from lidarverse_data.odometry import with_estimated_poses
from lidarverse_data.poses import Pose, from_euler, invert, part_of
from lidarverse_data.readers import open_drive
from lidarverse_data.readers.files import Source
from lidarverse_data.scan import Scan, in_pixels
from lidarverse_data.scene import NO_BOXES
from lidarverse_data.sensor import Sensor
from lidarverse_data.training_set import offline_tfds

_MAP_MARGIN_M = 60.0  # beyond the sensor's range, so that a clip's middle scan has the map for all of them


class Job(NamedTuple):
    source: Source
    shard: str

    @property
    def receipt(self) -> epath.Path:
        """Written after the shard, so a drive that has one is done."""
        return epath.Path(self.shard).parent / "drives" / f"{epath.Path(self.shard).name}.json"


class _Sweep(NamedTuple):
    position: int
    images: np.ndarray  # range, and intensity if it is known
    world_from_start: Pose
    world_from_end: Pose


@functools.cache
def features() -> Any:
    tfds = offline_tfds()

    def exact(*shape: int | None, dtype: Any = np.float64) -> Any:  # unless it is bytes, TFDS rounds float64
        return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

    return tfds.features.FeaturesDict(
        {
            "range_m": exact(None, None, dtype=np.float32),
            "intensity": exact(None, dtype=np.float16),
            "world_from_start": exact(4, 4),
            "end_from_start": exact(4, 4),
            "boxes": tfds.features.Text(),
            "map_m": exact(None, 2, 3),
        }
    )


def _forgiving(drive: Drive, left_out: dict[int, str]) -> Drive:
    """A scan that cannot be read is empty, and its error is kept."""

    def scan(frame: int) -> Scan:
        try:
            return drive.scan(frame)
        except InputError as error:
            left_out[frame] = str(error)
            return Scan(np.zeros((0, 3), np.float32))

    return dataclasses.replace(drive, scan=scan)


def _sweeps(drive: Drive, run: range, left_out: dict[int, str]) -> Iterator[_Sweep]:
    """In a frame whose x is the vehicle's front, as models take it."""
    sensor, (starts, motions) = sensor_of(drive), drive[run.start : run.stop].sweeps()
    turn = from_euler(np.zeros(3), np.deg2rad(sensor.forward_deg))
    for position, start, end_from_start in zip(run, starts, motions, strict=True):  # type: ignore[arg-type]
        scan = drive.scan(frame := drive.frames[position])
        range_m, winner = scan.winners(sensor)
        if range_m.any():
            images = [range_m] if scan.intensity is None else [range_m, in_pixels(scan.intensity, winner)]
            yield _Sweep(position, np.array(images, np.float32), start @ turn, start @ invert(end_from_start) @ turn)
        else:
            left_out.setdefault(frame, f"Frame {frame} of {drive.source} has no point that {sensor.name} could see.")


def _from_the_rear(sweeps: Iterator[_Sweep], sensor: Sensor) -> Iterator[_Sweep]:
    """Models' sweeps start behind the vehicle. A sensor turns without a break, so its sweeps can be cut anew there."""
    fraction = sensor.sweep_fraction(np.arange(sensor.columns))
    cut = fraction[np.argmin(np.cos(sensor.azimuth_rad - np.deg2rad(sensor.forward_deg)))]

    def at_cut(sweep: _Sweep) -> Pose:
        return sweep.world_from_start @ part_of(invert(sweep.world_from_start) @ sweep.world_from_end, cut)

    for first, second in itertools.pairwise(sweeps):
        if second.position == first.position + 1 and first.images.shape == second.images.shape:
            images = np.where(fraction >= cut, first.images, second.images)
            yield _Sweep(first.position + int(cut > 0.5), images, at_cut(first), at_cut(second))


def _record(drive: Drive, sweep: _Sweep) -> dict[str, Any]:
    here_m, reach_m = sweep.world_from_start[None, :3, 3], sensor_of(drive).max_range_m + _MAP_MARGIN_M
    intensity = sweep.images[1:].ravel()
    return {
        "range_m": sweep.images[0],
        "intensity": np.clip(intensity, 0, np.finfo(np.float16).max).astype(np.float16),
        "world_from_start": sweep.world_from_start,
        "end_from_start": invert(sweep.world_from_end) @ sweep.world_from_start,
        "boxes": json.dumps((drive.boxes[sweep.position] if drive.boxes else NO_BOXES).to_json()),
        "map_m": drive.map.segments_near(here_m, reach_m) if drive.map else np.zeros((0, 2, 3)),
    }


def _write(source: Source, writer: Any) -> dict[str, Any]:
    left_out: dict[int, str] = {}
    if not (drive := open_drive(source)).has_scans:
        raise InputError("It holds a path but no scans.")
    drive = as_measured(calibrated(with_estimated_poses(_forgiving(drive, left_out))))
    own = sensor_of(drive)
    stored = own.mounted(0.0, 180.0)
    needs_cutting = drive.pose_phase is not None and own.mounted(0.0, own.start_deg - own.forward_deg) != stored
    runs, digest = [], hashlib.sha256()
    for run in drive.runs():
        sweeps, expected = _sweeps(drive, run, left_out), None
        for sweep in _from_the_rear(sweeps, own) if needs_cutting else sweeps:
            writer.write(features().serialize_example(record := _record(drive, sweep)))
            for value in record.values():
                digest.update(value.encode() if isinstance(value, str) else value.tobytes())
            runs += [0] * (sweep.position != expected)
            runs[-1], expected = runs[-1] + 1, sweep.position + 1
    described = {"sensor": stored.to_json(), "runs": runs, "sha256": digest.hexdigest(), "notes": drive.notes}
    return described | {"left_out": [left_out[frame] for frame in sorted(left_out)]}


def write_shard(job: Job) -> None:
    """A drive that cannot be used leaves an empty shard, and the reason in its receipt."""
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "shard")
        writer = ArrayRecordWriter(str(file), "group_size:1,zstd:1")
        try:
            receipt = _write(job.source, writer)
        except InputError as error:
            receipt = {"runs": [], "sha256": "", "notes": [], "left_out": [f"{job.source} is left out. {error}"]}
        writer.close()
        with whole_file(epath.Path(job.shard)) as partial:
            epath.Path(file).copy(partial)
    write_whole(job.receipt, json.dumps(receipt).encode())

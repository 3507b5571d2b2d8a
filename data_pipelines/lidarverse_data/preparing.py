"""From drives to a training set, through a TFDS builder."""

import contextlib
import dataclasses
import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data import folders
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.identify import sensor_of
from lidarverse_data.scene import NO_BOXES
from lidarverse_data.sensor import Sensor
from lidarverse_data.training_set import FORMAT_VERSION, INDEX, RECORDS, offline_tfds

tfds = offline_tfds()

_MAP_MARGIN_M = 60.0  # beyond the sensor's range, so that a clip's middle scan has the map for all of them
_GAP = 1.5  # in usual intervals between scans


def _run_lengths(drive: Drive) -> list[int]:
    """A run ends at a missing frame or a gap in time."""
    intervals = np.diff(drive.frames if drive.times_s is None else drive.times_s)
    gaps = np.flatnonzero(intervals > _GAP * np.median(intervals)) + 1 if len(intervals) else []
    return np.diff([0, *gaps, len(drive)]).tolist()


def _records(drive: Drive) -> Iterator[dict[str, Any]]:
    sensor, sweeps = sensor_of(drive), drive.sweeps()
    assert sweeps.end_from_start is not None
    for number, scan in enumerate(drive.scans()):
        if not (range_m := scan.range_image(sensor)).any():
            raise InputError(
                f"Frame {drive.frames[number]} of {drive.source} has no point that {sensor.name} could see; "
                "expected a scan. Copy it again, or remove it with its pose."
            )
        here_m, reach_m = sweeps.world_from_start[number, None, :3, 3], sensor.max_range_m + _MAP_MARGIN_M
        yield {
            "range_m": range_m,
            "world_from_start": sweeps.world_from_start[number],
            "end_from_start": sweeps.end_from_start[number],
            "boxes": json.dumps((drive.boxes[number] if drive.boxes else NO_BOXES).to_json()),
            "map_m": drive.map.segments_near(here_m, reach_m) if drive.map else np.zeros((0, 2, 3)),
        }


class Scans(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined, call-arg]
    """Scans as range images, in the order of their drives."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, splits: Mapping[str, Sequence[Drive]], folder: Path, heard: Callable[[dict], None]) -> None:
        self._drives, self._heard = splits, heard
        super().__init__(data_dir=folder, file_format="array_record")

    def _info(self) -> Any:
        def exact(*shape: int | None, dtype: Any = np.float64) -> Any:  # unless it is bytes, TFDS rounds float64
            return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

        features = {
            "range_m": exact(None, None, dtype=np.float32),
            "world_from_start": exact(4, 4),
            "end_from_start": exact(4, 4),
            "boxes": tfds.features.Text(),
            "map_m": exact(None, 2, 3),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {split: self._generate_examples(drives) for split, drives in self._drives.items()}

    def _generate_examples(self, drives: Sequence[Drive]) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in enumerate(record for drive in drives for record in _records(drive)):
            self._heard(record)
            yield number, record


def prepare(
    train: Sequence[Drive],
    out: Path,
    validation: Sequence[Drive] = (),
    *,
    sensor: Sensor | None = None,
    overwrite: bool = False,
    report: Callable[[], None] = lambda: None,
) -> None:
    """Write a training set. `sensor` is for drives whose own is neither given nor recognised."""
    if twice := {drive.source for drive in train} & {drive.source for drive in validation}:
        raise InputError(f"{min(twice)} is given both to train and to validate on. Leave it out of one.")
    if not overwrite:
        folders.require_empty(out)
    splits = {
        split: [dataclasses.replace(drive, sensor=sensor_of(drive, sensor)) for drive in drives]
        for split, drives in (("train", train), ("validation", validation))
        if drives
    }
    everything = [drive for drives in splits.values() for drive in drives]
    for drive in everything:
        drive.path()  # refuses one without poses before any work is done
    sensors, digest = list(dict.fromkeys(map(sensor_of, everything))), hashlib.sha256()

    def heard(record: dict[str, Any]) -> None:
        for value in record.values():
            digest.update(value.encode() if isinstance(value, str) else value.tobytes())
        report()

    def runs(drive: Drive) -> list[dict[str, Any]]:
        own = {"drive": Path(drive.source).name, "sensor": sensors.index(sensor_of(drive))}
        return [own | {"scans": length} for length in _run_lengths(drive)]

    with folders.replacing(out, (INDEX, f"{RECORDS}/*")) as scratch:
        with contextlib.redirect_stdout(io.StringIO()):  # TFDS announces a download
            local = tfds.download.DownloadConfig(try_download_gcs=False)
            Scans(splits, scratch, heard).download_and_prepare(download_config=local)
        index = {
            "format_version": FORMAT_VERSION,
            "sha256": digest.hexdigest(),
            "sensors": [each.to_json() for each in sensors],
            "splits": {split: [run for drive in drives for run in runs(drive)] for split, drives in splits.items()},
        }
        (scratch / INDEX).write_text(json.dumps(index, indent=1) + "\n")

"""A training set: one TFDS ArrayRecord for each scan, and an index of the runs of consecutive ones."""

import dataclasses
import functools
import hashlib
import json
import re
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.poses import Sweep
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.sensor import Sensor

FORMAT_VERSION = 1
INDEX = "training_set.json"


def offline_tfds() -> Any:
    """TFDS, with its look-ups of public datasets in the cloud switched off. It is slow to import."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


class Window(NamedTuple):
    """Consecutive scans, in the drive's own sensor and world."""

    sensor: Sensor
    range_m: Float[np.ndarray, "t h w"]
    sweeps: Sweep  # float64
    boxes: list[Boxes]
    map: Map  # around the middle scan
    intensity: Float[np.ndarray, "t h w"] | None
    drive: str  # as FORMAT/NAME


@dataclasses.dataclass(frozen=True)
class Windows:
    """Every window of so many frames that lies within one run."""

    source: epath.Path
    records: Any
    sensors: tuple[Sensor, ...]
    runs: np.ndarray  # for each: its first record, its first window, its sensor and its drive
    drives: tuple[str, ...]
    count: int
    frames: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Window:
        record, window, sensor, drive = self.runs[np.searchsorted(self.runs[:, 1], index, side="right") - 1].tolist()
        with reading(self.source, "the records that `lidarverse prepare` wrote"):
            scans = [self.records[record + index - window + frame] for frame in range(self.frames)]
        poses = [np.array([scan[name] for scan in scans]) for name in Sweep._fields]
        boxes = [Boxes.from_json(json.loads(scan["boxes"])) for scan in scans]
        vector_map = Map.from_segments(scans[len(scans) // 2]["map_m"])
        range_m, flat = np.array([scan["range_m"] for scan in scans]), np.concatenate([s["intensity"] for s in scans])
        intensity = flat.reshape(range_m.shape).astype(np.float32) if flat.size == range_m.size else None
        return Window(self.sensors[sensor], range_m, Sweep(*poses), boxes, vector_map, intensity, self.drives[drive])


class TrainingSet:
    """The folder that `lidarverse prepare` wrote, which may be in a bucket."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = epath.Path(folder).expanduser()
        with reading(self.folder / INDEX, "the index of a training set, from `lidarverse prepare`"):
            index = json.loads((self.folder / INDEX).read_bytes())
            require_version(folder, index["format_version"], FORMAT_VERSION)
            self.splits: dict[str, list[dict[str, Any]]] = index["splits"]
            self.sensors, self._stored = tuple(map(Sensor.from_json, index["sensors"])), self.folder / index["records"]
            self.fingerprint = hashlib.sha256(index["sha256"].encode()).hexdigest()[:16]

    @functools.cached_property
    def _records(self) -> Any:
        with reading(self._stored, "the records that `lidarverse prepare` wrote"):
            return offline_tfds().builder_from_directory(self._stored).as_data_source()

    def windows(self, split: str, frames: int) -> Windows:
        lengths, sensors = np.array([(run["scans"], run["sensor"]) for run in self.splits[split]]).T
        if lengths.max() < frames:
            raise InputError(
                f"The longest run of consecutive scans in the {split} split of {self.folder} has {lengths.max()}; "
                f"expected at least a clip's {frames}. Prepare longer drives, or train on shorter clips."
            )
        counts = np.maximum(lengths - frames + 1, 0)
        columns = np.cumsum(lengths) - lengths, np.cumsum(counts) - counts, sensors, np.arange(len(lengths))
        runs, drives = np.stack(columns, axis=1)[counts > 0], tuple(run["drive"] for run in self.splits[split])
        return Windows(self.folder, self._records[split], self.sensors, runs, drives, int(counts.sum()), frames)


def mixture(data: str) -> list[tuple[TrainingSet, float]]:
    """One set's folder, or several with their weights: `FOLDER=3,OTHER=1`."""
    parts = [re.fullmatch(r"\s*(.+?)\s*=\s*(\d+\.?\d*|\.\d+)\s*", part) for part in data.split(",")]
    if not all(parts):
        return [(TrainingSet(data), 1.0)]
    if not (found := [(TrainingSet(part[1]), float(part[2])) for part in parts if part and float(part[2])]):
        raise InputError(f"Got data={data}; expected a weight above 0.")
    return found

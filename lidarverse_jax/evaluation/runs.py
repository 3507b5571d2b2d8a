"""An evaluation: of two drives, or of a protocol over many. Each window is a file, so hosts can share the work."""

import dataclasses
import functools
import hashlib
import json
import tempfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive, no_scans
from lidarverse_data.errors import InputError
from lidarverse_data.folders import write_whole
from lidarverse_data.odometry import with_estimated_poses
from lidarverse_data.readers import open_drive
from lidarverse_data.readers.files import Source
from lidarverse_data.selection import describe
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import path_length_m
from lidarverse_jax.evaluation import scores, tallies
from lidarverse_jax.evaluation.protocols import Protocol, window_scores
from lidarverse_jax.evaluation.scores import Extractor, Scored
from lidarverse_jax.streets.drives import procedural_drive
from lidarverse_jax.weights.package import Model

FORMAT_VERSION = 1
FIRST_STREET = 10_000  # tune on lower seeds. Training makes its streets from other keys altogether
PLAN = "evaluation.json"


class Subject(NamedTuple):
    """A drive that is opened when it is needed."""

    label: str
    open: Callable[[], Drive]


class Choice(NamedTuple):
    """Which of the windows are scored."""

    starts: Sequence[int] = ()  # frames; by default every disjoint window
    windows: int | None = None  # at most so many of each drive
    longest: int | None = None  # only so many drives, by the length of their paths


def recorded(sources: Sequence[Source]) -> list[Subject]:
    return [Subject(source.label, functools.partial(open_drive, source)) for source in sources]


def streets(count: int, frames: int, sensor: Sensor | str, first: int = FIRST_STREET) -> list[Subject]:
    seeds = range(first, first + count)
    return [Subject(f"procedural/{seed}", functools.partial(procedural_drive, seed, frames, sensor)) for seed in seeds]


def _measured(drive: Drive, sensor: Sensor | None) -> Drive:
    drive = as_measured(calibrated(drive, fallback=sensor))
    return dataclasses.replace(
        drive, times_s=drive.clock_s(), sensor=sensor.mounted_like(sensor_of(drive)) if sensor else drive.sensor
    )


def compare(
    predicted: Drive,
    true: Drive,
    *,
    sensor: Sensor | None = None,
    temporal_every: int = 10,
    extractor: Extractor | None = None,
) -> dict[str, Any]:
    """Frames are matched by number, and scored in the true drive's sensor."""
    true.select(predicted.frames)  # names any that is missing
    true = _measured(true, sensor).select(predicted.frames)
    predicted = (
        _measured(dataclasses.replace(predicted, sensor=predicted.sensor or true.sensor), None)
        if any(map(len, predicted.scans()))
        else predicted
    )
    both = {"predicted": predicted, "real": true}
    frames = (
        {row: Scored(own.scan(frame), true, n) for row, own in both.items()} for n, frame in enumerate(true.frames)
    )
    is_sequence = true.poses is not None and (np.diff(true.frames) == 1).all()
    found = scores.frame_scores(frames, temporal_every=temporal_every * bool(is_sequence), extractor=extractor)
    split = f"{true.source}, frames {describe(true.frames)}"
    table = tallies.tabled([tallies.unpacked(tallies.packed(found))], {})
    return table | {
        "split": split,
        "scans": len(true),
        "windows": 1,
        "sensors": [_grid(true)],
        "frames": list(true.frames),
    }


def _grid(drive: Drive) -> str:
    sensor = sensor_of(drive)
    return f"{sensor.name} {sensor.rows}x{sensor.columns} at {sensor.rate_hz:g} Hz"


class _Outline(NamedTuple):
    bare: Drive  # its frames and times alone
    has_map: bool
    path_m: float
    mark: int  # tells it from another drive of its name

    @classmethod
    def of(cls, drive: Drive) -> "_Outline":
        poses = np.eye(4)[None] if drive.poses is None else drive.poses
        mark = zlib.crc32(poses.round(3).tobytes() + drive.clock_s().tobytes())
        return cls(
            Drive(drive.frames, no_scans(""), times_s=drive.times_s), drive.map is not None, path_length_m(poses), mark
        )


def _windows(
    protocol: Protocol, outlines: Sequence[_Outline], choice: Choice
) -> tuple[Protocol, list[tuple[int, int]]]:
    """The protocol as the drives allow it, and each window's drive and first position."""
    longest_run = max(len(run) for outline in outlines for run in outline.bare.runs())
    protocol, windows = protocol.fitted(longest_run, has_maps=all(outline.has_map for outline in outlines)), []
    missing = set(choice.starts)
    for number in sorted(sorted(range(len(outlines)), key=lambda n: -outlines[n].path_m)[: choice.longest]):
        drive = outlines[number].bare
        whole = {drive.frames[n]: n for run in drive.runs() for n in run if n + protocol.length <= run.stop}
        starts = (
            [whole[frame] for frame in choice.starts if frame in whole] if choice.starts else protocol.starts(drive)
        )
        windows += [(number, start) for start in starts[: choice.windows]]
        missing -= whole.keys()
    if missing:
        raise InputError(
            f"No drive has {protocol.length} consecutive scans from frame {min(missing)} on. Choose other --starts."
        )
    if not windows:
        raise InputError(
            f"The longest run of scans has {longest_run}; expected a window's {protocol.length}. Lower --frames."
        )
    return protocol, windows


def _claim(out: epath.Path, plan: dict[str, Any], overwrite: bool) -> epath.Path:
    """The folder of this very evaluation's windows. Hosts may start at once, so nothing is removed."""
    text, earlier = json.dumps(plan, indent=1).encode(), out / PLAN
    others = [path.name for path in out.iterdir() if not path.name.startswith(".")] if out.exists() else []
    if others and not overwrite and not (earlier.exists() and earlier.read_bytes() == text):
        found = "another evaluation" if earlier.exists() else min(others)
        raise InputError(f"{out} holds {found}. Choose another folder, or pass --overwrite.")
    out.mkdir(parents=True, exist_ok=True)
    write_whole(earlier, text)
    (folder := out / "windows" / hashlib.sha256(text).hexdigest()[:12]).mkdir(parents=True, exist_ok=True)
    return folder


def evaluate(
    protocol: Protocol,
    model: Model,
    subjects: Sequence[Subject],
    choice: Choice = Choice(),
    *,
    sensor: Sensor | None = None,
    extractor: tuple[str, Extractor] | None = None,
    out: epath.PathLike | None = None,
    shard: tuple[int, int] = (0, 1),
    overwrite: bool = False,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any] | None:
    """The table, or `None` while other shards' windows are missing. Windows that `out` holds are not scored again."""
    outlines = [_Outline.of(subject.open()) for subject in subjects]
    protocol, windows = _windows(protocol, outlines, choice)
    drives = list(dict.fromkeys(subjects[number].label for number, _ in windows))
    plan = {
        "format_version": FORMAT_VERSION,
        "protocol": dataclasses.asdict(protocol),
        "model": {"name": model.name, "fingerprint": model.fingerprint, "precision": model.precision},
        "settings": model.config
        and {part: dataclasses.asdict(getattr(model.config, part)) for part in ("sampler", "cache")},
        "sensor": sensor and sensor.name,
        "extractor": extractor and extractor[0],
        "window_starts": [(subjects[n].label, outlines[n].bare.frames[start]) for n, start in windows],
    }
    opened = functools.lru_cache(1)(lambda number: _measured(with_estimated_poses(subjects[number].open()), sensor))
    with tempfile.TemporaryDirectory() as scratch:
        folder = _claim(epath.Path(out or scratch), plan | {"drives": [own.mark for own in outlines]}, overwrite)
        files = [folder / f"{index:06d}.npz" for index in range(len(windows))]
        own = np.array_split(range(len(windows)), shard[1])[shard[0]].tolist()
        for done, index in enumerate(own):
            report(done, len(own))
            if overwrite or not files[index].exists():
                number, start = windows[index]
                window = opened(number)[start : start + protocol.length]
                seed = zlib.crc32(f"{protocol.seed} {subjects[number].label} {start}".encode())
                found = window_scores(protocol, model, window, seed, extractor and extractor[1])
                write_whole(files[index].with_suffix(".txt"), f"{_grid(window)}".encode())
                write_whole(files[index], tallies.packed(found))
        if not all(file.exists() for file in files):
            return None
        grids = list(dict.fromkeys(file.with_suffix(".txt").read_text() for file in files))
        stored = [tallies.unpacked(file.read_bytes()) for file in files]
    rates_hz = {float(grid.split()[-2]) for grid in grids}  # with several, a second is no one number of frames
    cuts = protocol.cuts(rates_hz.pop() if len(rates_hz) == 1 else 0)
    return tallies.tabled(stored, cuts, paired=protocol.name != "generation") | {
        "split": ", ".join(drives[:4]) + f" and {len(drives) - 4} more" * (len(drives) > 4),
        "trained_on": [label for label in drives if label in model.trained_on],
        "scans": len(windows) * len(protocol.targets),
        "windows": len(windows),
        "sensors": grids,
        "frames": protocol.targets,
        **plan,
    }

"""The output folder."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

import numpy as np

from lidarverse_data import folders
from lidarverse_data.clouds import CloudFormat, write_cloud
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.scan import Scan

FORMAT_VERSION = 1
POINT_FIELDS = ("row", "column", "time_s", "measured")
_FILES = (
    *(f"scans/[0-9]*.{suffix}" for suffix in get_args(CloudFormat)),
    "fields/[0-9]*.npz",
    *("poses.txt", "motion.txt", "times.txt", "sensor.json", "scene.json", "graph.json", "run.json", "preview.gif"),
)


def _write_json(file: Path, content: dict[str, Any], indent: int | None = None) -> None:
    folders.write_whole(file, f"{json.dumps(content, indent=indent, ensure_ascii=False)}\n".encode())


def check_target(folder: Path, drive: Drive, cloud_format: CloudFormat) -> None:
    """Refuse a folder that holds anything but the output, whole or not, of this very simulation."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((folder / "run.json").read_bytes())
        same = {"simulation": drive.run, "frames": list(drive.frames), "scan_format": cloud_format}
        if drive.run and all(earlier[key] == value for key, value in same.items()):
            return
    folders.require_empty(folder)


def _write_description(folder: Path, drive: Drive) -> None:
    for name, poses in ("poses", drive.poses), ("motion", drive.motion):
        if poses is not None:
            np.savetxt(folder / f"{name}.txt", poses[:, :3].reshape(-1, 12), "%.17g")
    np.savetxt(folder / "times.txt", drive.clock_s(), "%.9f")
    if drive.sensor is not None:
        _write_json(folder / "sensor.json", drive.sensor.to_json())
    if "graph" in drive.run:
        _write_json(folder / "graph.json", drive.run["graph"], indent=1)
    boxes = drive.boxes and {
        str(frame): boxes.to_json() for frame, boxes in zip(drive.frames, drive.boxes, strict=True)
    }
    _write_json(
        folder / "scene.json",
        {"format_version": FORMAT_VERSION, "boxes": boxes, "map": drive.map and drive.map.to_json()},
    )


def write_folder(
    drive: Drive,
    scans: Iterable[Scan],
    folder: Path,
    *,
    cloud_format: CloudFormat = "bin",
    overwrite: bool = False,
    finish: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Write each scan as it comes. Earlier output is replaced only once `finish` has run on the whole new one."""
    if cloud_format not in get_args(CloudFormat):
        raise InputError(f"No scan format {cloud_format!r}; expected one of {', '.join(get_args(CloudFormat))}.")
    if folder.resolve() == Path(drive.source).resolve():
        raise InputError(f"{folder} is the drive that is being read; expected another folder to write into.")
    run = {
        "format_version": FORMAT_VERSION,
        "complete": False,
        "simulation": dict(drive.run),
        "scan_format": cloud_format,
        "motion_compensated": None if drive.compensated is None else drive.compensated or drive.pose_phase is None,
        "pose_phase": drive.pose_phase,
        "intensity_scale": drive.intensity_scale,
        "notes": drive.notes,
    }
    start, has_intensity = time.perf_counter(), False
    with folders.sole_writer(folder), contextlib.ExitStack() as staged:
        if not overwrite:
            check_target(folder, drive, cloud_format)
        target = staged.enter_context(folders.replacing(folder, _FILES)) if folders.contents(folder) else folder
        for number, (frame, scan) in enumerate(zip(drive.frames, scans, strict=True)):
            if number == 0:  # a run that fails before its first scan leaves nothing behind
                (target / "scans").mkdir(parents=True)
                (target / "fields").mkdir()
                _write_json(target / "run.json", run | {"frames": drive.frames}, indent=1)
                _write_description(target, drive)
            if fields := {name: field for name in POINT_FIELDS if (field := getattr(scan, name)) is not None}:
                np.savez(target / "fields" / f"{frame:06d}.npz", **fields)
            write_cloud(target / "scans" / f"{frame:06d}.{cloud_format}", scan)
            has_intensity |= scan.intensity is not None
        timing = {"seconds": round(time.perf_counter() - start, 3)}
        done = {"complete": True, "has_intensity": has_intensity, "timing": timing, "frames": drive.frames}
        _write_json(target / "run.json", run | done, indent=1)
        finish(target)

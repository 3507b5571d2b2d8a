"""What a drive holds, and how well its sensor and its poses explain its scans."""

import dataclasses
from typing import Any

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.calibration import calibrated
from lidarverse_data.calibration.beams import thinned
from lidarverse_data.compensation import as_measured, as_recorded
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import in_range, look_up
from lidarverse_data.icp import search_tree
from lidarverse_data.poses import Pose, dot, invert, transform

_SAMPLES = 3
_PROJECTION = ("points", "lost_out_of_range", "lost_outside_fan", "lost_sharing_a_pixel", "round_trip_cm", "empty_rows")
_ALIGNMENT = ("alignment_cm", "alignment_without_poses_cm")


def _gaps_cm(points_m: np.ndarray, others_m: np.ndarray) -> np.ndarray:
    return 100 * search_tree(others_m).query(thinned(points_m, 10_000))[0]


def _median(values: list[np.ndarray]) -> float | None:
    joined = np.concatenate([np.zeros(0), *values])
    return round(float(np.median(joined)), 2) if np.isfinite(joined).any() else None


def _projection(drive: Drive) -> dict[str, Any]:
    assert drive.sensor is not None
    sensor, measured = drive.sensor, list(as_measured(drive).scans())
    gridded, pixel = (
        [scan.on_grid(sensor) for scan in measured],
        look_up(sensor, np.concatenate([s.points_m for s in measured])),
    )
    total, reached = max(len(pixel.row), 1), in_range(sensor, pixel.range_m)
    lost = np.sum(~reached), np.sum(reached & ~pixel.in_fan), np.sum(reached & pixel.in_fan) - sum(map(len, gridded))
    pairs = zip((as_recorded(drive, scan, i) for i, scan in enumerate(gridded)), drive.scans(), strict=True)
    figures = (
        len(pixel.row) // len(drive),
        *(round(float(count / total), 4) for count in lost),
        _median([_gaps_cm(back.points_m, original.points_m) for back, original in pairs]),
        sensor.rows - len(np.unique(pixel.row[reached & pixel.in_fan])),
    )
    return dict(zip(_PROJECTION, figures, strict=True))


def _alignment(drive: Drive, positions: list[int]) -> dict[str, Any]:
    """Rings on flat ground match wherever the sensor stands, so only what rises above it counts."""
    with_poses, without = [], []
    for position in positions:
        first_m, second_m = (scan.points_m for scan in drive[position : position + 2].scans())
        second_m = second_m[dot(second_m, second_m) > 3.0**2]
        if len(first_m) and len(second_m):
            raised_m = second_m[second_m[:, 2] > np.quantile(second_m[:, 2], 0.1) + 0.5]
            step: Pose = invert(drive.path()[0][position]) @ drive.path()[0][position + 1]
            with_poses.append(_gaps_cm(transform(step, raised_m), first_m))
            without.append(_gaps_cm(raised_m, first_m))
    return dict(zip(_ALIGNMENT, map(_median, (with_poses, without)), strict=True))


def _spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int)).tolist()


def summarise(drive: Drive) -> dict[str, Any]:
    """A few scans are read. What is unknown is `None`, and points that fit no sensor get a `diagnosis`."""
    known, diagnosis, figures = drive, None, dict.fromkeys((*_PROJECTION, *_ALIGNMENT))
    if drive.has_scans:
        list(drive[_spread(len(drive))].scans())  # a damaged file is an error, and no diagnosis
        try:
            known = calibrated(drive)
            sample = known[_spread(len(drive))]
            if known.compensated and known.motion is None:  # only a lone scan's motion is found from its rings
                sample = calibrated(dataclasses.replace(drive[0], compensated=None))
            figures |= _projection(sample)
        except InputError as error:
            diagnosis = str(error)
        if drive.poses is not None:
            figures |= _alignment(known, _spread(len(drive) - 1))
    sensor, compensated = known.sensor, known.compensated
    return {
        "format": drive.format,
        "frames": len(drive),
        "scans": len(drive) * drive.has_scans,
        "first_frame": drive.frames[0],
        "last_frame": drive.frames[-1],
        "gaps": len(drive.runs()) - 1,
        "sensor": sensor and sensor.name,
        "beams": sensor and sensor.rows,
        "columns": sensor and sensor.columns,
        "rate_hz": sensor and sensor.rate_hz,
        "forward_deg": sensor and sensor.forward_deg,
        "motion_compensated": None if compensated is None else compensated or known.pose_phase is None,
        "intensity_scale": known.intensity_scale,
        "path_m": None if drive.poses is None else round(trajectory.path_length_m(drive.poses), 3),
        "boxes": sum(map(len, drive.boxes or ())),
        "map_lines": len(drive.map.kinds) if drive.map else 0,
        **figures,
        "diagnosis": diagnosis,
        "notes": list(known.notes),
    }

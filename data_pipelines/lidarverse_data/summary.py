"""What a drive holds, in a few figures."""

import contextlib
from typing import Any

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.identify import sensor_of
from lidarverse_data.trajectory import path_length_m


def summarise(drive: Drive) -> dict[str, Any]:
    """Only the first scan is read. What is unknown is `None`."""
    points, sensor = len(drive.scan(drive.frames[0])), None
    with contextlib.suppress(InputError):
        sensor = sensor_of(drive)
    return {
        "format": drive.format,
        "frames": len(drive),
        "first_frame": drive.frames[0],
        "last_frame": drive.frames[-1],
        "first_scan_points": points,
        "sensor": sensor and sensor.name,
        "beams": sensor and sensor.rows,
        "motion_compensated": drive.pose_phase is None,
        "path_m": None if drive.poses is None else round(path_length_m(drive.poses), 3),
        "boxes": sum(map(len, drive.boxes or ())),
        "map_lines": len(drive.map.kinds) if drive.map else 0,
    }

"""A drive through its sensor's range image and back."""

import dataclasses

from lidarverse_data.calibration import calibrated
from lidarverse_data.compensation import as_measured, as_recorded
from lidarverse_data.drive import Drive
from lidarverse_data.odometry import with_estimated_poses
from lidarverse_data.selection import Selection
from lidarverse_data.sensor import Sensor, load_sensor


def converted(drive: Drive, frames: Selection | None = None, sensor: Sensor | str | None = None) -> Drive:
    """Scans are converted as they are read. Poses that the drive lacks are estimated first."""
    wanted, named = drive if frames is None else drive.select(frames), None if sensor is None else load_sensor(sensor)
    spanned = [frame for frame in drive.frames if wanted.frames[0] <= frame <= wanted.frames[-1]]
    if not drive.has_scans:
        drive.scan(wanted.frames[0])  # says so
    posed = with_estimated_poses(drive.select(spanned)) if drive.poses is None else drive
    known = calibrated(posed, wanted.frames, named).select(wanted.frames)
    assert known.sensor is not None
    grid = named.mounted_like(known.sensor) if named else known.sensor
    grid = dataclasses.replace(grid, rate_hz=known.sensor.rate_hz)
    made = as_measured(known).with_scans(lambda scan, position: as_recorded(known, scan.on_grid(grid), position))
    return dataclasses.replace(known, scan=made.scan, sensor=grid, run={})

"""From a drive and a selection to the frames that a task simulates, and their poses."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.actions import Actions
from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.ground import on_ground
from lidarverse_data.odometry import with_estimated_poses
from lidarverse_data.poses import invert
from lidarverse_data.scene import NO_BOXES
from lidarverse_data.selection import Selection, frame_numbers
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.trajectory import Poses

MAX_SHIFT_M = 100.0


def with_moving_tracks(drive: Drive, also: Iterable[str] = ()) -> Drive:
    """A track counts as moving throughout if it moves in any of these frames, or is named."""
    if drive.boxes is None:
        return drive
    moving = {track for boxes in drive.boxes for track in itertools.compress(boxes.track, boxes.moving)} | set(also)
    flagged = (
        dataclasses.replace(b, moving=np.array([track in moving for track in b.track], bool)) for b in drive.boxes
    )
    return dataclasses.replace(drive, boxes=tuple(flagged))


def understood(
    drive: Drive, observed: Selection, path_from: Selection, poses: Poses | None, sensor: Sensor | str | None
) -> tuple[Drive, Poses | None]:
    """The drive with its poses and its sensor known, and given poses for that sensor. It reads only the named scans."""
    posed = with_estimated_poses(drive, path_from)
    known = calibrated(posed, observed, None if sensor is None else load_sensor(sensor))
    known = dataclasses.replace(known, times_s=known.clock_s())  # so that its parts share a clock
    if poses is None or known.poses is posed.poses:
        return known, poses
    return known, trajectory.checked_poses(poses, "the given poses") @ invert(posed.path()[0][0]) @ known.path()[0][0]


def spanned(drive: Drive, *selections: Selection) -> list[int]:
    frames = [frame for selection in selections for frame in frame_numbers(selection)]
    first, last = min(frames), max(frames)
    return [frame for frame in drive.frames if first <= frame <= last] or frames


def route_of(drive: Drive, wanted: tuple[int, ...], poses: Poses | None, start: int) -> Drive:
    """The frames to simulate. A model runs at the drive's rate, so from `start` on it skips none of the drive's."""
    recorded, _ = drive.path()
    if poses is None:
        drive.select(wanted)  # names any frame that is missing
        return drive.select([frame for frame in drive.frames if start <= frame <= wanted[-1]])
    given = trajectory.checked_poses(poses, "the given poses")
    if (gap_m := np.linalg.norm(recorded[:, :3, 3] - given[0, :3, 3], axis=1).min()) > MAX_SHIFT_M:
        raise InputError(
            f"The given poses start {gap_m:.0f} m from the drive's path; expected at most {MAX_SHIFT_M:g} m. "
            "Give them in the world frame of the drive's own poses."
        )
    if len(given) != len(wanted):
        if len(given) != len(drive):
            raise InputError(
                f"Got {len(given)} poses; expected {len(wanted)}, one for each selected frame, "
                f"or {len(drive)}, one for each of the drive's."
            )
        return route_of(dataclasses.replace(drive, poses=given, motion=None), wanted, None, start)

    lead = [i for i, frame in enumerate(drive.frames) if start <= frame < wanted[0]]
    frames = (*(drive.frames[i] for i in lead), *wanted)
    logged_s = drive.clock_s()
    inside = np.clip(frames, drive.frames[0], drive.frames[-1])
    times_s = np.interp(inside, drive.frames, logged_s) + (frames - inside) * drive.period_s
    boxes = drive.boxes and dict(zip(drive.frames, drive.boxes, strict=True))
    return dataclasses.replace(
        drive,
        frames=frames,
        poses=np.concatenate([recorded[lead], given]),
        motion=None,
        times_s=times_s,
        boxes=tuple(boxes.get(frame, NO_BOXES) for frame in frames) if boxes else None,
    )


def last_run(drive: Drive, sources: Drive, before: int) -> list[int]:
    """The unbroken run of observed frames that ends just before a frame."""
    stop, observed = bisect.bisect_left(drive.frames, before), set(sources.frames)
    start = max((run.start for run in drive.runs() if run.start < stop), default=0)
    return sorted(itertools.takewhile(observed.__contains__, reversed(drive.frames[start:stop])))


def steered(observed: Drive, actions: Actions, count: int) -> Poses:
    if len(actions) not in (1, count):
        raise InputError(
            f"Got {len(actions)} actions; expected {count}, one for each frame after the observed ones, or one for all."
        )
    sensor, (speed_mps, steering_rad) = sensor_of(observed), np.broadcast_to(actions.table, (count, 2)).T
    ground = on_ground(observed.scan(observed.frames[-1]).points_m, yaw_rad=np.deg2rad(sensor.forward_deg))
    each = dataclasses.replace(actions, speed_mps=speed_mps, steering_rad=steering_rad)
    return each.poses(observed.path()[0][-1], observed.period_s, ground)

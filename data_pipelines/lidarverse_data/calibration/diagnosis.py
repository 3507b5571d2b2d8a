"""Why points lie on no spinning sensor's beams."""

import numpy as np

from lidarverse_data.calibration import order
from lidarverse_data.calibration.beams import beams_of, thinned
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.poses import invert, transform
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor


class Misfit(InputError):
    """The points lie on no sensor's beams, but could be projected on some all the same."""


def nearest_m(scan: Scan) -> float:
    return float(np.quantile(np.linalg.norm(scan.points_m, axis=1), 0.05))


def require_own_frame(drive: Drive, position: int, scan: Scan) -> None:
    what, pose = (
        f"Frame {drive.frames[position]} of {drive.source}",
        None if drive.poses is None else drive.poses[position],
    )
    points_m = thinned(scan.points_m, 20_000).astype(np.float64)
    in_world = (here_m := nearest_m(scan)) > Sensor.max_range_m
    if pose is not None and not in_world and np.abs(pose - np.eye(4)).max() > 0.02:
        local_m = transform(invert(pose), points_m)
        in_world = np.quantile(np.linalg.norm(local_m, axis=1), 0.5) < here_m or beams_of(local_m, None) is not None
    if in_world:
        raise InputError(
            f"{what} seems to be in the world frame, or not in metres; expected points in the sensor's own frame. "
            "Move each scan by the inverse of its pose."
        )


def diagnosis(drive: Drive, position: int, scan: Scan) -> Misfit:
    x, y, z = scan.points_m.T
    seen_deg = 10 * np.sum(np.histogram(np.arctan2(y, x), 36, (-np.pi, np.pi))[0] > len(x) / 1000)
    near = np.hypot(x, y) < 15
    ground_m = np.quantile(z[near], 0.1) if near.any() else -np.inf
    if seen_deg <= 180:
        cause = f"It covers only {seen_deg} degrees, as a solid-state unit does; only spinning sensors are supported."
    elif ground_m > -0.6 and np.median(z) > ground_m:
        cause = (
            f"The ground is at z = {ground_m:.1f} m, so it seems to be in the vehicle's frame. Move it by the "
            "inverse of the extrinsic, or keep the ring field, from which that can be fitted."
        )
    else:
        causes = ["a wrong extrinsic that tilts or shifts it", "several sensors merged"]
        causes += ["motion compensation, which cannot be undone without poses"] * (drive.poses is None)
        ringless = " Keeping the ring field helps." * (order.rings(scan) is None)
        cause = f"Look for {', or '.join(causes)}.{ringless} To use it as it is, name a sensor with --sensor."
    what = f"Frame {drive.frames[position]} of {drive.source}"
    return Misfit(f"{what} does not lie on the beams of a spinning sensor at its origin. {cause}")

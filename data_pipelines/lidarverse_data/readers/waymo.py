"""What Waymo's two layouts share: TOP's calibration, its range images, and labels in the vehicle's frame."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lidarverse_data import trajectory
from lidarverse_data.clouds import require_points
from lidarverse_data.drive import Drive, no_scans
from lidarverse_data.errors import reading
from lidarverse_data.poses import Pose, from_euler, invert, transform
from lidarverse_data.readers.files import Source
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Map
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.tracks import boxes_from_rows
from lidarverse_data.trajectory import Poses

TOP = 1
Images = tuple[Float[np.ndarray, "h w 4"], Float[np.ndarray, "h w 6"] | None]  # returns, and the pose of each
Label = tuple[int, str, int, Sequence[float]]  # the frame, the track, the type, and x, y, z, length, width, height, yaw

_TYPES = {1: "vehicle", 2: "pedestrian", 3: "sign", 4: "cyclist"}
_BEAMS = 64


class Calibration(NamedTuple):
    sensor: Sensor
    vehicle_from_sensor: Pose


def calibration(extrinsic: Any, inclinations_rad: Any, limits_rad: Sequence[float]) -> Calibration:
    """Columns are counted from the vehicle's rear, so TOP's frame is turned to face forward."""
    (mount,) = trajectory.checked_poses([np.reshape(extrinsic, (4, 4))], "TOP's extrinsic")
    if inclinations_rad is None or not len(inclinations_rad):
        inclinations_rad = np.interp(np.arange(_BEAMS) + 0.5, (0, _BEAMS), limits_rad)
    sensor = Sensor("waymo_top", tuple(np.rad2deg(inclinations_rad)[::-1].tolist()))
    return Calibration(sensor, mount @ from_euler(np.zeros(3), -np.arctan2(mount[1, 0], mount[0, 0])))


def _scan(images: Images, top: Calibration, world_from_vehicle: Pose) -> Scan:
    """First returns, compensated to the frame's pose by the pose that each pixel has."""
    (returns, pixel_poses), columns = images, images[0].shape[1]
    require_points("A range image", returns[..., 0].size)
    native = dataclasses.replace(top.sensor, columns=columns, first_azimuth_deg=180 - 180 / columns)
    seen = (returns[..., 0] > 0) & (returns[..., 0] < np.inf)
    scan = Scan.from_range_image(native, np.where(seen, returns[..., 0], 0), measured=True)
    points_m = scan.points_m
    if pixel_poses is not None:
        roll, pitch, yaw, *position_m = pixel_poses[seen].T
        near_m = (np.transpose(position_m) - world_from_vehicle[:3, 3]).astype(np.float32)
        moved_m = transform(from_euler(near_m, yaw, pitch, roll), transform(top.vehicle_from_sensor, points_m))
        turned = world_from_vehicle.copy()
        turned[:3, 3] = 0
        points_m = transform(invert(turned @ top.vehicle_from_sensor), moved_m).astype(np.float32)
    return dataclasses.replace(scan, points_m=points_m, intensity=returns[..., 1][seen], measured=None).returns()


def drive(
    source: Source,
    stamps_us: Any,
    world_from_vehicle: Poses,
    top: Calibration | None,
    images: Callable[[int], Images] | None,
    labels: list[Label] | None,
    vector_map: Map | None = None,
    map_offsets_m: Any = 0.0,
) -> Drive:
    """A frame's stamp is the start of its sweep, and its pose holds in the middle."""
    source.choice(["top"])
    notes = () if top else ("There is no calibration, so the sensor is taken to be where it usually is.",)
    top = top or Calibration(load_sensor("waymo_top"), from_euler(np.array([1.43, 0, 2.184]), 0.0))
    vehicle, times_s = trajectory.checked_poses(world_from_vehicle, source), np.asarray(stamps_us) / 1e6 + 0.05
    on_map = vehicle.copy()
    on_map[:, :3, 3] += map_offsets_m

    def scan(frame: int) -> Scan:
        assert images is not None
        with reading(f"Frame {frame} of {source}", "TOP's range image"), np.errstate(all="ignore"):
            return _scan(images(frame), top, vehicle[frame])

    def box(frame: int, track: str, kind: int, values: Sequence[float]) -> tuple[Any, ...]:
        pose = on_map[frame] @ from_euler(np.array(values[:3]), values[6])
        return frame, track, _TYPES.get(kind, "unknown"), pose, values[3:6]

    return Drive(
        tuple(range(len(vehicle))),
        scan if images else no_scans(str(source)),
        trajectory.checked_poses(on_map @ top.vehicle_from_sensor, source),
        times_s,
        top.sensor,
        None if labels is None else boxes_from_rows(times_s, [box(*label) for label in labels]),
        vector_map,
        pose_phase=0.5,
        motion=trajectory.sweep_motion(vehicle @ top.vehicle_from_sensor, times_s, 0.1, 0.5),
        compensated=True,
        intensity_scale=1.0,
        has_scans=images is not None,
        format=source.reader,
        source=str(source),
        notes=notes,
    )

"""The public names, which `lidarverse_jax` hands out on first use."""

import os

from lidarverse_data.calibration import calibrated as calibrated
from lidarverse_data.clouds import CloudFormat
from lidarverse_data.drive import Drive as Drive
from lidarverse_data.errors import InputError as InputError
from lidarverse_data.odometry import with_estimated_poses as with_estimated_poses
from lidarverse_data.readers import read_drive as read_drive
from lidarverse_data.scan import Scan as Scan
from lidarverse_data.scene import Boxes as Boxes
from lidarverse_data.scene import Map as Map
from lidarverse_data.selection import Selection
from lidarverse_data.sensor import Sensor as Sensor
from lidarverse_data.sensor import load_sensor as load_sensor
from lidarverse_data.tables import read_poses as read_poses
from lidarverse_data.trajectory import Poses
from lidarverse_jax.compiling import use_compilation_cache as use_compilation_cache
from lidarverse_jax.simulation import tasks
from lidarverse_jax.simulation.course import Controls as Controls
from lidarverse_jax.simulation.simulator import Simulator as Simulator
from lidarverse_jax.simulation.streams import Streams as Streams
from lidarverse_jax.streets.drives import procedural_drive as procedural_drive
from lidarverse_jax.viz.preview import write_with_preview
from lidarverse_jax.weights.loading import import_model as import_model
from lidarverse_jax.weights.loading import load as load
from lidarverse_jax.weights.package import Model as Model


def generate(
    model: Model,
    scene: Drive | None = None,
    *,
    frames: Selection,
    seed: int = 0,
    sensor: Sensor | str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
) -> Drive:
    """A new world along a scene's map, boxes and path. The default scene is the procedural street of `seed`."""
    return tasks.generation(
        model.with_options(steps=steps, guidance=guidance), scene, frames, tasks.Options(seed, sensor)
    ).run()


def forecast(
    model: Model,
    drive: Drive,
    *,
    observed: Selection,
    frames: Selection,
    poses: Poses | None = None,
    seed: int = 0,
    sensor: Sensor | str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    fuse: bool = True,
) -> Drive:
    """The scans that follow the observed ones, at the drive's poses or at given ones.

    It reads no other scan and no future box. With `fuse`, rays that the observed scans cover keep the measurement.
    """
    model = model.with_options(steps=steps, guidance=guidance)
    return tasks.forecasting(model, drive, observed, frames, poses, tasks.Options(seed, sensor, fuse)).run()


def resimulate(
    model: Model,
    drive: Drive,
    *,
    observed: Selection,
    frames: Selection,
    poses: Poses | None = None,
    shift_left_m: float = 0.0,
    seed: int = 0,
    sensor: Sensor | str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    fuse: bool = True,
) -> Drive:
    """The recorded scene from another path or sensor. It uses the boxes, and reads no scan but the observed ones."""
    model = model.with_options(steps=steps, guidance=guidance)
    return tasks.resimulation(
        model, drive, observed, frames, poses, shift_left_m, tasks.Options(seed, sensor, fuse)
    ).run()


def write_drive(
    drive: Drive, out: str | os.PathLike[str], *, format: CloudFormat = "bin", overwrite: bool = False
) -> None:
    """Write an output folder, which `read_drive` opens again. A folder that holds something else is refused."""
    write_with_preview(drive, drive.scans(), out, cloud_format=format, overwrite=overwrite)

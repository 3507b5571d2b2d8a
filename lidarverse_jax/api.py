"""The public names, which `lidarverse_jax` hands out on first use."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from lidarverse_data.actions import Actions as Actions
from lidarverse_data.calibration import calibrated as calibrated
from lidarverse_data.clouds import CloudFormat
from lidarverse_data.drive import Drive as Drive
from lidarverse_data.edits import Changes, Insert
from lidarverse_data.errors import InputError as InputError
from lidarverse_data.odometry import with_estimated_poses as with_estimated_poses
from lidarverse_data.readers import read_drive as read_drive
from lidarverse_data.scan import Scan as Scan
from lidarverse_data.scene import Boxes as Boxes
from lidarverse_data.scene import Map as Map
from lidarverse_data.selection import Selection
from lidarverse_data.sensor import Sensor as Sensor
from lidarverse_data.sensor import load_sensor as load_sensor
from lidarverse_data.tables import read_actions as read_actions
from lidarverse_data.tables import read_poses as read_poses
from lidarverse_data.trajectory import Poses
from lidarverse_jax.compiling import use_compilation_cache as use_compilation_cache
from lidarverse_jax.language.captions import Text
from lidarverse_jax.language.graphs import SceneGraph as SceneGraph
from lidarverse_jax.language.graphs import read_graph as read_graph
from lidarverse_jax.language.motion import motion_prompt as motion_prompt
from lidarverse_jax.language.prompts import parse_prompt as parse_prompt
from lidarverse_jax.simulation import tasks
from lidarverse_jax.simulation.course import Controls as Controls
from lidarverse_jax.simulation.editing import editing
from lidarverse_jax.simulation.simulator import Simulator as Simulator
from lidarverse_jax.simulation.streams import Streams as Streams
from lidarverse_jax.streets.drives import procedural_drive as procedural_drive
from lidarverse_jax.viz.preview import write_with_preview
from lidarverse_jax.viz.viewing import view as view
from lidarverse_jax.weights.loading import import_model as import_model
from lidarverse_jax.weights.loading import load as load
from lidarverse_jax.weights.package import Model as Model


def generate(
    model: Model,
    scene: Drive | None = None,
    *,
    frames: Selection,
    prompt: str | SceneGraph | None = None,
    seed: int = 0,
    sensor: Sensor | str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    text: Text | None = None,
) -> Drive:
    """A new world along a scene's map, boxes and path. The default scene is the procedural street of `seed`.

    A `prompt` stands for the scene: the shipped layout model makes one of it, unless the model has its own. `text` is a
    caption, or its embeddings.
    """
    model, options = model.with_options(steps=steps, guidance=guidance), tasks.Options(seed, sensor, text=text)
    if prompt is None:
        return tasks.generation(model, scene, frames, options).run()
    if scene is not None:
        raise InputError("Got both a scene and a prompt; expected at most one. For a caption alone, pass text.")
    return tasks.prompted(model, prompt, frames, options).run()


def forecast(
    model: Model,
    drive: Drive,
    *,
    observed: Selection,
    frames: Selection,
    poses: Poses | None = None,
    actions: Actions | None = None,
    seed: int = 0,
    sensor: Sensor | str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    text: Text | None = None,
    fuse: bool = True,
) -> Drive:
    """The scans that follow the observed ones, at the drive's poses, at given ones, or where actions lead.

    It reads no other scan and no future box. With `fuse`, rays that the observed scans cover keep the measurement.
    """
    model = model.with_options(steps=steps, guidance=guidance)
    return tasks.forecasting(
        model, drive, observed, frames, poses, tasks.Options(seed, sensor, fuse, text), actions
    ).run()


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
    text: Text | None = None,
    fuse: bool = True,
) -> Drive:
    """The recorded scene from another path or sensor. It uses the boxes, and reads no scan but the observed ones."""
    model = model.with_options(steps=steps, guidance=guidance)
    return tasks.resimulation(
        model, drive, observed, frames, poses, shift_left_m, tasks.Options(seed, sensor, fuse, text)
    ).run()


def edit(
    model: Model,
    drive: Drive,
    *,
    frames: Selection,
    insert: Sequence[Insert] = (),
    remove: Sequence[str] = (),
    move: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    fuse: bool = True,
) -> Drive:
    """A recorded drive with objects changed, and every other point as it was. Places are in the first scan's frame.

    Args:
        insert: for each object, its class, x and y in metres, and yaw in degrees.
        remove: tracks.
        move: for each track, metres along x and y.
        fuse: what an object hid is taken from nearby scans, where they saw it.
    """
    plan, scans = editing(model, drive, frames, Changes(insert, remove, move or {}), tasks.Options(seed, fuse=fuse))
    return dataclasses.replace(plan, scan=dict(zip(plan.frames, scans, strict=True)).__getitem__)


def write_drive(
    drive: Drive, out: str | os.PathLike[str], *, format: CloudFormat = "bin", overwrite: bool = False
) -> None:
    """Write an output folder, which `read_drive` opens again. A folder that holds something else is refused."""
    write_with_preview(drive, drive.scans(), out, cloud_format=format, overwrite=overwrite)

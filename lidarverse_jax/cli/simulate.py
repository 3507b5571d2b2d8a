"""The verbs that run a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lidarverse_jax as lv
from lidarverse_jax.cli import options, output

_DEMO_STREET = 7


def _load(model: str, **settings: Any) -> Any:
    lv.use_compilation_cache()
    return lv.load(model).with_options(**settings)


def generate(
    frames: options.Frames,
    out: options.Out,
    scene: Annotated[Path | None, Option(metavar="PATH", help="A drive; by default a procedural street.")] = None,
    model: options.ModelName = "mini",
    seed: options.Seed = 0,
    sensor: options.SensorName = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    kv_frames: options.KvFrames = None,
    precision: options.Precision = None,
    cloud_format: options.Format = "bin",
    no_fuse: options.NoFuse = False,
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a new world along a scene's map, boxes and path."""
    from lidarverse_jax.simulation.tasks import Options, generation

    given = lv.read_drive(scene, drive, topic) if scene else None
    loaded = _load(model, steps=steps, guidance=guidance, kv_frames=kv_frames, precision=precision)
    rollout = generation(loaded, given, frames, Options(seed, sensor, not no_fuse))
    output.write(rollout.plan, rollout.scans(), out, cloud_format, overwrite)


def forecast(
    path: options.DrivePath,
    observed: options.Observed,
    frames: options.Frames,
    out: options.Out,
    poses: options.PosesFile = None,
    model: options.ModelName = "mini",
    seed: options.Seed = 0,
    sensor: options.SensorName = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    kv_frames: options.KvFrames = None,
    precision: options.Precision = None,
    cloud_format: options.Format = "bin",
    no_fuse: options.NoFuse = False,
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make the scans that follow the observed ones."""
    from lidarverse_jax.simulation.tasks import Options, forecasting

    log, route = lv.read_drive(path, drive, topic), lv.read_poses(poses) if poses else None
    loaded = _load(model, steps=steps, guidance=guidance, kv_frames=kv_frames, precision=precision)
    rollout = forecasting(loaded, log, observed, frames, route, Options(seed, sensor, not no_fuse))
    output.write(rollout.plan, rollout.scans(), out, cloud_format, overwrite)


def resimulate(
    path: options.DrivePath,
    observed: options.Observed,
    frames: options.Frames,
    out: options.Out,
    shift_left: Annotated[float, Option(metavar="M", help="Move the path this far to the vehicle's left.")] = 0.0,
    poses: options.PosesFile = None,
    model: options.ModelName = "mini",
    seed: options.Seed = 0,
    sensor: options.SensorName = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    kv_frames: options.KvFrames = None,
    precision: options.Precision = None,
    cloud_format: options.Format = "bin",
    no_fuse: options.NoFuse = False,
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Scan the recorded scene from another path or with another sensor."""
    from lidarverse_jax.simulation.tasks import Options, resimulation

    log, route = lv.read_drive(path, drive, topic), lv.read_poses(poses) if poses else None
    loaded = _load(model, steps=steps, guidance=guidance, kv_frames=kv_frames, precision=precision)
    rollout = resimulation(loaded, log, observed, frames, route, shift_left, Options(seed, sensor, not no_fuse))
    output.write(rollout.plan, rollout.scans(), out, cloud_format, overwrite)


def demo(out: options.Out = Path("demo"), seed: options.Seed = 0, overwrite: options.Overwrite = False) -> None:
    """Generate, forecast and resimulate a procedural street with mini, offline."""
    from lidarverse_data.writer import check_target
    from lidarverse_jax.simulation import tasks

    model, street = _load("mini"), lv.procedural_drive(_DEMO_STREET, 41)
    rollouts = {
        "generate": tasks.generation(model, street, "0:41", tasks.Options(seed)),
        "forecast": tasks.forecasting(model, street, "0:9", "9:29", None, tasks.Options(seed)),
        "resimulate": tasks.resimulation(model, street, "0,4,9,14,19", "0:20", None, 1.5, tasks.Options(seed)),
    }
    if not overwrite:
        for name, rollout in rollouts.items():
            check_target(out / name, rollout.plan, "bin")
    for name, rollout in rollouts.items():
        output.write(rollout.plan, rollout.scans(), out / name, "bin", overwrite)

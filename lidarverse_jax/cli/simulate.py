"""The verbs that run a model."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

import lidarverse_jax as lv
from lidarverse_data.errors import InputError, reading
from lidarverse_jax.cli import options, output
from lidarverse_jax.cli.options import Sampling, grouped

_DEMO_STREET = 7


class Run(NamedTuple):
    """What every simulating verb takes, besides its model."""

    seed: options.Seed = 0
    sensor: options.SensorName = None
    caption: Annotated[str | None, Option(metavar="TEXT", help="Free text for the model, such as 'dense fog'.")] = None
    embeddings: Annotated[Path | None, Option(metavar="FILE", help="A caption's embeddings instead, as .npy.")] = None
    motion_prompt: Annotated[bool, Option("--motion-prompt", help="Also tell the model its motion in words.")] = False
    no_fuse: options.NoFuse = False
    cloud_format: options.Format = "bin"
    drive: options.DriveName = None
    topic: options.Topic = None
    overwrite: options.Overwrite = False

    def read(self, path: Path) -> Any:
        return lv.read_drive(path, self.drive, self.topic)

    def task_options(self) -> Any:
        import numpy as np

        from lidarverse_jax.simulation.tasks import Options

        if self.caption is not None and self.embeddings:
            raise InputError("Got both --caption and --embeddings; expected at most one of the two.")
        with reading(self.embeddings, "an array of embeddings from numpy.save"):
            text = np.asarray(np.load(self.embeddings), np.float32) if self.embeddings else self.caption
        return Options(self.seed, self.sensor, not self.no_fuse, text, self.motion_prompt)

    def write(self, rollout: Any, out: Path) -> None:
        output.write(rollout.plan, rollout.scans(), out, self.cloud_format, self.overwrite)


@grouped
def generate(
    out: options.Out,
    frames: options.Frames = "30",
    scene: Annotated[Path | None, Option(metavar="PATH", help="A drive; by default a procedural street.")] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Or a scene in words: 'a truck ahead, rain'.")] = None,
    graph: Annotated[Path | None, Option(metavar="FILE", help="Or a scene graph, as JSON.")] = None,
    sampling: Sampling = Sampling(),
    run: Run = Run(),
) -> None:
    """Make a new world along a scene's map, boxes and path, or from words."""
    from lidarverse_jax.simulation import tasks

    if sum(source is not None for source in (scene, prompt, graph)) > 1:
        raise InputError("Got more than one of --scene, --prompt and --graph; expected at most one.")
    if (words := lv.read_graph(graph) if graph else prompt) is not None:
        run.write(tasks.prompted(sampling.load(), words, frames, run.task_options()), out)
    else:
        given = run.read(scene) if scene else None
        run.write(tasks.generation(sampling.load(), given, frames, run.task_options()), out)


@grouped
def forecast(
    path: options.DrivePath,
    observed: options.Observed,
    frames: options.Frames,
    out: options.Out,
    poses: options.PosesFile = None,
    actions: Annotated[
        Path | None, Option(metavar="FILE", help="Or speed (m/s) and steering (degrees left), for each frame or all.")
    ] = None,
    sampling: Sampling = Sampling(),
    run: Run = Run(),
) -> None:
    """Make the scans that follow the observed ones."""
    from lidarverse_jax.simulation.tasks import forecasting

    log, route = run.read(path), lv.read_poses(poses) if poses else None
    steered = lv.read_actions(actions) if actions else None
    run.write(forecasting(sampling.load(), log, observed, frames, route, run.task_options(), steered), out)


@grouped
def resimulate(
    path: options.DrivePath,
    observed: options.Observed,
    frames: options.Frames,
    out: options.Out,
    shift_left: Annotated[float, Option(metavar="M", help="Move the path this far to the vehicle's left.")] = 0.0,
    poses: options.PosesFile = None,
    sampling: Sampling = Sampling(),
    run: Run = Run(),
) -> None:
    """Scan the recorded scene from another path or with another sensor."""
    from lidarverse_jax.simulation.tasks import resimulation

    log, route = run.read(path), lv.read_poses(poses) if poses else None
    run.write(resimulation(sampling.load(), log, observed, frames, route, shift_left, run.task_options()), out)


def _named_numbers(text: str, form: str) -> tuple[Any, ...]:
    name, _, numbers = text.rpartition(":")  # a track may hold colons
    parts = numbers.replace("\N{MINUS SIGN}", "-").split(",")
    if (
        not name
        or len(parts) != form.count(",") + 1
        or not all(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", x) for x in parts)
    ):
        raise InputError(f"Got {text!r}; expected {form}, with full stops as decimal marks.")
    return name.strip(), *map(float, parts)


@grouped
def edit(
    path: options.DrivePath,
    frames: options.Frames,
    out: options.Out,
    insert: Annotated[
        list[str] | None, Option(metavar="CLASS:X,Y,YAW_DEG", help="Stand an object there, in the first scan's frame.")
    ] = None,
    remove: Annotated[list[str] | None, Option(metavar="TRACK", help="Take that object out.")] = None,
    move: Annotated[list[str] | None, Option(metavar="TRACK:DX,DY", help="Shift it by so many metres.")] = None,
    sampling: Sampling = Sampling(),
    run: Run = Run(),
) -> None:
    """Insert, remove and move objects in a recorded drive. Each option may be given several times."""
    from lidarverse_data.edits import Changes
    from lidarverse_jax.simulation.editing import editing

    inserted: Any = [_named_numbers(text, "CLASS:X,Y,YAW_DEG") for text in insert or ()]
    moves = {track: (x_m, y_m) for track, x_m, y_m in (_named_numbers(text, "TRACK:DX,DY") for text in move or ())}
    if len(moves) < len(move or ()):
        raise InputError("A track is moved twice; expected one --move for each.")
    log, changes = run.read(path), Changes(inserted, remove or (), moves)
    output.write(
        *editing(sampling.load(), log, frames, changes, run.task_options()), out, run.cloud_format, run.overwrite
    )


def demo(out: options.Out = Path("demo"), seed: options.Seed = 0, overwrite: options.Overwrite = False) -> None:
    """Generate, forecast and resimulate a procedural street with mini, offline."""
    from lidarverse_data.writer import check_target
    from lidarverse_jax.simulation import tasks

    model, street = Sampling().load(), lv.procedural_drive(_DEMO_STREET, 41)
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

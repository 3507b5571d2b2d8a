"""The verbs that only read, write and show drives. They do not import JAX."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from lidarverse_jax.cli import options, output


def inspect(
    path: options.DrivePath, drive: options.DriveName = None, topic: options.Topic = None, as_json: options.Json = False
) -> None:
    """Show what a drive holds, what its range images lose, and how well its poses align its scans."""
    from lidarverse_data.readers import read_drive
    from lidarverse_data.summary import summarise

    facts = summarise(read_drive(path, drive, topic))
    if as_json:
        return print(json.dumps(facts))
    remarks = filter(None, [*facts.pop("notes"), facts.pop("diagnosis")])
    print(*(f"{name:<28}{'-' if value is None else value}" for name, value in facts.items()), *remarks, sep="\n")


def convert(
    path: options.DrivePath,
    out: options.Out,
    frames: Annotated[str | None, Option(metavar="SEL", help="The frames to write; by default all.")] = None,
    sensor: Annotated[str | None, Option(metavar="NAME|FILE", help="The grid, if not the drive's own sensor.")] = None,
    cloud_format: options.Format = "bin",
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a drive as an output folder, through its sensor's range image and back."""
    from lidarverse_data.converting import converted
    from lidarverse_data.readers import read_drive

    with output.waiting("read"):
        log = converted(read_drive(path, drive, topic), frames, sensor)
    output.write(log, log.scans(), out, cloud_format, overwrite)


def view(
    path: options.DrivePath,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save a .rrd, .gif or .png instead.")] = None,
    truth: Annotated[Path | None, Option(metavar="DRIVE", help="Another drive, to show beside it.")] = None,
    frames: Annotated[str | None, Option(metavar="SEL", help="The frames to show; by default all.")] = None,
    color: Annotated[
        Literal["height", "intensity", "origin"], Option(help="origin tells measured points from generated ones.")
    ] = "height",
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Open a drive in Rerun, or save a recording, an animation or a picture of it."""
    from lidarverse_data.readers import read_drive
    from lidarverse_jax.viz import viewing

    # With a truth, it is that which is a dataset, and may need --drive and --topic.
    shown, true = (
        (read_drive(path), read_drive(truth, drive, topic)) if truth else (read_drive(path, drive, topic), None)
    )
    with output.waiting("view"):
        viewing.view(shown, out, truth=true, frames=frames, color=color, overwrite=overwrite)
    if out:
        print(f"Wrote {out}")

"""The verbs that only read and write drives. They do not import JAX."""

import json
from typing import Annotated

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

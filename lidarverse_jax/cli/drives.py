"""The verbs that only read and write drives. They do not import JAX."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from lidarverse_jax.cli import options, output


def inspect(
    path: options.DrivePath,
    drive: options.DriveName = None,
    as_json: options.Json = False,
) -> None:
    """Show what a drive holds."""
    from lidarverse_data.readers import read_drive
    from lidarverse_data.summary import summarise

    facts = summarise(read_drive(path, drive))
    print(
        json.dumps(facts) if as_json else "\n".join(f"{name:<20}{'-' if v is None else v}" for name, v in facts.items())
    )


def convert(
    path: options.DrivePath,
    out: options.Out,
    frames: Annotated[str | None, Option(metavar="SEL", help="The frames to write; by default all.")] = None,
    sensor: Annotated[str | None, Option(metavar="NAME|FILE", help="The sensor that made the scans.")] = None,
    cloud_format: options.Format = "bin",
    drive: options.DriveName = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a drive as an output folder, through its sensor's range image and back."""
    from lidarverse_data.identify import sensor_of
    from lidarverse_data.readers import read_drive
    from lidarverse_data.sensor import load_sensor

    log = read_drive(path, drive)
    log = log if frames is None else log.select(frames)
    grid = load_sensor(sensor) if sensor else sensor_of(log)
    scans = (scan.on_grid(grid) for scan in log.scans())
    output.write(dataclasses.replace(log, sensor=grid, run={}), scans, out, cloud_format, overwrite)

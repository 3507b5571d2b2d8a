"""Pictures of drives that need no display: a bird's-eye view above the range image."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.clouds import CloudFormat
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.poses import invert, transform
from lidarverse_data.readers import folder
from lidarverse_data.readers.files import Source
from lidarverse_data.scan import Scan
from lidarverse_data.sensor import Sensor
from lidarverse_data.writer import write_folder
from lidarverse_jax.viz import colours
from lidarverse_jax.viz.colours import Colouring

MAX_PICTURES = 120  # a longer drive is shown at a stride
_WIDTH, _TOP_VIEW, _RANGE_VIEW = 1024, 480, 128  # pixels
_PIXELS_PER_M = 9.0
_FOOTPRINT = np.array([(1, 1, 0), (1, -1, 0), (-1, -1, 0), (-1, 1, 0), (1, 1, 0)]) / 2


def viewable(drive: Drive) -> tuple[Drive, Drive]:
    """With a sensor: as it is stored, and as it was measured, which is how it lies on the range image."""
    try:
        drive = calibrated(dataclasses.replace(drive, scan=functools.lru_cache(1)(drive.scan)))  # read once for both
        return drive, drive if drive.motion is None else as_measured(drive)
    except InputError:  # a picture can do with an even fan
        sensor = drive.sensor or Sensor("even", tuple(np.linspace(15, -25, 64).tolist()))
        return (dataclasses.replace(drive, sensor=sensor, compensated=False),) * 2


def _on_screen(sensor: Sensor, point_m: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "*n 2"]:
    """The vehicle drives to the right."""
    cosine, sine = np.cos(np.deg2rad(sensor.forward_deg)), np.sin(np.deg2rad(sensor.forward_deg))
    return np.array([_WIDTH, _TOP_VIEW]) / 2 + _PIXELS_PER_M * point_m[..., :2] @ [[cosine, sine], [sine, -cosine]]


def _outlines(frame: Drive, sensor: Sensor) -> UInt8[np.ndarray, "h w"]:
    picture = Image.new("L", (_WIDTH, _TOP_VIEW), colours.BACKGROUND)
    if frame.poses is None:
        return np.array(picture)
    pen, sensor_from_world = ImageDraw.Draw(picture), invert(frame.poses[0])
    if frame.map:
        segments_m = frame.map.segments_near(frame.poses[:, :3, 3], _WIDTH / _PIXELS_PER_M)
        for line in _on_screen(sensor, transform(sensor_from_world, segments_m)):
            pen.line(line.ravel().tolist(), colours.MAP)
    for boxes in frame.boxes or ():
        outlines_m = transform((sensor_from_world @ boxes.world_from_box)[:, None], _FOOTPRINT * boxes.size_m[:, None])
        for outline in _on_screen(sensor, outlines_m):
            pen.line(outline.ravel().tolist(), colours.BOX)
    return np.array(picture)


def _picture(title: str, drive: Drive, number: int, colouring: Colouring) -> UInt8[np.ndarray, "h w"]:
    if number not in drive.frames:
        return np.full((_TOP_VIEW + _RANGE_VIEW, _WIDTH), colours.BACKGROUND, np.uint8)
    sensor, scan = sensor_of(drive), drive.scan(number)
    top, order = _outlines(drive.select([number]), sensor), np.argsort(scan.points_m[:, 2])  # the highest is drawn last
    at = _on_screen(sensor, scan.points_m[order])
    shown = ((at >= 0) & (at < np.array([_WIDTH, _TOP_VIEW]) - 1)).all(axis=1)
    (x, y), colour = at[shown].astype(int).T, colours.point_colours(drive, scan, colouring)[order][shown]
    dot = 2 if sensor.rows * sensor.columns < 30_000 else 1
    for down, across in np.ndindex(dot, dot):
        top[y + down, x + across] = colour

    picture = colours.paletted(np.concatenate([top, colours.scan_picture(drive, scan, (_WIDTH, _RANGE_VIEW))]))
    caption, is_pale = [title, f"frame {number}", f"{len(scan)} points"], colours.paleness(drive, scan) > 0
    if is_pale.any():
        caption += [f"{is_pale.mean():.0%} generated ({'orange' if colouring == 'origin' else 'pale'})"]
    ImageDraw.Draw(picture).text((10, 8), "   ".join(filter(None, caption)), colours.TEXT, font_size=15)
    return np.array(picture)


def write_pictures(drives: Mapping[str, Drive], path: Path, colouring: Colouring = "height") -> None:
    """Drives by title, side by side, at the frames of the first. A PNG shows its first frame, and a GIF moves."""
    measured = {title: viewable(drive)[1] for title, drive in drives.items()}
    lead = next(iter(measured.values()))
    numbers = lead.frames[:1] if path.suffix.lower() == ".png" else lead.frames[:: -(-len(lead) // MAX_PICTURES)]
    first, *rest = (
        colours.paletted(np.hstack([_picture(*each, number, colouring) for each in measured.items()]))
        for number in numbers
    )
    first.save(path, save_all=bool(rest), append_images=rest, duration=1000 * lead.period_s, loop=0, optimize=False)


def write_with_preview(
    drive: Drive, scans: Iterable[Scan], out: str | os.PathLike[str], *, cloud_format: CloudFormat, overwrite: bool
) -> None:
    """An output folder with `preview.gif`, which is drawn from the files as they were written."""

    def draw(written: Path) -> None:
        stored = folder.read(Source("folder", written, written.name))
        write_pictures({stored.run.get("task", ""): stored}, written / "preview.gif")

    write_folder(drive, scans, Path(out), cloud_format=cloud_format, overwrite=overwrite, finish=draw)

"""An animation of a drive: a bird's-eye view above the range image."""

import os
from collections.abc import Iterable
from pathlib import Path

import matplotlib
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from lidarverse_data.calibration import calibrated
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

MAX_PICTURES = 120  # a longer drive is shown at a stride
_WIDTH, _TOP_VIEW, _RANGE_VIEW = 1024, 480, 128  # pixels
_PIXELS_PER_M = 9.0
_HEIGHTS_M = (-2.4, 1.6)
_FOOTPRINT = np.array([(1, 1, 0), (1, -1, 0), (-1, -1, 0), (-1, 1, 0), (1, 1, 0)]) / 2

# Pictures are drawn straight into a GIF's palette: four fixed colours, the colour map, and the same paler.
_BACKGROUND, _MAP, _BOX, _TEXT = range(4)
_FIXED = [(14, 16, 22), (84, 90, 104), (200, 200, 200), (255, 255, 255)]
_SHADES = (256 - len(_FIXED)) // 2
_COLOURS = 255 * matplotlib.colormaps["turbo"](np.linspace(0.08, 1, _SHADES))[:, :3]
_PALETTE = np.concatenate([_FIXED, _COLOURS, 0.3 * _COLOURS + 0.7 * 235])


def _shade(share: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    return (len(_FIXED) + np.clip(share, 0, 1) * (_SHADES - 1)).astype(np.uint8)


def _on_screen(sensor: Sensor, point_m: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "*n 2"]:
    """The vehicle drives to the right."""
    cosine, sine = np.cos(np.deg2rad(sensor.forward_deg)), np.sin(np.deg2rad(sensor.forward_deg))
    return np.array([_WIDTH, _TOP_VIEW]) / 2 + _PIXELS_PER_M * point_m[..., :2] @ [[cosine, sine], [sine, -cosine]]


def range_picture(
    range_m: Float[np.ndarray, "h w"], sensor: Sensor, size: tuple[int, int], paler: np.ndarray | int = 0
) -> Image.Image:
    share = np.log(np.maximum(range_m / sensor.min_range_m, 1)) / np.log(sensor.max_range_m / sensor.min_range_m)
    picture = Image.fromarray(np.where(range_m > 0, _shade(share) + paler, np.uint8(_BACKGROUND)))
    picture.putpalette(_PALETTE.astype(np.uint8).tobytes())
    return picture.resize(size, Image.Resampling.NEAREST)


def _picture(frame: Drive, scan: Scan, sensor: Sensor, segments_m: Float[np.ndarray, "s 2 3"]) -> Image.Image:
    picture = Image.new("L", (_WIDTH, _TOP_VIEW), _BACKGROUND)
    pen = ImageDraw.Draw(picture)
    if frame.poses is not None:
        sensor_from_world = invert(frame.poses[0])
        lines = _on_screen(sensor, transform(sensor_from_world, segments_m))
        for line in lines[(lines.max(axis=1) > 0).all(axis=1) & (lines.min(axis=1) < picture.size).all(axis=1)]:
            pen.line(line.ravel().tolist(), _MAP)
        for boxes in frame.boxes or ():
            outlines_m = transform(
                (sensor_from_world @ boxes.world_from_box)[:, None], _FOOTPRINT * boxes.size_m[:, None]
            )
            for outline in _on_screen(sensor, outlines_m):
                pen.line(outline.ravel().tolist(), _BOX)

    top = np.array(picture)
    is_mixed = scan.measured is not None and (frame.run.get("fused") or 0 < scan.measured.sum() < len(scan))
    paler = np.uint8(_SHADES) * ~scan.measured if is_mixed else np.zeros(len(scan), np.uint8)  # type: ignore[operator]
    order = np.argsort(scan.points_m[:, 2])  # the highest point is drawn last
    points_m = scan.points_m[order]
    at = _on_screen(sensor, points_m)
    shown = ((at >= 0) & (at < np.array(picture.size) - 1)).all(axis=1)
    (x, y), shade = at[shown].astype(int).T, _shade(np.interp(points_m[shown, 2], _HEIGHTS_M, (0, 1)))
    dot = 2 if sensor.rows * sensor.columns < 30_000 else 1
    for down, across in np.ndindex(dot, dot):
        top[y + down, x + across] = shade + paler[order][shown]

    range_m, winner = scan.winners(sensor)
    strip = range_picture(range_m, sensor, (_WIDTH, _RANGE_VIEW), np.pad(paler, (0, 1))[winner])
    picture = Image.fromarray(np.concatenate([top, strip]))
    picture.putpalette(_PALETTE.astype(np.uint8).tobytes())
    caption = [frame.run.get("task"), f"frame {frame.frames[0]}", f"{len(scan)} points"]
    caption += [f"{np.mean(paler > 0):.0%} generated (pale)"] if is_mixed and len(scan) else []
    ImageDraw.Draw(picture).text((10, 8), "   ".join(filter(None, caption)), _TEXT, font_size=15)
    return picture


def write_preview(drive: Drive, path: Path) -> None:
    try:
        drive = calibrated(drive)
        drive = drive if drive.motion is None else as_measured(drive)
    except InputError:  # a picture can do with an even fan
        pass
    shown = drive[:: -(-len(drive) // MAX_PICTURES)]
    sensor = drive.sensor or Sensor("even", tuple(np.linspace(15, -25, 64).tolist()))
    segments_m = drive.map.segments() if drive.map else np.zeros((0, 2, 3))
    first, *rest = (_picture(shown[i], scan, sensor, segments_m) for i, scan in enumerate(shown.scans()))
    first.save(path, save_all=True, append_images=rest, duration=1000 * drive.period_s, loop=0, optimize=False)


def write_with_preview(
    drive: Drive, scans: Iterable[Scan], out: str | os.PathLike[str], *, cloud_format: CloudFormat, overwrite: bool
) -> None:
    """An output folder with `preview.gif`, which is drawn from the files as they were written."""

    def draw(written: Path) -> None:
        write_preview(folder.read(Source("folder", written, written.name)), written / "preview.gif")

    write_folder(drive, scans, Path(out), cloud_format=cloud_format, overwrite=overwrite, finish=draw)

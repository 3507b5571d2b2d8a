"""One palette for every picture: a few fixed colours, a colour map, and the same paler for generated points."""

from typing import Literal

import matplotlib
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.scan import Scan, in_pixels
from lidarverse_data.sensor import Sensor

Colouring = Literal["height", "intensity", "origin"]

BACKGROUND, MAP, BOX, TEXT, MEASURED, GENERATED = range(6)
_FIXED = [(14, 16, 22), (84, 90, 104), (200, 200, 200), (255, 255, 255), (86, 180, 233), (230, 159, 0)]
SHADES = (256 - len(_FIXED)) // 2
_COLOURS = 255 * matplotlib.colormaps["turbo"](np.linspace(0.08, 1, SHADES))[:, :3]
PALETTE = np.concatenate([_FIXED, _COLOURS, 0.3 * _COLOURS + 0.7 * 235]).astype(np.uint8)
_HEIGHTS_M = (-2.4, 1.6)


def _shade(share: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    return (len(_FIXED) + np.clip(np.nan_to_num(share), 0, 1) * (SHADES - 1)).astype(np.uint8)


def paleness(drive: Drive, scan: Scan) -> UInt8[np.ndarray, " n"]:
    """What to add to each point's colour. Generated points are pale only among measured ones."""
    if scan.measured is not None and (drive.run.get("fused") or scan.measured.any()):
        return np.uint8(SHADES) * ~scan.measured
    return np.zeros(len(scan), np.uint8)


def point_colours(drive: Drive, scan: Scan, colouring: Colouring) -> UInt8[np.ndarray, " n"]:
    if colouring == "origin":
        measured = np.ones(len(scan), bool) if scan.measured is None else scan.measured
        return np.where(measured, MEASURED, GENERATED).astype(np.uint8)
    if colouring == "height":
        return _shade(np.interp(scan.points_m[:, 2], _HEIGHTS_M, (0, 1))) + paleness(drive, scan)
    if scan.intensity is None:
        raise InputError(f"{drive.source} has no intensity. Colour it by height or origin.")
    return _shade(scan.intensity / (drive.intensity_scale or 1))


def paletted(colours: UInt8[np.ndarray, "h w"]) -> Image.Image:
    picture = Image.fromarray(colours)
    picture.putpalette(PALETTE.tobytes())
    return picture


def range_picture(
    range_m: Float[np.ndarray, "h w"], sensor: Sensor, size: tuple[int, int], paler: np.ndarray | int = 0
) -> Image.Image:
    share = np.log(np.maximum(range_m / sensor.min_range_m, 1)) / np.log(sensor.max_range_m / sensor.min_range_m)
    colours = np.where(range_m > 0, _shade(share) + paler, np.uint8(BACKGROUND))
    return paletted(colours).resize(size, Image.Resampling.NEAREST)


def scan_picture(drive: Drive, scan: Scan, size: tuple[int, int]) -> Image.Image:
    """The range image of a scan as it was measured."""
    assert drive.sensor is not None
    range_m, winner = scan.winners(drive.sensor)
    return range_picture(range_m, drive.sensor, size, in_pixels(paleness(drive, scan), winner))

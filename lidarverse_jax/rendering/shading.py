"""Intensity inside a range image: the lowest eight bits of each float32 range, which then resolves 3 mm at 100 m.

Whatever selects pixels carries it along, so the one scatter in which the nearest point wins also draws the intensity.
Arithmetic on a range loses it. A shade is 1 to 255, or 0 where the intensity is unknown.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lidarverse_data.poses import namespace
from lidarverse_data.scan import Scan, in_pixels
from lidarverse_data.sensor import Sensor

BRIGHTEST = 255


def shade_of(range_m: Float[Any, "*n"]) -> Int[Any, "*n"]:
    return range_m.view(np.int32) & BRIGHTEST


def shaded(range_m: Float[Any, "*n"], shade: Int[Any, "*n"] | int) -> Float[Any, "*n"]:
    """Pixels with no return stay as they are."""
    bits, xp = range_m.view(np.int32) & ~BRIGHTEST | shade, namespace(range_m)
    return xp.where((range_m > 0) & xp.isfinite(range_m), bits.view(np.float32), range_m)


def to_shade(intensity: Float[Any, "*n"]) -> Int[Any, "*n"]:
    """From a scale on which 1 is a strong return. Brighter ones saturate."""
    xp = namespace(intensity)
    return 1 + xp.round(xp.clip(xp.nan_to_num(intensity), 0, 1) * (BRIGHTEST - 1)).astype(np.int32)


def to_intensity(shade: Int[Any, "*n"]) -> Float[Any, "*n"]:
    return namespace(shade).maximum(shade - 1, 0).astype(np.float32) / (BRIGHTEST - 1)


def shaded_image(scan: Scan, sensor: Sensor) -> Float[np.ndarray, "h w"]:
    range_m, winner = scan.winners(sensor)
    return shaded(range_m, 0 if scan.intensity is None else in_pixels(to_shade(scan.intensity), winner))


def scan_of(sensor: Sensor, range_m: Float[np.ndarray, "h w"], *, measured: bool, has_shade: bool) -> Scan:
    scan = Scan.from_range_image(sensor, range_m, measured=measured)
    if has_shade and (shade := shade_of(range_m[range_m > 0])).any():
        return dataclasses.replace(scan, intensity=to_intensity(shade))
    return scan

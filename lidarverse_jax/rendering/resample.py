"""A range image in another sensor's pattern, with no points invented across depth edges.

Along a flat surface, inverse distance is linear in the ray's slope. So a ray between two samples of one surface is
interpolated in it, and any other takes its nearest sample.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_data.geometry import in_range
from lidarverse_data.sensor import Sensor

_AROUND = np.arange(-1, 3)[:, None, None]  # the two samples on either side of a ray
_STEEPEST = 3.0  # how many times deeper than wide a step may be and still be one surface, with no third sample's word


def require_overlap(source: Sensor, target: Sensor) -> None:
    (a, b), (c, d) = np.rad2deg([source.fan_rad, target.fan_rad])
    if min(b, d) - max(a, c) < 0.25 * min(b - a, d - c):
        raise InputError(
            f"Sensor {source.name} sees {a:.1f} to {b:.1f} degrees and {target.name} sees {c:.1f} to {d:.1f}; "
            "expected fans that overlap by a quarter. Use another sensor or model."
        )


def _interpolate(at: Float[Array, "4 h w"], inverse: Float[Array, "4 h w"]) -> Float[Array, "h w"]:
    """Inverse distance on the ray, from four samples at these angles from it. An inverse of 0 is no return."""

    def line(i: int, j: int, where: Array | float) -> Array:
        return inverse[i] + (inverse[j] - inverse[i]) * (where - at[i]) / jnp.where(at[j] == at[i], 1, at[j] - at[i])

    step, width = jnp.abs(inverse[2] - inverse[1]), jnp.abs(at[2] - at[1])
    gentle = step <= _STEEPEST * width * jnp.minimum(inverse[1], inverse[2])
    continues = [
        (inverse[far] > 0) & (jnp.abs(line(far, near, at[next_]) - inverse[next_]) <= 0.25 * step)
        for far, near, next_ in ((0, 1, 2), (3, 2, 1))
    ]
    between = line(1, 2, 0.0)
    joined = (inverse[1] > 0) & (inverse[2] > 0) & (gentle | continues[0] | continues[1])
    joined &= (between > 0) & (jnp.abs(at[1] + at[2]) <= 5 * width)
    return jnp.where(joined, between, jnp.where(jnp.abs(at[1]) <= jnp.abs(at[2]), inverse[1], inverse[2]))


def _along_rows(inverse: Float[Array, "h w"], first_rad: np.ndarray, wanted_rad: np.ndarray) -> Float[Array, "h v"]:
    columns = inverse.shape[1]
    position = np.broadcast_to((first_rad - wanted_rad) * columns / (2 * np.pi), (len(inverse), wanted_rad.shape[-1]))
    column = np.floor(position).astype(np.int32) + _AROUND
    at = jnp.asarray((column - position) * 2 * np.pi / columns, jnp.float32)
    return _interpolate(at, inverse[np.arange(len(inverse))[:, None], column % columns])


def _along_columns(inverse: Float[Array, "h w"], source: Sensor, target: Sensor) -> Float[Array, "g w"]:
    down = np.argsort(-source.elevation_rad)
    slope = np.tan(source.elevation_rad[down]) - np.tan(target.elevation_rad)[:, None]
    rise_m = source.origin_z_m[down] - target.origin_z_m[:, None]
    above = slope[..., None] + rise_m[..., None] * inverse[down]  # each sample's slope over each target ray
    upper = jnp.clip((above >= 0).sum(axis=1) - 1, 0, source.rows - 2)
    row, column = jnp.clip(upper + _AROUND, 0, source.rows - 1), np.arange(inverse.shape[1])
    seen = (target.elevation_rad >= source.fan_rad[0]) & (target.elevation_rad <= source.fan_rad[1])
    at = above[np.arange(target.rows)[:, None], row, column]
    return _interpolate(at, inverse[down][row, column]) * seen[:, None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def resample(range_m: Float[Array, "h w"], source: Sensor, target: Sensor) -> Float[Array, "g v"]:
    """Target rays outside the source's fan get no return."""
    if source == target:
        return range_m
    inverse = jnp.where(range_m > 0, 1 / (range_m * np.cos(source.elevation_rad)[:, None]), 0)
    inverse = _along_rows(inverse, source.azimuth_rad[0] + source.row_offset_rad[:, None], target.azimuth_rad)
    inverse = _along_columns(inverse, source, target)
    if target.row_azimuth_offset_deg is not None:
        inverse = _along_rows(inverse, target.azimuth_rad[:1], target.azimuth_rad + target.row_offset_rad[:, None])
    result_m = 1 / (inverse * np.cos(target.elevation_rad)[:, None])
    return jnp.where(in_range(target, result_m), result_m, 0)

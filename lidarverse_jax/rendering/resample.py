"""A range image in another sensor's pattern, with no points invented across depth edges.

Along a flat surface, inverse distance is linear in the ray's slope. So a ray between two samples of one surface is
interpolated in it, and any other takes its nearest sample.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_data.errors import InputError
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.shading import shade_of, shaded

_AROUND = np.arange(-1, 3)[:, None, None]  # the two samples on either side of a ray
_STEEPEST = 3.0  # how many times deeper than wide a step may be and still be one surface, with no third sample's word


def require_overlap(source: Sensor, target: Sensor) -> None:
    (a, b), (c, d) = np.rad2deg([source.fan_rad, target.fan_rad])
    if min(b, d) - max(a, c) < 0.25 * min(b - a, d - c):
        raise InputError(
            f"Sensor {source.name} sees {a:.1f} to {b:.1f} degrees and {target.name} sees {c:.1f} to {d:.1f}; "
            "expected fans that overlap by a quarter. Use another sensor or model."
        )


def _in_fan(source: Sensor, target: Sensor) -> Bool[np.ndarray, " g"]:
    return (target.elevation_rad >= source.fan_rad[0]) & (target.elevation_rad <= source.fan_rad[1])


def out_of_reach(grid: Sensor, output: Sensor) -> list[str]:
    """Notes on what a sensor sees, and a model's grid does not."""
    (low, high), missed = np.rad2deg(grid.fan_rad), int((~_in_fan(grid, output)).sum())
    beams = (
        f"The model sees {low:.0f} to {high:.0f} degrees, so it makes no points on {missed} of {output.name}'s beams."
    )
    far = f"The model makes no points beyond {grid.max_range_m:g} m, and {output.name} sees {output.max_range_m:g} m."
    return [beams] * bool(missed) + [far] * (output.max_range_m > grid.max_range_m)


def _like(value: Float[Array, "h w"], other: Float[Array, "h w"], keep_shade: bool) -> Float[Array, "h w"]:
    return shaded(value, shade_of(other)) if keep_shade else value


def _interpolate(at: Float[Array, "4 h w"], inverse: Float[Array, "4 h w"], keep_shade: bool) -> Float[Array, "h w"]:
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
    nearest = jnp.where(jnp.abs(at[1]) <= jnp.abs(at[2]), inverse[1], inverse[2])
    return jnp.where(joined, _like(between, nearest, keep_shade), nearest)


class _Turn(NamedTuple):
    """Where the wanted rays fall among each row's columns."""

    column: np.ndarray
    beyond: np.ndarray  # in columns

    @classmethod
    def between(cls, columns: int, first_rad: np.ndarray, wanted_rad: np.ndarray) -> "_Turn":
        whole, part = np.divmod(np.atleast_2d(first_rad - wanted_rad) * columns / (2 * np.pi), 1)
        return cls(whole.astype(np.int32), part.astype(np.float32))


class _Tables(NamedTuple):
    """They are arguments and not constants, so that a fleet's calibrations share one compilation."""

    down: np.ndarray  # the source's rows from the top
    source_cosine: np.ndarray
    target_cosine: np.ndarray
    slope: np.ndarray  # of each source beam over each target beam
    rise_m: np.ndarray  # and of its origin
    seen: np.ndarray
    limits_m: np.ndarray
    turn: _Turn
    row_turn: _Turn | None


@functools.lru_cache(maxsize=64)
def _tables(source: Sensor, target: Sensor) -> _Tables:
    down, offsets_rad = np.argsort(-source.elevation_rad), target.azimuth_rad + target.row_offset_rad[:, None]
    first_rad = source.azimuth_rad[:1] + (source.row_offset_rad[:, None] if source.row_azimuth_offset_deg else 0)
    return _Tables(
        down,
        np.cos(source.elevation_rad)[:, None],
        np.cos(target.elevation_rad)[:, None],
        np.tan(source.elevation_rad[down]) - np.tan(target.elevation_rad)[:, None],
        source.origin_z_m[down] - target.origin_z_m[:, None],
        _in_fan(source, target),
        np.array([target.min_range_m, target.max_range_m]),
        _Turn.between(source.columns, first_rad, target.azimuth_rad),
        _Turn.between(target.columns, target.azimuth_rad[:1], offsets_rad) if target.row_azimuth_offset_deg else None,
    )


def _along_rows(inverse: Float[Array, "h w"], turn: _Turn, keep_shade: bool) -> Float[Array, "h v"]:
    rows, columns = inverse.shape
    at = (_AROUND - turn.beyond) * 2 * np.pi / columns
    return _interpolate(
        jnp.asarray(at), inverse[np.arange(rows)[:, None], (turn.column + _AROUND) % columns], keep_shade
    )


def _along_columns(inverse: Float[Array, "h w"], tables: _Tables, keep_shade: bool) -> Float[Array, "g w"]:
    inverse, rows = inverse[tables.down], len(inverse)
    above = tables.slope[..., None] + tables.rise_m[..., None] * inverse  # each sample's slope over each target ray
    upper = jnp.clip((above >= 0).sum(axis=1) - 1, 0, rows - 2)
    row, column = jnp.clip(upper + _AROUND, 0, rows - 1), np.arange(inverse.shape[1])
    at = above[np.arange(len(above))[:, None], row, column]
    return _interpolate(at, inverse[row, column], keep_shade) * tables.seen[:, None]


@functools.partial(jax.jit, static_argnums=2)
def _resampled(range_m: Float[Array, "h w"], tables: _Tables, keep_shade: bool) -> Float[Array, "g v"]:
    inverse = _like(jnp.where(range_m > 0, 1 / (range_m * tables.source_cosine), 0), range_m, keep_shade)
    inverse = _along_columns(_along_rows(inverse, tables.turn, keep_shade), tables, keep_shade)
    inverse = _along_rows(inverse, tables.row_turn, keep_shade) if tables.row_turn else inverse
    result_m = _like(1 / (inverse * tables.target_cosine), inverse, keep_shade)
    return jnp.where((result_m >= tables.limits_m[0]) & (result_m <= tables.limits_m[1]), result_m, 0)


def resample(
    range_m: Float[np.ndarray, "h w"], source: Sensor, target: Sensor, *, keep_shade: bool = False
) -> Float[np.ndarray, "g v"]:
    """Target rays outside the source's fan get no return. A shade is that of the nearest sample."""
    return range_m if source == target else np.asarray(_resampled(range_m, _tables(source, target), keep_shade))

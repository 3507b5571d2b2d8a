"""Between pixels and points, with motion within a sweep. Every function serves NumPy and `jax.numpy`.

A range image holds metres along each ray, and 0 where there is no return.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lidarverse_data.poses import Array, Sweep, components, dot, invert, namespace, transform, transform_partly
from lidarverse_data.sensor import Sensor

_SHUTTER_ITERATIONS = 4
# Abramowitz and Stegun, 4.4.49, from the highest power down.
_ARCTANGENT_SERIES = (
    0.0028662257, -0.0161657367, 0.0429096138, -0.07528964, 0.1065626393, -0.1420889944, 0.1999355085, -0.3333314528, 1
)  # fmt: skip


class Pixel(NamedTuple):
    """Where points fall in a range image."""

    row: Int[Array, "*n"]
    column: Int[Array, "*n"]
    range_m: Float[Array, "*n"]
    in_fan: Bool[Array, "*n"]  # false above and below the beams, where `row` is the outermost
    from_origin_m: Float[Array, "*n 3"]  # the point as seen from its beam's origin, when the beam fired


@functools.lru_cache(maxsize=32)
def _row_table(sensor: Sensor) -> tuple[float, np.ndarray, np.ndarray]:
    """Bins over sin(elevation), so narrow that each holds at most one border between beams. No search is needed."""
    up = np.sort(sensor.elevation_rad)
    borders = np.append(np.sin((up[1:] + up[:-1]) / 2), 3.0)
    bins_per_unit = float(np.ceil(2 / np.diff(borders).min()))
    starts = (np.arange(2 * bins_per_unit + 1) - 0.25) / bins_per_unit - 1  # early, to absorb rounding
    below = np.searchsorted(borders, starts)
    return bins_per_unit, below.astype(np.int32), borders[below].astype(np.float32)


def _elevation_rank(sensor: Sensor, sine: Float[Array, "*n"]) -> Int[Array, "*n"]:
    xp = namespace(sine)
    bins_per_unit, below, border = _row_table(sensor)
    index = xp.clip(((sine + 1) * bins_per_unit).astype(xp.int32), 0, len(below) - 1)
    return xp.asarray(below)[index] + (sine >= xp.asarray(border)[index])


def _azimuth(x: Float[Array, "*n"], y: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """`atan2(y, x)` to float32 precision. XLA's own is not vectorised on a CPU, where it would dominate projection."""
    xp = namespace(x, y)
    tangent = xp.minimum(abs(x), abs(y)) / xp.maximum(xp.maximum(abs(x), abs(y)), 1e-30)
    square = tangent * tangent
    angle = tangent * functools.reduce(lambda total, term: total * square + term, _ARCTANGENT_SERIES)
    angle = xp.where(abs(y) > abs(x), np.pi / 2 - angle, angle)
    return xp.copysign(xp.where(x < 0, np.pi - angle, angle), y)


def _column(sensor: Sensor, azimuth_rad: Float[Array, "*n"], row: Int[Array, "*n"]) -> Int[Array, "*n"]:
    xp = namespace(azimuth_rad)
    if sensor.row_azimuth_offset_deg is not None:
        azimuth_rad = azimuth_rad - xp.asarray(sensor.row_offset_rad, dtype=azimuth_rad.dtype)[row]
    turns = (float(sensor.azimuth_rad[0]) - azimuth_rad) / (2 * np.pi) + 0.5 / sensor.columns
    return xp.minimum(((turns - xp.floor(turns)) * sensor.columns).astype(xp.int32), sensor.columns - 1)


def _nearest_ray(
    sensor: Sensor, point_m: Float[Array, "*n 3"], azimuth_rad: Float[Array, "*n"], rows: Int[Array, "*n tried"]
) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
    """For irregular rays, where the tables only come close: the best of eight columns in each of these rows."""
    xp = namespace(point_m)
    ray_azimuth = np.arctan2(sensor.rays[..., 1], sensor.rays[..., 0])
    offset = np.angle(np.exp(1j * (ray_azimuth - ray_azimuth[0])).mean(axis=1))
    order = np.argsort(ray_azimuth[0]).astype(np.int32)
    wanted = (azimuth_rad[..., None] - xp.asarray(offset)[rows] + np.pi) % (2 * np.pi) - np.pi
    place = xp.repeat(xp.searchsorted(xp.asarray(ray_azimuth[0, order]), wanted), 8, axis=-1)
    columns = xp.asarray(order)[(place + np.tile(np.arange(-4, 4), rows.shape[-1])) % sensor.columns]
    rows = xp.repeat(rows, 8, axis=-1)
    direction = point_m / xp.sqrt(xp.maximum(dot(point_m, point_m), 1e-12))[..., None]
    miss = xp.asarray(sensor.rays)[rows, columns] - direction[..., None, :]
    best = xp.argmin(dot(miss, miss), axis=-1)[..., None]
    return xp.take_along_axis(rows, best, axis=-1)[..., 0], xp.take_along_axis(columns, best, axis=-1)[..., 0]


def look_up(sensor: Sensor, point_m: Float[Array, "*n 3"]) -> Pixel:
    """The nearest beam and column of points in the sensor's frame."""
    xp = namespace(point_m)
    x, y, z = components(point_m)
    flat_m2, azimuth = x * x + y * y, _azimuth(x, y)
    row_of_rank = xp.asarray(np.argsort(sensor.elevation_rad).astype(np.int32))

    def sine(height_m: Array) -> Array:
        return height_m / xp.sqrt(xp.maximum(flat_m2 + height_m * height_m, 1e-12))

    height_m = z - float(sensor.origin_z_m.mean())
    rank = _elevation_rank(sensor, sine(height_m))
    if sensor.beam_origin_z_m is not None:  # the origin depends on the row, and the row on the origin
        for _ in range(2):
            rank = _elevation_rank(sensor, sine(z - xp.asarray(sensor.origin_z_m)[row_of_rank[rank]]))
        height_m = z - xp.asarray(sensor.origin_z_m)[row_of_rank[rank]]
    seen_m = xp.stack([x, y, height_m], axis=-1)
    row = row_of_rank[rank]
    column = _column(sensor, azimuth, row)

    if sensor.irregular_rays is not None:
        rows = row_of_rank[xp.clip(rank[..., None] + np.arange(-3, 4), 0, sensor.rows - 1)]
        row, column = _nearest_ray(sensor, seen_m, azimuth, rows)

    low, high = np.sin(sensor.fan_rad).tolist()
    in_fan = (sine(height_m) >= low) & (sine(height_m) <= high)
    return Pixel(row, column, xp.sqrt(flat_m2 + height_m * height_m), in_fan, seen_m)


def _loop(start: int, stop: int, body: Callable[[int, Array], Array], carry: Array) -> Array:
    return functools.reduce(lambda value, turn: body(turn, value), range(start, stop), carry)


def project(sensor: Sensor, sweep: Sweep, world_m: Float[Array, "*n 3"], loop: Callable[..., Array] = _loop) -> Pixel:
    """The pixels in which one sweep sees world points.

    Under `jit`, pass `jax.lax.fori_loop` as `loop`: unrolled, XLA recomputes each turn within the later ones.
    """
    start_m, motion = transform(invert(sweep.world_from_start), world_m), sweep.end_from_start
    if motion is None:
        return look_up(sensor, start_m)

    def when_fired(column: Int[Array, "*n"]) -> Pixel:  # a point's column sets its time, and its time moves it
        return look_up(sensor, transform_partly(motion, column.astype(start_m.dtype) / (sensor.columns - 1), start_m))

    first = namespace(start_m).zeros(start_m.shape[:-1], "int32")
    return when_fired(loop(0, _SHUTTER_ITERATIONS, lambda _, column: when_fired(column).column, first))


def in_range(sensor: Sensor, range_m: Float[Array, "*n"]) -> Bool[Array, "*n"]:
    return (range_m >= sensor.min_range_m) & (range_m <= sensor.max_range_m)


def to_points(sensor: Sensor, range_m: Float[Array, "*b h w"]) -> Float[Array, "*b h w 3"]:
    """Each pixel's point in the sensor's frame at the instant that it fired."""
    return range_m[..., None] * sensor.rays + sensor.origin_z_m[:, None, None] * np.array([0, 0, 1], np.float32)


def to_world(sweep: Sweep, fraction: Float[Array, "*#n"], point_m: Float[Array, "*n 3"]) -> Float[Array, "*n 3"]:
    """Points that were measured at these fractions of a sweep."""
    if sweep.end_from_start is not None:
        point_m = transform_partly(invert(sweep.end_from_start), fraction, point_m)
    return transform(sweep.world_from_start, point_m)


def lift(sensor: Sensor, sweep: Sweep, range_m: Float[Array, "*b h w"]) -> Float[Array, "*b h w 3"]:
    """Each pixel's point in the world."""
    per_pixel = Sweep._make(None if pose is None else pose[..., None, None, :, :] for pose in sweep)
    return to_world(per_pixel, np.linspace(0, 1, sensor.columns, dtype=np.float32), to_points(sensor, range_m))


def inside_box(
    point_m: Float[Array, "*#n 3"], world_from_box: Float[Array, "*#n 4 4"], size_m: Float[Array, "*#n 3"]
) -> Bool[Array, "*n"]:
    """Whether world points lie in a box, or within a millimetre of it."""
    local_m = transform(invert(world_from_box), point_m)
    x, y, z = components(abs(local_m) <= size_m / 2 + 1e-3)
    return x & y & z

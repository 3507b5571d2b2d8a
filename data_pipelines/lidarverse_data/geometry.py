"""Between pixels and points, with motion within a sweep. Every function serves NumPy and `jax.numpy`.

A range image holds metres along each ray, and 0 where there is no return.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lidarverse_data.poses import (
    Array,
    Components,
    Sweep,
    components,
    dot,
    invert,
    namespace,
    transform,
    transform_partly,
)
from lidarverse_data.sensor import Sensor

_SHUTTER_ITERATIONS = 4
# atan(t) = t (a + b t^2 + c t^4) / (1 + d t^2 + e t^4) on [0, 1]: a minimax fit, within 2e-7.
_ARCTANGENT = 0.999997525, 0.655904716, 0.040551413, 0.989169082, 0.170822280


class Pixel(NamedTuple):
    """Where points fall in a range image."""

    row: Int[Array, "*n"]
    column: Int[Array, "*n"]
    range_m: Float[Array, "*n"]
    in_fan: Bool[Array, "*n"]  # false above and below the beams, where `row` is the outermost
    from_origin_m: Components  # the point as seen from its beam's origin, when the beam fired


def _loop(start: int, stop: int, body: Callable[[int, Array], Array], carry: Array) -> Array:
    return functools.reduce(lambda value, turn: body(turn, value), range(start, stop), carry)


@functools.lru_cache(maxsize=32)
def _rank_table(sensor: Sensor) -> tuple[float, int, np.ndarray]:
    """Bins over a ray's slope, so narrow that each holds at most one border between beams. No search is needed.

    A bin's value plus a position within the bin has the beam's rank, from the bottom up, as its whole part.
    Returns the bins in a unit of slope, the number of the first, and their values.
    """
    up = np.sort(sensor.elevation_rad)
    bins_per_unit = float(np.ceil(2 / np.diff(up).min()))
    borders = np.append(np.tan((up[1:] + up[:-1]) / 2) * bins_per_unit, np.inf)
    starts = np.arange(np.floor(borders[0]) - 1, borders[-2] + 2)
    below = np.searchsorted(borders, starts)
    return bins_per_unit, int(starts[0]), (below + np.maximum(1 - (borders[below] - starts), 0)).astype(np.float32)


def _entry(table: np.ndarray, index: Int[Array, "*n"]) -> Array:
    return namespace(index).take(table, index, mode="clip")


def _elevation_rank(sensor: Sensor, slope: Float[Array, "*n"]) -> Int[Array, "*n"]:
    xp = namespace(slope)
    bins_per_unit, first, table = _rank_table(sensor)
    position = slope * bins_per_unit - first
    # Beyond either end, the outermost bin holds no border. A whole bin must not carry into the rank by rounding.
    start = xp.where(position < len(table), xp.where(position > 0, position, 0), len(table)).astype(xp.int32)
    within = position - xp.floor(position)
    return (_entry(table, start) + xp.where(within < 0.9999, within, 0.9999)).astype(xp.int32)


def _azimuth(x: Float[Array, "*n"], y: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """`atan2(y, x)` to float32 precision. XLA's own is not vectorised on a CPU, where it would dominate projection.

    Its one division comes last and is used once, or XLA would split the loop there and compute `x` and `y` twice.
    """
    xp, (a, b, c, d, e), steep = namespace(x, y), _ARCTANGENT, abs(y) > abs(x)
    short, long = xp.where(steep, -x, y), xp.where(steep, y, x)
    long = xp.where(abs(long) > 1e-6, long, 1e-6)
    s, m = short * short, long * long
    axis = xp.where(steep, xp.copysign(np.pi / 2, y), xp.copysign(np.pi, y) * (x < 0))
    return axis + short * ((a * m + b * s) * m + c * s * s) / (long * ((m + d * s) * m + e * s * s))


def _column(sensor: Sensor, azimuth_rad: Float[Array, "*n"], row: Int[Array, "*n"]) -> Int[Array, "*n"]:
    xp, per_rad = namespace(azimuth_rad), sensor.columns / (2 * np.pi)
    first = (sensor.azimuth_rad[0] + sensor.row_offset_rad) * per_rad + 0.5
    first = ((first - sensor.columns / 2 - 1) % sensor.columns + sensor.columns / 2 + 1).astype(azimuth_rad.dtype)
    position = (first[0] if sensor.row_azimuth_offset_deg is None else _entry(first, row)) - azimuth_rad * per_rad
    return xp.fmod(position.astype(xp.int32), xp.int32(sensor.columns))  # `first` keeps the position positive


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


def look_up(sensor: Sensor, point_m: Float[Array, "*n 3"] | Components, loop: Callable[..., Array] = _loop) -> Pixel:
    """The nearest beam and column of points in the sensor's frame. For `loop`, see `project`."""
    x, y, z = components(point_m)
    xp, flat_m2, azimuth = namespace(x), x * x + y * y, _azimuth(x, y)
    upward = np.argsort(sensor.elevation_rad).astype(np.int32)
    per_flat_m = 1 / xp.sqrt(flat_m2 + 1e-12)
    if sensor.beam_origin_z_m is None:
        height_m, rank = z, _elevation_rank(sensor, z * per_flat_m)
    else:  # the origin depends on the row, and the row on the origin. The first guess is the mean origin
        origin_m = np.append(sensor.origin_z_m[upward], sensor.origin_z_m.mean())
        guess = xp.full(z.shape, sensor.rows, xp.int32)
        rank = loop(0, 3, lambda _, rank: _elevation_rank(sensor, (z - _entry(origin_m, rank)) * per_flat_m), guess)
        height_m = z - _entry(origin_m, rank)
    row = sensor.rows - 1 - rank if (np.diff(upward) == -1).all() else _entry(upward, rank)
    column = _column(sensor, azimuth, row)

    if sensor.irregular_rays is not None:
        rows = _entry(upward, rank[..., None] + np.arange(-3, 4))
        row, column = _nearest_ray(sensor, xp.stack([x, y, height_m], axis=-1), azimuth, rows)

    (low, high), range_m = np.sin(sensor.fan_rad).tolist(), xp.sqrt(flat_m2 + height_m * height_m)
    in_fan = (height_m >= low * range_m) & (height_m <= high * range_m)
    return Pixel(row, column, range_m, in_fan, (x, y, height_m))


def project(
    sensor: Sensor, sweep: Sweep, world_m: Float[Array, "*n 3"] | Components, loop: Callable[..., Array] = _loop
) -> Pixel:
    """The pixels in which one sweep sees world points.

    Under `jit`, pass `jax.lax.fori_loop` as `loop`: unrolled, XLA recomputes each turn within the later ones.
    """
    start_m, motion = transform(invert(sweep.world_from_start), components(world_m)), sweep.end_from_start
    if motion is None:
        return look_up(sensor, start_m, loop)

    def when_fired(column: Int[Array, "*n"]) -> Pixel:  # a point's column sets its time, and its time moves it
        fraction = sensor.sweep_fraction(column.astype(start_m[0].dtype))
        return look_up(sensor, transform_partly(motion, fraction, start_m), loop)

    first = namespace(*start_m).zeros(start_m[0].shape, "int32")
    return when_fired(loop(0, _SHUTTER_ITERATIONS, lambda _, column: when_fired(column).column, first))


def in_range(sensor: Sensor, range_m: Float[Array, "*n"]) -> Bool[Array, "*n"]:
    return (range_m >= sensor.min_range_m) & (range_m <= sensor.max_range_m)


def _along_rays(sensor: Sensor, range_m: Float[Array, "*b h w"]) -> Components:
    x, y, z = (range_m * np.ascontiguousarray(part) for part in components(sensor.rays))
    return x, y, z + sensor.origin_z_m[:, None]


def to_points(sensor: Sensor, range_m: Float[Array, "*b h w"]) -> Float[Array, "*b h w 3"]:
    """Each pixel's point in the sensor's frame at the instant that it fired."""
    return namespace(range_m).stack(_along_rays(sensor, range_m), axis=-1)


def to_world(sweep: Sweep, fraction: Float[Array, "*#n"], point_m: Float[Array, "*n 3"] | Components) -> Array:
    """Points that were measured at these fractions of a sweep."""
    if sweep.end_from_start is not None:
        point_m = transform_partly(invert(sweep.end_from_start), fraction, point_m)
    return transform(sweep.world_from_start, point_m)


def lift_components(sensor: Sensor, sweep: Sweep, range_m: Float[Array, "*b h w"]) -> Components:
    """Each pixel's point in the world."""
    per_pixel = Sweep._make(None if pose is None else pose[..., None, None, :, :] for pose in sweep)
    fraction = sensor.sweep_fraction(np.arange(sensor.columns)).astype(np.float32)
    return to_world(per_pixel, fraction, _along_rays(sensor, range_m))


def lift(sensor: Sensor, sweep: Sweep, range_m: Float[Array, "*b h w"]) -> Float[Array, "*b h w 3"]:
    parts = lift_components(sensor, sweep, range_m)
    return namespace(*parts).stack(parts, axis=-1)


def inside_box(
    point_m: Float[Array, "*#n 3"] | Components, world_from_box: Float[Array, "*#n 4 4"], size_m: Float[Array, "*#n 3"]
) -> Bool[Array, "*n"]:
    """Whether world points lie in a box, or within a millimetre of it."""
    local_m = transform(invert(world_from_box), components(point_m))
    x, y, z = (abs(part) <= side / 2 + 1e-3 for part, side in zip(local_m, components(size_m), strict=True))
    return x & y & z

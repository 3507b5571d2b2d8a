"""One sweep as points, and its way to a range image and back."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from lidarverse_data.geometry import in_range, look_up, to_points
from lidarverse_data.poses import components, dot
from lidarverse_data.sensor import Sensor

_FARTHEST_M = 1e9
_RAD_PER_M = 2e-6  # of two returns along one ray, the nearer wins in spite of rounding


@functools.lru_cache(maxsize=8)
def _pixel_tables(sensor: Sensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's row, column and time."""
    row, column = np.indices(sensor.shape, np.int16)
    return row, column, (sensor.sweep_fraction(column.astype(int)) / sensor.rate_hz).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _ray_components(sensor: Sensor) -> np.ndarray:
    return np.ascontiguousarray(sensor.rays.reshape(-1, 3).T)


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """Points in the sensor's frame, with no point for a missing return. A field that is unknown is `None`."""

    points_m: Float[np.ndarray, "n 3"]
    intensity: Float[np.ndarray, " n"] | None = None
    row: Int[np.ndarray, " n"] | None = None  # the beam, as its source numbers it
    column: Int[np.ndarray, " n"] | None = None
    time_s: Float[np.ndarray, " n"] | None = None  # since the start of the sweep
    measured: Bool[np.ndarray, " n"] | None = None  # false for a point that a model made

    def __len__(self) -> int:
        return len(self.points_m)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, **{name: x[which] for name, x in vars(self).items() if x is not None})

    def returns(self) -> Self:
        """Without the points that stand for missing returns, by being zero or not being numbers."""
        x, y, z = components(self.points_m)
        size_m = np.maximum(np.maximum(abs(x), abs(y)), abs(z))
        kept = (size_m > 0) & (size_m < _FARTHEST_M)
        return self if kept.all() else self[kept]

    def winners(self, sensor: Sensor) -> tuple[Float[np.ndarray, "h w"], Int[np.ndarray, "h w"]]:
        """The range image, and the point that each pixel has its range from."""
        pixel = look_up(sensor, tuple(np.ascontiguousarray(self.points_m.T, np.float32)))
        index, count = pixel.row * sensor.columns + pixel.column, sensor.rows * sensor.columns
        per_m = 1 / np.maximum(pixel.range_m, 1e-6)
        x, y, z = (
            part * per_m - ray.take(index)
            for part, ray in zip(pixel.from_origin_m, _ray_components(sensor), strict=True)
        )
        miss_rad = np.sqrt(dot((x, y, z), (x, y, z))) + _RAD_PER_M * pixel.range_m
        index = np.where(pixel.in_fan & in_range(sensor, pixel.range_m), index, count)
        least_rad, winner = np.full(count + 1, np.inf, np.float32), np.full(count + 1, len(self))
        np.minimum.at(least_rad, index, miss_rad.astype(np.float32, copy=False))
        (won,) = np.nonzero(miss_rad.astype(np.float32, copy=False) == least_rad.take(index))
        winner[index.take(won)] = won
        winner = winner[:-1].reshape(sensor.shape)
        return in_pixels(pixel.range_m, winner).astype(np.float32), winner

    def range_image(self, sensor: Sensor) -> Float[np.ndarray, "h w"]:
        """Each pixel takes the point closest to its ray; the nearest in range would fatten what stands in front.

        Points outside the sensor's fan or range are dropped.
        """
        return self.winners(sensor)[0]

    def on_grid(self, sensor: Sensor) -> Self:
        """Through the sensor's range image and back. Each pixel keeps its point's intensity, time and origin."""
        range_m, winner = self.winners(sensor)
        kept = {
            name: field[winner[range_m > 0]]
            for name in ("intensity", "time_s", "measured")
            if (field := vars(self)[name]) is not None
        }
        return dataclasses.replace(self.from_range_image(sensor, range_m, measured=True), **kept)

    @classmethod
    def from_range_image(cls, sensor: Sensor, range_m: Float[np.ndarray, "h w"], *, measured: bool) -> Self:
        pixel = np.flatnonzero(range_m > 0)
        row, column, time_s = (table.take(pixel) for table in _pixel_tables(sensor))
        points_m = to_points(sensor, range_m).reshape(-1, 3).take(pixel, axis=0).astype(np.float32, copy=False)
        return cls(points_m, None, row, column, time_s, np.full(len(pixel), measured))


def nearest_pixels(among: Bool[np.ndarray, "h w"]) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel, the row and column of the nearest among some. Columns wrap."""
    from scipy import ndimage

    columns, margin = among.shape[1], among.shape[1] // 2
    empty = ~np.pad(among, ((0, 0), (margin, margin)), "wrap")
    row, column = ndimage.distance_transform_edt(empty, return_distances=False, return_indices=True)[
        ..., margin:-margin
    ]
    return row, (column - margin) % columns


def in_pixels(values: np.ndarray, winner: Int[np.ndarray, "h w"]) -> np.ndarray:
    """A value for each point as an image, from `Scan.winners`. A pixel with no return is 0."""
    return np.pad(values, (0, 1)).take(winner)

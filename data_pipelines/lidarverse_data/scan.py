"""One sweep as points, and its way to a range image and back."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from lidarverse_data.geometry import in_range, look_up, to_points
from lidarverse_data.sensor import Sensor


@functools.lru_cache(maxsize=8)
def _pixel_tables(sensor: Sensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's row, column and time."""
    row, column = np.indices(sensor.shape, np.int16)
    return row, column, (column / ((sensor.columns - 1) * sensor.rate_hz)).astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """Points in the sensor's frame, with no point for a missing return. A field that is unknown is `None`."""

    points_m: Float[np.ndarray, "n 3"]
    intensity: Float[np.ndarray, " n"] | None = None
    row: Int[np.ndarray, " n"] | None = None
    column: Int[np.ndarray, " n"] | None = None
    time_s: Float[np.ndarray, " n"] | None = None  # since the start of the sweep
    measured: Bool[np.ndarray, " n"] | None = None  # false for a point that a model made

    def __len__(self) -> int:
        return len(self.points_m)

    def finite(self) -> Self:
        """Without the points that stand for missing returns by not being numbers."""
        kept = np.isfinite(self.points_m).all(axis=1)
        if kept.all():
            return self
        return dataclasses.replace(
            self, **{name: field[kept] for name, field in vars(self).items() if field is not None}
        )

    def _winners(self, sensor: Sensor) -> tuple[Float[np.ndarray, "h w"], Int[np.ndarray, "h w"]]:
        pixel = look_up(sensor, self.points_m)
        (seen,) = np.nonzero(pixel.in_fan & in_range(sensor, pixel.range_m))
        index, range_m = pixel.row[seen] * sensor.columns + pixel.column[seen], pixel.range_m[seen].astype(np.float32)
        image = np.full(sensor.rows * sensor.columns, np.inf, np.float32)
        np.minimum.at(image, index, range_m)
        winner, won = np.zeros(len(image), np.int64), range_m == image[index]
        winner[index[won]] = seen[won]
        return np.where(np.isfinite(image), image, 0).reshape(sensor.shape), winner.reshape(sensor.shape)

    def range_image(self, sensor: Sensor) -> Float[np.ndarray, "h w"]:
        """The nearest point wins each pixel. Points outside the sensor's fan or range are dropped."""
        return self._winners(sensor)[0]

    def on_grid(self, sensor: Sensor) -> Self:
        """Through the sensor's range image and back. Each pixel keeps its point's intensity and origin."""
        range_m, winner = self._winners(sensor)
        kept = {
            name: field[winner[range_m > 0]]
            for name in ("intensity", "measured")
            if (field := vars(self)[name]) is not None
        }
        return dataclasses.replace(self.from_range_image(sensor, range_m, measured=True), **kept)

    @classmethod
    def from_range_image(cls, sensor: Sensor, range_m: Float[np.ndarray, "h w"], *, measured: bool) -> Self:
        pixel = np.flatnonzero(range_m > 0)
        row, column, time_s = (table.take(pixel) for table in _pixel_tables(sensor))
        points_m = to_points(sensor, range_m).reshape(-1, 3).take(pixel, axis=0).astype(np.float32, copy=False)
        return cls(points_m, None, row, column, time_s, np.full(len(pixel), measured))

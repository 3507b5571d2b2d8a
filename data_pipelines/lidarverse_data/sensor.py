"""Spinning sensors: a table of beams and evenly spaced columns."""

import dataclasses
import functools
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError, reading
from lidarverse_data.poses import from_euler, rotate

MAX_ROWS = 1024
MAX_COLUMNS = 16384
_SAME_START_DEG = 6.0  # a real sensor's beams start about this far apart
_TABLES = resources.files("lidarverse_data") / "sensor_tables"


@dataclasses.dataclass(frozen=True)
class Sensor:
    """The rays of a range image. It is hashable, so it can be a static argument under `jit`.

    Column `j` looks along azimuth `first_azimuth_deg - 360 j / columns`. Columns fire in turn, over the whole sweep.
    """

    name: str
    elevation_deg: tuple[float, ...]  # one for each row, as a rule from the top down
    columns: int = 1024
    rate_hz: float = 10.0
    min_range_m: float = 2.5
    max_range_m: float = 100.0
    first_azimuth_deg: float = 180.0
    sweep_start_deg: float | None = None  # the azimuth that fires first, if it is not the first column's
    forward_deg: float = 0.0  # the azimuth of the vehicle's front
    row_azimuth_offset_deg: tuple[float, ...] | None = None
    beam_origin_z_m: tuple[float, ...] | None = None
    # Float32 directions of rays that stray from the tables. As bytes they stay hashable.
    irregular_rays: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        per_row = [t for t in (self.elevation_deg, self.row_azimuth_offset_deg, self.beam_origin_z_m) if t is not None]
        rules = {
            f"2 to {MAX_ROWS} beams": 2 <= self.rows <= MAX_ROWS,
            f"2 to {MAX_COLUMNS} columns": isinstance(self.columns, int) and 2 <= self.columns <= MAX_COLUMNS,
            "one finite value for each beam in each table": all(
                len(table) == self.rows and np.isfinite(table).all() for table in per_row
            ),
            "elevations within 89 degrees of level": all(abs(angle) < 89 for angle in self.elevation_deg),
            "elevations at least 0.001 degrees apart": bool((np.diff(np.sort(self.elevation_deg)) >= 1e-3).all()),
            "0 < min_range_m < max_range_m": 0 < self.min_range_m < self.max_range_m < np.inf,
            "a positive rate_hz": 0 < self.rate_hz < np.inf,
            "finite azimuths": np.isfinite([self.first_azimuth_deg, self.sweep_start_deg or 0, self.forward_deg]).all(),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"Sensor {self.name!r} ({self.rows}x{self.columns}) must have {rule}. Correct it.")

    @property
    def rows(self) -> int:
        return len(self.elevation_deg)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def start_deg(self) -> float:
        return self.first_azimuth_deg if self.sweep_start_deg is None else self.sweep_start_deg

    def sweep_fraction(self, column: Any) -> Any:
        """How far into the sweep these columns fire, from 0 to 1."""
        start = round((self.first_azimuth_deg - self.start_deg) / 360 * self.columns) % self.columns
        return (column - start + self.columns * (column < start) if start else column) / (self.columns - 1)

    def mounted(self, forward_deg: float, start_deg: float) -> Self:
        """The same view from the vehicle, in a frame that is turned about z, and with sweeps that start elsewhere."""
        turn_deg, rays = forward_deg - self.forward_deg, self.irregular_rays
        first_deg = self.first_azimuth_deg + turn_deg
        if rays and turn_deg:
            rays = rotate(from_euler(np.zeros(3), np.deg2rad(turn_deg)), self.rays).astype(np.float32).tobytes()
        elsewhere = abs((start_deg - first_deg + 180) % 360 - 180) > _SAME_START_DEG
        angles = {"first_azimuth_deg": first_deg, "sweep_start_deg": start_deg if elsewhere else None}
        return dataclasses.replace(self, forward_deg=forward_deg, irregular_rays=rays, **angles)  # type: ignore[arg-type]

    def mounted_like(self, other: "Sensor") -> Self:
        return self.mounted(other.forward_deg, other.start_deg)

    @functools.cached_property
    def elevation_rad(self) -> Float[np.ndarray, " h"]:
        return np.deg2rad(self.elevation_deg)

    @functools.cached_property
    def azimuth_rad(self) -> Float[np.ndarray, " w"]:
        return np.deg2rad(self.first_azimuth_deg) - 2 * np.pi * np.arange(self.columns) / self.columns

    @functools.cached_property
    def row_offset_rad(self) -> Float[np.ndarray, " h"]:
        return np.deg2rad(self.row_azimuth_offset_deg or np.zeros(self.rows))

    @functools.cached_property
    def origin_z_m(self) -> Float[np.ndarray, " h"]:
        return np.asarray(self.beam_origin_z_m or np.zeros(self.rows), np.float32)

    @functools.cached_property
    def fan_rad(self) -> tuple[float, float]:
        """The lowest and highest elevation seen: half a beam spacing past the outermost beams."""
        up = np.sort(self.elevation_rad)
        low, high = np.clip([1.5 * up[0] - 0.5 * up[1], 1.5 * up[-1] - 0.5 * up[-2]], -np.pi / 2, np.pi / 2)
        return float(low), float(high)

    @functools.cached_property
    def rays(self) -> Float[np.ndarray, "h w 3"]:
        """Unit directions in the sensor frame."""
        if self.irregular_rays is not None:
            return np.frombuffer(self.irregular_rays, np.float32).reshape(*self.shape, 3)
        up, around = self.elevation_rad[:, None], self.azimuth_rad + self.row_offset_rad[:, None]
        parts = np.broadcast_arrays(np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up))
        return np.stack(parts, axis=-1).astype(np.float32)

    @classmethod
    def from_rays(cls, rays: Float[np.ndarray, "h w 3"], name: str = "custom", **settings: Any) -> Self:
        """The sensor with these unit rays, whose columns run clockwise."""
        x, y, z = np.moveaxis(rays.astype(np.float64), -1, 0)
        azimuth = np.arctan2(y, x)
        turn = 2 * np.pi * np.arange(rays.shape[1]) / rays.shape[1]
        first = np.angle(np.exp(1j * (azimuth + turn)).mean(axis=1))
        offset = np.angle(np.exp(1j * (first - first[0])))
        regular = cls(
            name,
            tuple(np.rad2deg(np.arcsin(z).mean(axis=1)).tolist()),
            rays.shape[1],
            first_azimuth_deg=float(np.rad2deg(first[0])),
            row_azimuth_offset_deg=tuple(np.rad2deg(offset).tolist()) if np.abs(offset).max() > 1e-6 else None,
            **settings,
        )
        if np.linalg.norm(regular.rays - rays, axis=-1).max() <= 1e-3:
            return regular
        return dataclasses.replace(regular, irregular_rays=rays.astype(np.float32).tobytes())

    def to_json(self) -> dict[str, Any]:
        fields = {
            name: list(v) if isinstance(v, tuple) else v
            for name, v in dataclasses.asdict(self).items()
            if v is not None
        }
        return fields | ({"irregular_rays": self.rays.tolist()} if self.irregular_rays else {})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        values: dict[str, Any] = {"name": str(fields.get("name") or "custom")}
        for name, value in fields.items():
            if name == "irregular_rays":
                values[name] = np.asarray(value, np.float32).tobytes()
            elif name not in ("name", "source") and value is not None:
                values[name] = tuple(map(float, value)) if isinstance(value, list | tuple) else float(value)
        if "columns" in values and values["columns"].is_integer():
            values["columns"] = int(values["columns"])
        return cls(**values)


def sensor_names() -> list[str]:
    return sorted(table.name.removesuffix(".json") for table in _TABLES.iterdir())


def load_sensor(source: Sensor | str | os.PathLike[str]) -> Sensor:
    """A built-in sensor by name, or the one that a JSON file describes."""
    if isinstance(source, Sensor):
        return source
    name = str(source).lower()
    file = _TABLES / f"{name}.json" if name in sensor_names() else Path(source)
    if not file.is_file():
        raise InputError(f"No sensor {str(source)!r}; expected a JSON file or one of {', '.join(sensor_names())}.")
    with reading(file, "a JSON object with elevation_deg and the other fields of a sensor"):
        return Sensor.from_json(json.loads(file.read_bytes()))

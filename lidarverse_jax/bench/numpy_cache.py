"""The voxel cache's peer: the same rules in vectorised NumPy, with the voxels sorted by a packed key.

It shares no logic with the cache or its geometry, so it is also a reference for both. Points are (3, n).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.voxel_cache import CacheConfig

Points = Float[np.ndarray, "3 n"]


def _by_column(motion: np.ndarray, columns: int) -> Float[np.ndarray, "3 4 columns"]:
    """The share of a motion that has happened when each column fires."""
    share = np.linspace(0, 1, columns)[:, None]
    turns = Rotation.from_rotvec(share * Rotation.from_matrix(motion[:3, :3]).as_rotvec()).as_matrix()
    parts = np.concatenate([turns, (share * motion[:3, 3])[..., None]], axis=-1)
    return np.ascontiguousarray(np.moveaxis(parts, 0, -1), np.float32)


def _moved(row: Float[np.ndarray, "4 columns"], column: Int[np.ndarray, " n"], p: Points) -> Float[np.ndarray, " n"]:
    return row[0].take(column) * p[0] + row[1].take(column) * p[1] + row[2].take(column) * p[2] + row[3].take(column)


def _column(sensor: Sensor, x: np.ndarray, y: np.ndarray) -> Int[np.ndarray, " n"]:
    turned = (float(sensor.azimuth_rad[0]) - np.arctan2(y, x)) * (sensor.columns / (2 * np.pi))
    return np.rint(turned).astype(np.intp) % sensor.columns


def _project(sensor: Sensor, pose: np.ndarray, motion: np.ndarray, world_m: Points) -> tuple[np.ndarray, ...]:
    """Rows, columns, ranges, and the points as their beams see them."""
    start_m, partly = pose[:3, :3].T @ (world_m - pose[:3, 3:]), _by_column(motion, sensor.columns)
    column = _column(sensor, start_m[0], start_m[1])
    for _ in range(4):
        fired, x, y = column, _moved(partly[0], column, start_m), _moved(partly[1], column, start_m)
        column = _column(sensor, x, y)
    z, flat_m, order = _moved(partly[2], fired, start_m), np.sqrt(x * x + y * y), np.argsort(sensor.elevation_rad)
    up = sensor.elevation_rad[order].astype(np.float32)
    origin_m = sensor.origin_z_m.mean()
    for _ in range(1 if sensor.beam_origin_z_m is None else 3):
        row = order[np.searchsorted((up[1:] + up[:-1]) / 2, np.arctan2(z - origin_m, flat_m))]
        origin_m = sensor.origin_z_m[row]
    z = z - origin_m
    return row, column, np.sqrt(flat_m * flat_m + z * z), np.stack([x, y, z])


class _Entries(NamedTuple):
    key: Int[np.ndarray, " n"]
    point_m: Points
    observations: Int[np.ndarray, " n"]
    misses: Int[np.ndarray, " n"]
    age: Int[np.ndarray, " n"]  # updates since the last hit

    def only(self, index: np.ndarray) -> "_Entries":
        return _Entries._make(field.take(index, axis=-1) for field in self)


@dataclasses.dataclass
class NumpyCache:
    """For sensors whose rows share their azimuths, with frames as the unit of observation."""

    config: CacheConfig
    sensor: Sensor
    entries: _Entries = _Entries(np.zeros(0, np.int64), np.zeros((3, 0), np.float32), *np.zeros((3, 0), np.int32))

    @property
    def confirmed(self) -> int:
        return int((self.entries.observations >= self.config.min_observations).sum())

    def _in_reach(self, poses: np.ndarray) -> Int[np.ndarray, " n"]:
        x, y, _ = self.entries.point_m
        near = np.any([(x - p[0, 3]) ** 2 + (y - p[1, 3]) ** 2 <= self.config.radius_m**2 for p in poses], axis=0)
        return np.flatnonzero(near & (self.entries.observations >= self.config.min_observations))

    def render(self, poses: np.ndarray, motions: np.ndarray) -> Float[np.ndarray, "t h w"]:
        point_m, sensor, images = self.entries.point_m.take(self._in_reach(poses), axis=1), self.sensor, []
        for pose, motion in zip(poses, motions, strict=True):
            row, column, range_m, _ = _project(sensor, pose, motion, point_m)
            range_m[(range_m < sensor.min_range_m) | (range_m > sensor.max_range_m)] = np.inf
            images.append(np.full(sensor.rows * sensor.columns, np.inf, np.float32))
            np.minimum.at(images[-1], row * sensor.columns + column, range_m)
        return np.nan_to_num(images, posinf=0).reshape(-1, *sensor.shape)

    def _clear(self, pose: np.ndarray, motion: np.ndarray, scan_m: np.ndarray) -> None:
        c, sensor, index = self.config, self.sensor, self._in_reach(pose[None])
        row, column, range_m, seen_m = _project(sensor, pose, motion, self.entries.point_m.take(index, axis=1))
        ray = sensor.rays.reshape(-1, 3).T.take(row * sensor.columns + column, axis=1)
        along_m = (seen_m * ray).sum(axis=0)
        on_beam = ((seen_m - along_m * ray) ** 2).sum(axis=0) <= (3**0.5 / 2 * c.voxel_m + 0.1) ** 2
        tested = on_beam & (along_m > 0) & (range_m >= sensor.min_range_m) & (range_m <= sensor.max_range_m)
        framed_m = np.pad(np.where(scan_m > 0, scan_m, np.inf), ((1, 1), (0, 0)), "edge")
        framed_m = np.pad(framed_m, ((0, 0), (1, 1)), "wrap")
        around = (np.arange(3)[:, None] * framed_m.shape[1] + np.arange(3)).reshape(9, 1)
        beyond_m = framed_m.take(around + (row * framed_m.shape[1] + column)[tested]) - range_m[tested]
        least_m, index = beyond_m.min(axis=0), index[tested]
        self.entries.misses[index[np.isfinite(least_m) & (least_m > c.margin_m)]] += 1
        self.entries.misses[index[np.abs(beyond_m).min(axis=0) <= c.margin_m]] = 0
        self.entries = self.entries.only(np.flatnonzero(self.entries.misses < c.misses_to_remove))

    def _hits(self, pose: np.ndarray, motion: np.ndarray, scan_m: np.ndarray) -> _Entries:
        """One entry for each voxel that a scan hits, from its last pixel there."""
        row, column = (index[::-1] for index in np.nonzero(scan_m > 0))
        local_m = scan_m[row, column] * self.sensor.rays[row, column].T
        local_m[2] += self.sensor.origin_z_m[row]
        start_m = np.stack([_moved(r, column, local_m) for r in _by_column(np.linalg.inv(motion), self.sensor.columns)])
        world_m = pose[:3, :3] @ start_m + pose[:3, 3:]
        x, y, z = np.floor(world_m / np.float32(self.config.voxel_m)).astype(np.int64) + 2**20
        key, last = np.unique(x << 42 | y << 21 | z, return_index=True)
        return _Entries(key, world_m[:, last], np.ones(len(key), np.int32), *np.zeros((2, len(key)), np.int32))

    def update(self, poses: np.ndarray, motions: np.ndarray, range_m: Float[np.ndarray, "t h w"]) -> None:
        frames = list(zip(poses, motions, range_m, strict=True))
        self._clear(*frames[-1])
        parts = self.entries._replace(age=self.entries.age + 1), *(self._hits(*frame) for frame in frames)
        merged = _Entries._make(np.concatenate(fields, axis=-1) for fields in zip(*parts, strict=True))
        order = np.argsort(merged.key, kind="stable")
        starts = np.flatnonzero(np.diff(merged.key[order], prepend=-1))
        observations = np.add.reduceat(merged.observations[order], starts)
        newest = merged.only(order[np.append(starts[1:], len(order)) - 1])._replace(observations=observations)
        lives = (observations >= self.config.min_observations) | (newest.age < self.config.candidate_updates)
        self.entries = newest.only(np.flatnonzero(lives))

"""The voxel cache: one measured point for each voxel that enough scans have hit.

Confirmed voxels lie in the order of their confirmation, so a chunk of them comes from one place. Each chunk keeps its
bounds on the ground plane, and rendering and the free-space test visit only the chunks in reach. Unconfirmed voxels,
most of which expire at once, never enter the table.
"""

import dataclasses
import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import in_range, lift, project
from lidarverse_data.poses import Sweep, dot
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.hash_table import HashTable, last_with_same_key
from lidarverse_jax.rendering.loops import for_each
from lidarverse_jax.rendering.points import CHUNK, Canvas, RangeImages, blank, draw_points, shifted


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """The defaults are those of the released four-step model."""

    voxel_m: float = 0.10
    radius_m: float = 100.0
    min_observations: int = 2
    unit: Literal["frame", "block"] = "frame"  # what counts as one observation
    candidate_updates: int = 1  # an unconfirmed voxel is lost after this many updates without a hit
    clear_free_space: bool = True
    margin_m: float = 0.75
    misses_to_remove: int = 2
    include_latest: bool = False  # also draw the newest scan, whole and unvoxelised

    def frozen(self) -> Self:
        """Keep the newest point of every voxel that any scan hit."""
        return dataclasses.replace(self, min_observations=1, clear_free_space=False, include_latest=False)


class VoxelCache(NamedTuple):
    table: HashTable
    point_m: Float[Array, "capacity 3"]
    observations: Int[Array, " capacity"]  # 0 for an unused or removed voxel
    misses: Int[Array, " capacity"]
    source_frame: Int[Array, " capacity"]
    bounds_m: Float[Array, "chunks 4"]  # the least x, y, -x and -y of each chunk
    candidate_key: Int[Array, "updates n 3"]  # the newest update last
    candidate_observations: Int[Array, "updates n"]
    latest_m: Float[Array, "pixels 3"]
    latest_valid: Bool[Array, " pixels"]
    frames: Int[Array, ""]  # how many have been inserted
    overflow: Int[Array, ""]  # confirmations that found the table full

    @classmethod
    def empty(cls, config: CacheConfig, sensor: Sensor, capacity: int, block_frames: int = 4) -> Self:
        """A cache for updates of `block_frames` scans. The capacity is rounded up to whole chunks."""
        chunks, pixels = -(-capacity // CHUNK), sensor.rows * sensor.columns
        capacity, candidates = chunks * CHUNK, (config.candidate_updates, block_frames * pixels)
        return cls(
            table=HashTable.empty(capacity),
            point_m=jnp.zeros((capacity, 3), jnp.float32),
            observations=jnp.zeros(capacity, jnp.int32),
            misses=jnp.zeros(capacity, jnp.int32),
            source_frame=jnp.zeros(capacity, jnp.int32),
            bounds_m=jnp.full((chunks, 4), jnp.inf, jnp.float32),
            candidate_key=jnp.zeros((*candidates, 3), jnp.int32),
            candidate_observations=jnp.zeros(candidates, jnp.int32),
            latest_m=jnp.zeros((pixels, 3), jnp.float32),
            latest_valid=jnp.zeros(pixels, bool),
            frames=jnp.zeros((), jnp.int32),
            overflow=jnp.zeros((), jnp.int32),
        )


def _as_bounds(point_m: Float[Array, "n 3"]) -> Float[Array, "n 4"]:
    return jnp.concatenate([point_m[:, :2], -point_m[:, :2]], axis=-1)


def _within(bounds_m: Float[Array, "n 4"], poses: Float[Array, "t 4 4"], radius_m: float) -> Bool[Array, "t n"]:
    gap_m = jnp.maximum(bounds_m - _as_bounds(poses[:, :3, 3])[:, None], 0)
    return (gap_m[..., 0] + gap_m[..., 2]) ** 2 + (gap_m[..., 1] + gap_m[..., 3]) ** 2 <= radius_m**2


def chunks_in_reach(cache: VoxelCache, config: CacheConfig, poses: Float[Array, "t 4 4"]) -> Bool[Array, " chunks"]:
    # A voxel's point may have moved within the voxel since the bounds were taken.
    return _within(cache.bounds_m, poses, config.radius_m + 2 * config.voxel_m).any(axis=0)


def _chunk(array: Array, chunk: Int[Array, ""]) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, chunk * CHUNK, CHUNK)


def render(cache: VoxelCache, config: CacheConfig, sensor: Sensor, sweeps: Sweep, *, clip_to_fan: bool) -> Canvas:
    """Draw, for each sweep, the confirmed voxels within the radius of any of them."""

    def draw(canvas: Canvas, point_m: Array, valid: Array) -> Canvas:
        near = _within(_as_bounds(point_m), sweeps.world_from_start, config.radius_m).any(axis=0)
        return draw_points(canvas, sensor, sweeps, point_m, valid & near, clip_to_fan=clip_to_fan)

    def draw_chunk(chunk: Array, live: Array, canvas: Canvas) -> Canvas:
        return draw(canvas, _chunk(cache.point_m, chunk), live & (_chunk(cache.observations, chunk) > 0))

    canvas = for_each(chunks_in_reach(cache, config, sweeps.world_from_start), draw_chunk, blank(sensor, sweeps))
    return draw(canvas, cache.latest_m, cache.latest_valid) if config.include_latest else canvas


def clear_free_space(
    cache: VoxelCache, config: CacheConfig, sensor: Sensor, sweep: Sweep, range_m: Float[Array, "h w"], enabled: Array
) -> VoxelCache:
    """Count a miss against each voxel that the scan sees through, and remove those with too many."""
    pose = sweep.world_from_start[None]
    returns_m = jnp.where(range_m > 0, range_m, jnp.inf)
    around_m = jnp.stack([shifted(returns_m, i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)], axis=-1)
    gate_m = math.sqrt(3) / 2 * config.voxel_m + 0.1

    def test_chunk(chunk: Array, live: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        point_m, observations, misses = (_chunk(array, chunk) for array in (cache.point_m, *counts))
        pixel = project(sensor, sweep, point_m, jax.lax.fori_loop)
        ray = jnp.asarray(sensor.rays)[pixel.row, pixel.column]
        along_m = dot(pixel.from_origin_m, ray)
        off_beam_m = pixel.from_origin_m - along_m[:, None] * ray
        tested = live & (observations > 0) & _within(_as_bounds(point_m), pose, config.radius_m)[0]
        tested &= in_range(sensor, pixel.range_m) & (along_m > 0) & (dot(off_beam_m, off_beam_m) <= gate_m**2)
        beyond_m = around_m[pixel.row, pixel.column] - pixel.range_m[:, None]
        supported = tested & (jnp.abs(beyond_m).min(axis=-1) <= config.margin_m)
        least_m = beyond_m.min(axis=-1)
        misses = jnp.where(supported, 0, misses + (tested & jnp.isfinite(least_m) & (least_m > config.margin_m)))
        observations = jnp.where(misses >= config.misses_to_remove, 0, observations)
        put = jax.lax.dynamic_update_slice_in_dim
        return put(counts[0], observations, chunk * CHUNK, 0), put(counts[1], misses, chunk * CHUNK, 0)

    wanted = enabled & chunks_in_reach(cache, config, pose)
    observations, misses = for_each(wanted, test_chunk, (cache.observations, cache.misses))
    return cache._replace(observations=observations, misses=misses)


def _insert(
    cache: VoxelCache, config: CacheConfig, world_m: Float[Array, "t p 3"], hit: Bool[Array, "t p"], valid: Array
) -> VoxelCache:
    frames, pixels = hit.shape
    point_m, frame = world_m.reshape(-1, 3), jnp.repeat(jnp.arange(frames), pixels)
    key = jnp.floor(point_m / config.voxel_m).astype(jnp.int32)
    waiting = cache.candidate_observations.ravel()

    # Candidates go first, so the last new point in a voxel speaks for it. `heir` is negative if there is none.
    keys = jnp.concatenate([cache.candidate_key.reshape(-1, 3), key])
    last = last_with_same_key(keys, jnp.concatenate([waiting > 0, hit.ravel()])) - len(waiting)
    heir, speaker = last[: len(waiting)], last[len(waiting) :]
    speaks = speaker == jnp.arange(len(key))
    seen = jnp.zeros((frames, len(key)), jnp.int32).at[frame, speaker].set(1, mode="drop")
    observations = seen.sum(axis=0) if config.unit == "frame" else seen.max(axis=0)
    observations = observations.at[jnp.where(heir < 0, len(key), heir)].add(waiting, mode="drop")

    capacity = cache.table.capacity
    entry = cache.table.find(key, speaks)
    before = cache.observations.at[entry].get(mode="fill", fill_value=0)
    observations += before
    confirmed = speaks & ((before > 0) | (observations >= config.min_observations))
    table, added = cache.table.add(key, confirmed & (entry == capacity))  # a removed voxel gets its old entry back
    entry = jnp.where(confirmed, jnp.minimum(entry, added), capacity)

    def aged(old: Array, new: Array) -> Array:
        return jnp.where(valid.any(), jnp.concatenate([old[1:], new[None]]), old)

    still_waiting = jnp.where(heir < 0, waiting, 0).reshape(cache.candidate_observations.shape)
    return cache._replace(
        table=table,
        point_m=cache.point_m.at[entry].set(point_m, mode="drop"),
        observations=cache.observations.at[entry].set(observations, mode="drop"),
        misses=cache.misses.at[entry].set(0, mode="drop"),
        source_frame=cache.source_frame.at[entry].set(cache.frames + jnp.cumsum(valid)[frame] - 1, mode="drop"),
        bounds_m=cache.bounds_m.at[added // CHUNK].min(_as_bounds(point_m), mode="drop"),
        candidate_key=aged(cache.candidate_key, key),
        candidate_observations=aged(still_waiting, jnp.where(speaks & ~confirmed, observations, 0)),
        frames=cache.frames + valid.sum(),
        overflow=cache.overflow + (confirmed & (entry == capacity)).sum(),
    )


def update(
    cache: VoxelCache,
    config: CacheConfig,
    sensor: Sensor,
    sweeps: Sweep,
    range_m: RangeImages,
    valid: Bool[Array, " t"],
    moving: Bool[Array, "t h w"] | None = None,
) -> VoxelCache:
    """Test free space with the last valid frame, then insert the valid frames. With none, nothing changes.

    `moving` pixels count as having no return, except in the layer of the newest scan, where they leave no trail.
    """
    range_m = jnp.where(jnp.isfinite(range_m) & valid[:, None, None], range_m, 0)
    static_m = range_m if moving is None else jnp.where(moving, 0, range_m)
    world_m = lift(sensor, sweeps, range_m).reshape(len(valid), -1, 3)
    last = jnp.where(valid, jnp.arange(len(valid)), 0).max()
    if config.clear_free_space:
        sweep = jax.tree.map(lambda pose: pose[last], sweeps)
        cache = clear_free_space(cache, config, sensor, sweep, static_m[last], valid.any())
    if config.include_latest:
        cache = cache._replace(
            latest_m=jnp.where(valid.any(), world_m[last], cache.latest_m),
            latest_valid=jnp.where(valid.any(), range_m[last].ravel() > 0, cache.latest_valid),
        )
    return _insert(cache, config, world_m, static_m.reshape(len(valid), -1) > 0, valid)

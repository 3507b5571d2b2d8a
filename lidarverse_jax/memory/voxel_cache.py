"""The voxel cache: one measured point for each voxel that enough scans have hit.

An update hashes only its own points. The confirmed voxels near them, and the candidates of earlier updates, look
themselves up in that table, so the cost follows what is in reach. Most candidates expire at once and are never stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import in_range, lift_components, project
from lidarverse_data.poses import Components, Sweep, components, dot
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.hash_table import HashTable, Keys, key_of
from lidarverse_jax.memory.voxel_store import Voxels, VoxelStore, as_bounds, bounds_of, relative_to
from lidarverse_jax.rendering.loops import Turn, for_each, take
from lidarverse_jax.rendering.points import Canvas, RangeImages, blank, draw_points
from lidarverse_jax.rendering.shading import shade_of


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
    enabled: bool = True  # else the networks are given no geometry

    def frozen(self) -> Self:
        """Keep the newest point of every voxel that any scan hit."""
        return dataclasses.replace(self, min_observations=1, clear_free_space=False, include_latest=False)


class Points(NamedTuple):
    point_m: Components
    observations: Int[Array, "*n"]  # 0 where there is none
    shade: Int[Array, "*n"] | None = None

    @classmethod
    def none(cls, *shape: int, shaded: bool) -> Self:
        x, y, z = (jnp.zeros(shape, jnp.float32) for _ in range(3))
        return cls((x, y, z), *(jnp.zeros(shape, jnp.int32) for _ in range(1 + shaded)))


class VoxelCache(NamedTuple):
    store: VoxelStore
    candidates: Points  # (updates, pixels of an update), the newest update last
    latest: Points | None  # the newest scan, if the configuration draws it
    frames: Int[Array, ""]  # how many have been inserted
    overflow: Int[Array, ""]  # voxels that were lost for want of room, other than those far behind

    @classmethod
    def empty(
        cls, config: CacheConfig, sensor: Sensor, capacity: int, block_frames: int = 4, shaded: bool = False
    ) -> Self:
        """A cache for updates of `block_frames` scans."""
        pixels = sensor.rows * sensor.columns
        return cls(
            store=VoxelStore.empty(capacity, shaded=shaded),
            candidates=Points.none(config.candidate_updates, block_frames * pixels, shaded=shaded),
            latest=Points.none(pixels, shaded=shaded) if config.include_latest else None,
            frames=jnp.zeros((), jnp.int32),
            overflow=jnp.zeros((), jnp.int32),
        )


def _key(config: CacheConfig, point_m: Components) -> Keys:
    return key_of(*(jnp.floor(part / config.voxel_m).astype(jnp.int32) for part in point_m))


def move_origin(cache: VoxelCache, to_m: Float[Array, " 3"]) -> VoxelCache:
    """The same geometry about a new origin. Move it by whole voxels, so that their grid stays where it is."""

    def moved(points: Points) -> Points:
        return points._replace(point_m=relative_to(points.point_m, to_m))

    store = cache.store.move_origin(to_m)
    return cache._replace(store=store, candidates=moved(cache.candidates), latest=cache.latest and moved(cache.latest))


def _within(point_m: Components, poses: Float[Array, "t 4 4"], radius_m: float) -> Bool[Array, "*n"]:
    gaps_m2 = [(point_m[0] - pose[0, 3]) ** 2 + (point_m[1] - pose[1, 3]) ** 2 for pose in poses]
    return functools.reduce(jnp.logical_or, [gap_m2 <= radius_m**2 for gap_m2 in gaps_m2])


def chunks_in_reach(cache: VoxelCache, config: CacheConfig, poses: Float[Array, "t 4 4"]) -> Bool[Array, " chunks"]:
    return cache.store.near(as_bounds(poses[:, :3, 3]), config.radius_m + 2 * config.voxel_m)


def render(cache: VoxelCache, config: CacheConfig, sensor: Sensor, sweeps: Sweep, *, clip_to_fan: bool) -> Canvas:
    """Draw, for each sweep, the confirmed voxels within the radius of any of them."""

    def draw(canvas: Canvas, points: Points) -> Canvas:
        valid = (points.observations > 0) & _within(points.point_m, sweeps.world_from_start, config.radius_m)
        return draw_points(canvas, sensor, sweeps, points.point_m, valid, clip_to_fan=clip_to_fan, shade=points.shade)

    def draw_chunks(turn: Turn, canvas: Canvas) -> Canvas:
        voxels = jax.tree.map(turn.take, cache.store.voxels)
        points = Points(voxels.point_m, voxels.observations * turn.live[:, None], voxels.shade)
        return draw(canvas, jax.tree.map(jnp.ravel, points))

    canvas = for_each(chunks_in_reach(cache, config, sweeps.world_from_start), draw_chunks, blank(sensor, sweeps))
    return draw(canvas, cache.latest) if cache.latest and config.include_latest else canvas


def clear_free_space(
    cache: VoxelCache, config: CacheConfig, sensor: Sensor, sweep: Sweep, range_m: Float[Array, "h w"], enabled: Array
) -> VoxelCache:
    """Count a miss against each voxel that the scan sees through, and remove those with too many."""
    pose = sweep.world_from_start[None]
    framed_m = jnp.pad(jnp.where(range_m > 0, range_m, jnp.inf), ((1, 1), (0, 0)), "edge")
    framed_m, stride = jnp.pad(framed_m, ((0, 0), (1, 1)), "wrap").ravel(), sensor.columns + 2
    rays = [jnp.asarray(part.ravel()) for part in components(sensor.rays)]
    gate_m = math.sqrt(3) / 2 * config.voxel_m + 0.1

    def test(voxels: Voxels, _: None) -> tuple[Voxels, None]:
        pixel = project(sensor, sweep, voxels.point_m, jax.lax.fori_loop)
        x, y, z = (take(part, pixel.row * sensor.columns + pixel.column) for part in rays)
        along_m = dot(pixel.from_origin_m, (x, y, z))
        off_beam_m = tuple(part - along_m * ray for part, ray in zip(pixel.from_origin_m, (x, y, z), strict=True))
        tested = (voxels.observations > 0) & _within(voxels.point_m, pose, config.radius_m)
        tested &= in_range(sensor, pixel.range_m) & (along_m > 0) & (dot(off_beam_m, off_beam_m) <= gate_m**2)
        corner = pixel.row * stride + pixel.column
        beyond_m = [take(framed_m, corner + i * stride + j) - pixel.range_m for i in range(3) for j in range(3)]
        supported = functools.reduce(jnp.logical_or, [jnp.abs(each) <= config.margin_m for each in beyond_m])
        least_m = functools.reduce(jnp.minimum, beyond_m)
        missed = jnp.isfinite(least_m) & (least_m > config.margin_m)
        misses = jnp.where(tested, jnp.where(supported, 0, voxels.misses + missed), voxels.misses)
        return voxels._replace(
            observations=voxels.observations * (misses < config.misses_to_remove), misses=misses
        ), None

    return cache._replace(store=cache.store.edit(enabled & chunks_in_reach(cache, config, pose), test, None)[0])


def _refresh(
    store: VoxelStore, config: CacheConfig, table: HashTable, hits: Voxels, near: Bool[Array, " chunks"]
) -> tuple[VoxelStore, Bool[Array, " n"]]:
    """Give each stored voxel that was hit its newest point. Also returns which hits were taken up so."""
    count = len(hits.observations)

    def refresh(voxels: Voxels, taken: Array) -> tuple[Voxels, Array]:
        item = table.find(_key(config, voxels.point_m), voxels.observations > 0)
        hit = jax.tree.map(lambda field: take(field, item), hits)
        hit = hit._replace(observations=voxels.observations + hit.observations, misses=jnp.zeros_like(item))
        refreshed = jax.tree.map(functools.partial(jnp.where, item < count), hit, voxels)
        return refreshed, taken.at[item].set(True, mode="drop")

    return store.edit(near, refresh, jnp.zeros(count, bool))


def _insert(
    cache: VoxelCache,
    config: CacheConfig,
    point_m: Components,
    shade: Int[Array, " n"] | None,
    hit: Bool[Array, " n"],
    valid: Bool[Array, " t"],
    poses: Float[Array, "t 4 4"],
    forget: bool,
) -> VoxelCache:
    count, waiting = len(hit), cache.candidates.observations
    frame = jnp.repeat(jnp.arange(len(valid)), count // len(valid))
    table, speaker = HashTable.build(_key(config, point_m), hit)  # the last point in a voxel speaks for it
    speaks = speaker == jnp.arange(count)
    seen = jnp.zeros((len(valid), count), bool).at[frame, speaker].set(True, mode="drop")
    observations = sum(row.astype(jnp.int32) for row in seen) if config.unit == "frame" else speaks.astype(jnp.int32)
    heir = table.find(_key(config, cache.candidates.point_m), waiting > 0)
    observations = jnp.asarray(observations).at[heir].add(waiting, mode="drop")
    source_frame = jnp.repeat(cache.frames + jnp.cumsum(valid) - 1, count // len(valid))
    hits = Voxels(point_m, observations, jnp.zeros_like(frame), source_frame, shade)

    touched = cache.store.near(bounds_of(point_m, hit)[None], 3 * config.voxel_m)
    store, taken = _refresh(cache.store, config, table, hits, touched)
    confirmed = speaks & ~taken & (observations >= config.min_observations)
    near = touched | chunks_in_reach(cache, config, poses)
    store, lost = store.add(hits, confirmed, bounds_of(components(poses[:, :3, 3]), valid), near, forget=forget)

    def aged(old: Array, new: Array) -> Array:
        return jnp.where(valid.any(), jnp.concatenate([old[1:], new[None]]), old)

    unclaimed = cache.candidates._replace(observations=waiting * (heir == count))
    return cache._replace(
        store=store,
        candidates=jax.tree.map(aged, unclaimed, Points(point_m, observations * (speaks & ~taken & ~confirmed), shade)),
        frames=cache.frames + valid.sum(),
        overflow=cache.overflow + lost + (hit & (speaker == count)).sum(),
    )


def update(
    cache: VoxelCache,
    config: CacheConfig,
    sensor: Sensor,
    sweeps: Sweep,
    range_m: RangeImages,
    valid: Bool[Array, " t"],
    moving: Bool[Array, "t h w"] | None = None,
    *,
    forget: bool = True,
) -> VoxelCache:
    """Test free space with the last valid frame, then insert the valid frames. With none, nothing changes.

    `moving` pixels count as having no return, except in the layer of the newest scan, where they leave no trail.
    If `forget`, a full cache makes room by dropping the farthest voxels that are out of reach.
    """
    range_m = jnp.where(jnp.isfinite(range_m) & valid[:, None, None], range_m, 0)
    static_m = range_m if moving is None else jnp.where(moving, 0, range_m)
    # As a loop, so that XLA lifts each point once and not again for each of its uses.
    world_m = jax.lax.map(lambda frame: lift_components(sensor, *frame), (sweeps, range_m))
    last = jnp.where(valid, jnp.arange(len(valid)), 0).max()
    if config.clear_free_space:
        sweep = jax.tree.map(lambda pose: pose[last], sweeps)
        cache = clear_free_space(cache, config, sensor, sweep, static_m[last], valid.any())
    shade = None if cache.candidates.shade is None else shade_of(range_m)
    if config.include_latest:
        newest = jax.tree.map(lambda x: x[last].ravel(), Points(world_m, (range_m > 0).astype(jnp.int32), shade))
        cache = cache._replace(latest=jax.tree.map(functools.partial(jnp.where, valid.any()), newest, cache.latest))
    point_m, shade, hit = jax.tree.map(jnp.ravel, (world_m, shade, static_m > 0))
    return _insert(cache, config, point_m, shade, hit, valid, sweeps.world_from_start, forget)


def erase(cache: VoxelCache, doomed: Callable[[Components], Bool[Array, "*n"]]) -> VoxelCache:
    """Forget every point for which `doomed` holds."""

    def without(points: Any) -> Any:
        return points._replace(observations=points.observations * ~doomed(points.point_m))

    store, _ = cache.store.edit(cache.store.filled > 0, lambda voxels, _: (without(voxels), None), None)
    return cache._replace(
        store=store, candidates=without(cache.candidates), latest=cache.latest and without(cache.latest)
    )

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import ground_and_wall, poses_ahead, stored_voxels
from lidarverse_data.poses import Sweep
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.memory.hash_table import HashTable, key_of
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.voxel_cache import CacheConfig, VoxelCache
from lidarverse_jax.rendering.points import CHUNK, finish

SENSOR, CONFIG = lv.load_sensor("mini32"), CacheConfig(voxel_m=0.2)
SCANS = np.stack([ground_and_wall(SENSOR)] * 4)


@jax.jit
def advance(cache, x_m, range_m, valid):
    sweeps = Sweep(jnp.asarray(poses_ahead(4, 0.0), jnp.float32).at[:, 0, 3].set(x_m))
    cache = voxel_cache.update(cache, CONFIG, SENSOR, sweeps, range_m, valid)
    return cache, voxel_cache.render(cache, CONFIG, SENSOR, sweeps, clip_to_fan=True)


@pytest.mark.parametrize("spacing", [1, 2**10, 2**17])
def test_hash_table_behaves_as_a_dictionary(spacing, each_form_of_loop):
    @jax.jit
    def build_and_find(voxels, live, asked):
        table, last = HashTable.build(key_of(*voxels.T), live)
        return last, table.find(key_of(*asked.T), live)

    random = np.random.default_rng(0)
    (voxels, asked), live = random.integers(-8, 8, (2, 4096, 3), np.int32) * spacing, random.random(4096) < 0.9
    newest = {tuple(voxel): i for i, voxel in enumerate(voxels) if live[i]}
    for found, keys in zip(build_and_find(voxels, live, asked), (voxels, asked), strict=True):
        assert found.tolist() == [
            newest.get(tuple(key), 4096) if on else 4096 for key, on in zip(keys, live, strict=True)
        ]


@pytest.mark.parametrize(("slots", "sink"), [(9, 1), (2, 1), (3, 0)])
def test_the_ring_keeps_the_sink_and_the_newest(slots, sink):
    ring, count = Ring.empty(slots, jnp.zeros((2, 4, 1, 1))), 0
    for new in 1, 4, 2, 4, 0, 4, 3:
        frames = count + jnp.arange(4)
        ring, count = (
            ring.append(
                frames, jnp.arange(4) < new, frames[:, None, None] * jnp.array([10.0, 20])[:, None, None, None], sink
            ),
            count + new,
        )
        held = np.asarray(ring.frames) >= 0
        assert set(ring.frames[held].tolist()) == {*range(sink), *range(max(count - slots + sink, 0), count)}
        np.testing.assert_array_equal(ring.entries[:, held, 0, 0], np.outer([10, 20], ring.frames[held]))


def test_a_batch_of_caches_equals_each_alone(each_form_of_loop):
    empty, valid = VoxelCache.empty(CONFIG, SENSOR, 2**15), np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)
    moved = [np.stack([ground_and_wall(SENSOR, wall_x_m=x)] * 4) for x in (20, 30, 12)]
    first = [advance(empty, x_m, SCANS, np.ones(4, bool))[0] for x_m in (0.0, 0.0, 500.0)]
    alone = [advance(cache, 0.0, range_m, on) for cache, range_m, on in zip(first, moved, valid, strict=True)]
    stack = functools.partial(jax.tree.map, lambda *parts: np.stack(parts))
    together = jax.jit(jax.vmap(advance))(stack(*first), np.zeros(3, np.float32), np.stack(moved), valid)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), together, stack(*alone))
    jax.tree.map(np.testing.assert_array_equal, alone[2][0], first[2])  # no valid frame, no change


def seen_again(cache, x_m):
    """The share of a place's scan that the cache draws."""
    return (np.abs(advance(cache, x_m, SCANS, np.zeros(4, bool))[1] - SCANS) < 0.01)[SCANS > 0].mean()


def test_work_follows_the_voxels_in_reach_and_a_revisited_place_is_remembered():
    cache, visited = VoxelCache.empty(CONFIG, SENSOR, 2**19), []
    for place in range(60):
        cache, _ = advance(cache, 50.0 * place, SCANS, np.ones(4, bool))
        pose = jnp.eye(4).at[0, 3].set(50.0 * place)[None]
        visited.append(int(voxel_cache.chunks_in_reach(cache, CONFIG, pose).sum()))
    assert max(visited[20:]) <= max(visited[:10]) + 1 < (cache.store.filled > 0).sum() / 5
    assert seen_again(cache, 0.0) > 0.7


def test_a_full_cache_forgets_the_farthest_places_and_nothing_in_reach(each_form_of_loop):
    small, roomy = (VoxelCache.empty(CONFIG, SENSOR, chunks * CHUNK) for chunks in (8, 32))
    for place in [*range(24), 18]:  # then back to a place that is out of reach, and still held
        (small, found), (roomy, expected) = (advance(c, 50.0 * place, SCANS, np.ones(4, bool)) for c in (small, roomy))
        np.testing.assert_array_equal(found, expected)
    assert small.overflow == 0
    assert seen_again(small, 0.0) == 0 < seen_again(roomy, 0.0)


def test_a_cache_that_is_full_of_near_voxels_counts_what_it_drops():
    def filled(chunks):
        cache = VoxelCache.empty(CONFIG, SENSOR, chunks * CHUNK)
        for x_m in 0.0, 7.0, 15.0, 24.0:
            cache, _ = advance(cache, x_m, SCANS * (SCANS < 19), np.ones(4, bool))
        return cache

    small, roomy = filled(1), filled(8)
    assert roomy.overflow == 0 < small.overflow
    assert small.store.filled.sum() + small.overflow >= roomy.store.filled.sum()


def test_standing_still_in_changing_traffic_does_not_fill_the_cache():
    cache, random = VoxelCache.empty(CONFIG, SENSOR, 32 * CHUNK), np.random.default_rng(0)
    for wall_x_m in [*np.linspace(5, 40, 40)] * 3:  # each wall clears the last, and a few voxels outlive each
        scans = np.stack([ground_and_wall(SENSOR, 1.8 + random.normal(0, 0.02), wall_x_m)] * 4)
        cache, _ = advance(cache, 0.0, scans, np.ones(4, bool))
    assert cache.overflow == 0
    assert (cache.store.filled > 0).sum() <= 2 * cache.store.filled.sum() / CHUNK + 1
    np.testing.assert_array_equal(cache.store.filled, (cache.store.voxels.observations > 0).sum(axis=-1))


def test_moving_the_origin_changes_no_picture_and_no_voxel(each_form_of_loop):
    still, _ = advance(VoxelCache.empty(CONFIG, SENSOR, 2**16), 400.0, SCANS, np.array([1, 1, 0, 0], bool))
    once = np.stack([ground_and_wall(SENSOR, 1.5, 12.03)] * 4), np.array([1, 0, 0, 0], bool)  # makes candidates
    still, _ = advance(still, 400.0, *once)
    moved = jax.jit(voxel_cache.move_origin)(still, jnp.array([2000 * CONFIG.voxel_m, 0, 0]))
    (still, expected), (moved, found) = advance(still, 400.0, *once), advance(moved, 0.0, *once)
    assert (np.abs(finish(found) - finish(expected)) > 1e-3).mean() < 0.002
    assert int(moved.store.filled.sum()) == pytest.approx(int(still.store.filled.sum()), rel=0.005)
    assert (stored_voxels(moved).source_frame == 3).sum() > 2000

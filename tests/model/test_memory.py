import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import ground_and_wall, poses_ahead
from lidarverse_data.poses import Sweep
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.memory.hash_table import HashTable, last_with_same_key
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.voxel_cache import CacheConfig, VoxelCache

SENSOR, CONFIG = lv.load_sensor("mini32"), CacheConfig(voxel_m=0.2)
SCANS = np.stack([ground_and_wall(SENSOR)] * 4)


@jax.jit
def advance(cache, x_m, range_m, valid):
    sweeps = Sweep(jnp.asarray(poses_ahead(4, 0.0), jnp.float32).at[:, 0, 3].set(x_m))
    cache = voxel_cache.update(cache, CONFIG, SENSOR, sweeps, range_m, valid)
    return cache, voxel_cache.render(cache, CONFIG, SENSOR, sweeps, clip_to_fan=True)


def test_hash_table_behaves_as_a_dictionary_until_it_is_full():
    @jax.jit
    def insert(table, keys, live):
        last = last_with_same_key(keys, live)
        distinct = last == jnp.arange(len(keys))
        table, _ = table.add(keys, distinct & (table.find(keys, distinct) == table.capacity))
        return table, last, table.find(keys, live)

    random, table, expected = np.random.default_rng(0), HashTable.empty(1000), {}
    for _ in range(8):
        keys, live = random.integers(-6, 6, (300, 3), np.int32) * 2**20, random.random(300) < 0.8
        table, last, entries = insert(table, keys, live)
        newest = {tuple(key): i for i, key in enumerate(keys) if live[i]}
        for key in sorted(newest.keys() - expected.keys(), key=newest.get)[: 1000 - len(expected)]:
            expected[key] = len(expected)
        assert last.tolist() == [newest[tuple(key)] if on else 300 for key, on in zip(keys, live, strict=True)]
        assert entries.tolist() == [
            expected.get(tuple(key), 1000) if on else 1000 for key, on in zip(keys, live, strict=True)
        ]
    assert table.size == len(expected) == 1000


@pytest.mark.parametrize(("slots", "sink"), [(9, 1), (2, 1), (3, 0)])
def test_the_ring_keeps_the_sink_and_the_newest(slots, sink):
    ring, count = Ring.empty(slots, jnp.zeros((1, 1, 4))), 0
    for new in 1, 4, 2, 4, 0, 4, 3:
        frames = count + jnp.arange(4)
        ring, count = ring.append(frames, jnp.arange(4) < new, frames[None, None] * 10.0, sink), count + new
        held = np.asarray(ring.frames) >= 0
        assert set(ring.frames[held].tolist()) == {*range(sink), *range(max(count - slots + sink, 0), count)}
        np.testing.assert_array_equal(ring.entries[0, 0, held], 10 * ring.frames[held])


def test_a_batch_of_caches_equals_each_alone():
    empty, valid = VoxelCache.empty(CONFIG, SENSOR, 2**15), np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)
    moved = [np.stack([ground_and_wall(SENSOR, wall_x_m=x)] * 4) for x in (20, 30, 12)]
    first = [advance(empty, x_m, SCANS, np.ones(4, bool))[0] for x_m in (0.0, 0.0, 500.0)]
    alone = [advance(cache, 0.0, range_m, on) for cache, range_m, on in zip(first, moved, valid, strict=True)]
    stack = functools.partial(jax.tree.map, lambda *parts: np.stack(parts))
    together = jax.jit(jax.vmap(advance))(stack(*first), np.zeros(3, np.float32), np.stack(moved), valid)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), together, stack(*alone))
    jax.tree.map(np.testing.assert_array_equal, alone[2][0], first[2])  # no valid frame, no change


def test_work_follows_the_voxels_in_reach_and_a_revisited_place_is_remembered():
    cache, visited = VoxelCache.empty(CONFIG, SENSOR, 2**19), []
    for place in range(40):
        cache, image = advance(cache, 50.0 * place, SCANS, np.ones(4, bool))
        pose = jnp.eye(4).at[0, 3].set(50.0 * place)[None]
        visited.append(int(voxel_cache.chunks_in_reach(cache, CONFIG, pose).sum()))
    assert max(visited[20:]) <= max(visited[:10]) + 1 < cache.table.size // voxel_cache.CHUNK / 5
    _, image = advance(cache, 0.0, SCANS, np.zeros(4, bool))
    assert (np.abs(image - SCANS) < 0.01)[SCANS > 0].mean() > 0.7


def test_a_full_cache_counts_what_it_drops():
    small, roomy = (
        advance(VoxelCache.empty(CONFIG, SENSOR, n), 0.0, SCANS, np.ones(4, bool))[0] for n in (2048, 2**15)
    )
    assert (small.table.size, roomy.overflow) == (2048, 0)
    assert small.overflow == roomy.table.size - 2048 > 0

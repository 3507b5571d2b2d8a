import json

import jax
import numpy as np
import pytest

import parity_files as files
from helpers import stored_voxels
from lidarverse_data.geometry import look_up
from lidarverse_data.poses import Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.memory.actors import moving_slot
from lidarverse_jax.memory.spatial import Scans, SpatialMemory
from lidarverse_jax.memory.voxel_cache import CacheConfig, VoxelCache
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.points import finish

IO = files.vectors("voxel_cache")
SETTINGS = json.loads(str(IO["settings"]))
LOW, HIGH = SETTINGS["min_range_m"], SETTINGS["max_range_m"]
SENSOR = Sensor.from_rays(IO["ray_directions"], min_range_m=LOW, max_range_m=HIGH)
CAPACITY = IO["scans"].size


def metres(x):
    return np.where(x > -1 + 1e-5, LOW + (x + 1) * np.float32((HIGH - LOW) / 2), 0)


def same_images(found_m, name):
    expected = IO[name] if isinstance(name, str) else name
    np.testing.assert_array_equal(found_m > 0, expected > -1)
    np.testing.assert_allclose(found_m, metres(expected), atol=2e-4, rtol=0)


def config_of(case):
    names = "voxel_m", "radius_m", "min_obs", "unit", "ttl", "clear", "margin_m", "misses_to_remove", "include_latest"
    return CacheConfig(*(SETTINGS["cases"][case][name] for name in names))


def annotated_clip():
    count, valid = len(IO["scans"]), IO["box_valid"]
    boxes = BoxSlots(IO["box_to_world"], IO["box_lwh"], IO["box_track_id"].astype(np.int32), np.ones_like(valid), valid)
    return Scans(
        metres(IO["scans"]), Sweep(IO["pose_start"][:count], IO["motion"][:count]), boxes, np.ones(count, bool)
    )


@pytest.mark.parametrize("case", SETTINGS["cases"])
def test_rolling_cache(case, each_form_of_loop):
    config, offsets = config_of(case), IO[f"{case}/offsets"]
    update, clear = (jax.jit(f, static_argnums=(1, 2)) for f in (voxel_cache.update, voxel_cache.clear_free_space))
    render = jax.jit(lambda cache, sweeps: finish(voxel_cache.render(cache, config, SENSOR, sweeps, clip_to_fan=False)))
    length = np.diff(IO["blocks"]).max()
    cache = VoxelCache.empty(config, SENSOR, CAPACITY, length)
    for number, (start, stop) in enumerate(IO["blocks"]):
        frames, valid = np.minimum(start + np.arange(length), stop - 1), np.arange(length) < stop - start
        motion = IO["motion"][frames] if SETTINGS["cases"][case]["rolling_shutter"] else None
        sweeps = Sweep(IO["pose_start"][frames], motion)
        same_images(render(cache, sweeps)[valid], IO[f"{case}/rendered"][start:stop])
        if stop > len(IO["scans"]):
            break
        range_m, last_sweep = metres(IO["scans"][frames]), jax.tree.map(lambda pose: pose[-1], sweeps)
        cleared = clear(cache, config, SENSOR, last_sweep, range_m[-1], True)
        assert cache.store.filled.sum() - cleared.store.filled.sum() == IO[f"{case}/num_removed"][number]
        cache = update(cache, config, SENSOR, sweeps, range_m, valid)

        held, rows = stored_voxels(cache), slice(offsets[number], offsets[number + 1])
        point_m = np.stack(held.point_m, axis=-1)
        keys = np.floor(point_m / np.float32(config.voxel_m))
        order = np.lexsort(keys.T[::-1])
        np.testing.assert_array_equal(keys[order], IO[f"{case}/keys"][rows])
        np.testing.assert_allclose(point_m[order], IO[f"{case}/points"][rows], atol=2e-4, rtol=0)
        for name in "observations", "misses", "source_frame":
            np.testing.assert_array_equal(getattr(held, name)[order], IO[f"{case}/{name}"][rows], err_msg=name)
        assert np.count_nonzero(cache.candidates.observations) == IO[f"{case}/num_candidates"][number]


def test_beam_tables():
    tables = {
        "row_elevations": SENSOR.elevation_rad,
        "column_azimuths": SENSOR.azimuth_rad,
        "row_azimuth_offsets": SENSOR.row_offset_rad,
    }
    for name, found in tables.items():
        assert np.abs(np.angle(np.exp(1j * (found - IO[name])))).max() <= 1e-5


@pytest.mark.parametrize("place", [np.asarray, jax.numpy.asarray])
def test_refined_lookup(place):
    pixel = look_up(Sensor.from_rays(IO["refine/ray_directions"]), place(IO["refine/points"]))
    np.testing.assert_array_equal(np.stack([pixel.row, pixel.column], axis=-1), IO["refine/row_column"])


def test_moving_pixels(each_form_of_loop):
    clip = annotated_clip()
    slot = jax.jit(moving_slot, static_argnums=0)(SENSOR, clip.sweeps, clip.range_m, clip.boxes)
    np.testing.assert_array_equal(slot >= 0, IO["in_moving_box"])


def test_static_background():
    memory = SpatialMemory(SENSOR, config_of("release"), clip_to_fan=False, drop_moving=True)
    same_images(
        jax.jit(memory.rolling_geometry)(memory.empty(CAPACITY), annotated_clip()), "static_background/rendered"
    )


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_frozen(kind, each_form_of_loop):
    config = CacheConfig(SETTINGS["frozen_voxel_m"], SETTINGS["frozen_radius_m"])
    memory, clip, sources = (
        SpatialMemory(SENSOR, config, clip_to_fan=False),
        annotated_clip(),
        IO["frozen_source_frames"],
    )
    clip = clip._replace(valid=np.isin(np.arange(len(clip.valid)), sources))
    draw = jax.jit(lambda world, clip: memory.frozen_geometry(world, clip, keep_actors=kind == "dynamic"))
    same_images(draw(memory.empty(CAPACITY, len(sources)), clip), f"frozen_{kind}/rendered")

"""Intensity and actors on their way through the spatial memory."""

import dataclasses

import jax
import numpy as np
import pytest

from helpers import ground_and_wall
from lidarverse_data.geometry import inside_box, to_points
from lidarverse_data.poses import Sweep, from_euler
from lidarverse_data.sensor import load_sensor
from lidarverse_jax.memory.spatial import Scans, SpatialMemory
from lidarverse_jax.memory.voxel_cache import CacheConfig
from lidarverse_jax.rendering import shading, solids
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.points import nearer
from lidarverse_jax.rendering.resample import resample

SENSOR = load_sensor("mini32")
MEMORY = SpatialMemory(SENSOR, CacheConfig(include_latest=True), actor_layer=True, shaded=True)
STILL = Sweep(*np.tile(np.eye(4, dtype=np.float32), (2, 4, 1, 1)))
remember, render = jax.jit(SpatialMemory.remember, static_argnums=0), jax.jit(SpatialMemory.render, static_argnums=0)


def test_shading_keeps_range_and_intensity_within_their_steps():
    random = np.random.default_rng(0)
    range_m, intensity = np.float32([0, np.inf, *random.uniform(1, 100, 999)]), random.random(1001)
    packed = shading.shaded(range_m, shading.to_shade(intensity))
    np.testing.assert_allclose(packed, range_m, rtol=2**-15)
    np.testing.assert_allclose(shading.to_intensity(shading.shade_of(packed))[2:], intensity[2:], atol=0.51 / 254)


def test_resampling_gives_each_surface_its_own_shade():
    def image(sensor):
        range_m = ground_and_wall(sensor)
        return shading.shaded(range_m, np.where(to_points(sensor, range_m)[..., 2] > -1.79, 200, 30).astype(np.int32))

    target = load_sensor("kitti_hdl64e")
    made, true = resample(image(SENSOR), SENSOR, target, keep_shade=True), image(target)
    assert set(np.unique(shading.shade_of(made))) <= {0, 30, 200}
    assert (shading.shade_of(made) == shading.shade_of(true))[(made > 0) & (true > 0)].mean() > 0.98


def car(places_m):
    poses = from_euler(np.float32([[(x, y, -0.9)] for x, y in places_m]), np.float32(0))
    flags = np.ones((4, 1), bool)
    return BoxSlots(poses, np.tile(np.float32([4, 2, 1.5]), (4, 1, 1)), np.full((4, 1), 7, np.int32), flags, flags)


def scans_of(boxes, hidden=False):
    rays = solids.world_rays(SENSOR, Sweep(np.eye(4, dtype=np.float32), None))
    each = [
        solids.cast(
            rays, solids.unit_cube, boxes.world_from_box[t], boxes.size_m[t] - 0.3, boxes.valid[t] & (not hidden)
        )
        for t in range(4)
    ]
    range_m = nearer(shading.shaded(np.array(each), 250), shading.shaded(ground_and_wall(SENSOR), 30))
    return Scans(range_m, STILL, boxes, np.ones(4, bool))


def points_in(range_m, boxes, frame):
    inside = inside_box(
        to_points(SENSOR, np.asarray(range_m)), boxes.world_from_box[frame, 0], boxes.size_m[frame, 0] + 0.2
    )
    return inside & (np.asarray(range_m) > 0)


@pytest.mark.parametrize("x_m", [10, -10], ids=["ahead", "across the seam"])
def test_an_actor_follows_its_box_with_its_intensity_and_leaves_no_ghost(x_m, each_form_of_loop):
    before, after = car([(x_m, 0)] * 4), car([(x_m, y_m) for y_m in (0, 1, 3, 3)])
    world = remember(MEMORY, MEMORY.empty(2**16, 1), scans_of(before))
    first = np.asarray(render(MEMORY, world, STILL, after))
    # While it is hidden, it keeps the points that it had.
    later = np.asarray(render(MEMORY, remember(MEMORY, world, scans_of(before, hidden=True)), STILL, after))
    for image in first[3], later[3]:
        there = points_in(image, after, 3)
        assert there.sum() > 60 and not points_in(image, before, 0).any()
        assert (shading.shade_of(image)[there] == 250).all() and (
            shading.shade_of(image)[~there & (image > 0)] == 30
        ).all()
    gone = render(MEMORY, world, STILL, after._replace(valid=~after.valid))
    assert not points_in(gone[0], before, 0).any()


def test_without_the_actor_layer_the_newest_scan_is_a_ghost():
    memory, before = dataclasses.replace(MEMORY, actor_layer=False), car([(10, 0)] * 4)
    image = render(memory, remember(memory, memory.empty(2**16, 1), scans_of(before)), STILL, car([(10, 3)] * 4))[0]
    assert points_in(image, before, 0).sum() > 60

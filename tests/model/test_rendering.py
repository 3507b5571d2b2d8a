import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import ground_and_wall
from lidarverse_data.geometry import in_range, look_up, to_points
from lidarverse_data.poses import Sweep, from_euler
from lidarverse_jax.rendering import solids
from lidarverse_jax.rendering.layout import BoxSlots, Segments, draw_layout
from lidarverse_jax.rendering.points import blank, draw_points, fill_holes
from lidarverse_jax.rendering.resample import require_overlap, resample

SENSOR = lv.load_sensor("nuscenes_hdl32e")
STILL = Sweep(np.eye(4, dtype=np.float32)[None])
NO_MAP = Segments(jnp.zeros((1, 2, 3)), jnp.zeros(1, bool))


def one_box(centre_m, yaw=0.0, valid=True):
    pose = from_euler(jnp.array([[centre_m]], float), yaw)
    return BoxSlots(
        pose, jnp.array([[[4.0, 2, 2]]]), jnp.zeros((1, 1), int), jnp.zeros((1, 1), bool), jnp.full((1, 1), valid)
    )


def layout(segments, boxes, edge_pixels):
    draw = jax.jit(lambda s, b: draw_layout(SENSOR, STILL, s, b, box_edge_pixels=edge_pixels, clip_to_fan=True))
    return np.asarray(draw(segments, boxes))[0]


def test_map_lines_equal_their_points_sampled_as_specified():
    ends_m = np.random.default_rng(0).uniform([-60, -60, -2], [60, 60, 0], (9, 2, 3)).astype(np.float32)
    points_m = np.concatenate([np.linspace(a, b, int(np.linalg.norm(b - a) / 0.1)) for a, b in ends_m[:8]])
    found = layout(Segments(ends_m, np.arange(9) < 8), one_box([10, 0, 0], valid=False), None)
    pixel, nearest_m = look_up(SENSOR, points_m), np.full(SENSOR.shape, np.inf)
    seen = pixel.in_fan & in_range(SENSOR, pixel.range_m)
    np.minimum.at(nearest_m, (pixel.row[seen], pixel.column[seen]), pixel.range_m[seen])
    expected = np.nan_to_num(nearest_m, posinf=0)
    assert (np.abs(found - expected) > 1e-3).sum() <= 0.003 * (expected > 0).sum()


def test_a_solid_box_across_the_seam_shows_its_near_face():
    found = layout(NO_MAP, one_box([-10, 0, 0], np.pi / 2), None)
    on_face_m = SENSOR.rays * 9 / -SENSOR.rays[..., :1]
    expected = (SENSOR.rays[..., 0] < 0) & (np.abs(on_face_m[..., 1]) < 2) & (np.abs(on_face_m[..., 2]) < 1)
    np.testing.assert_array_equal(found > 0, expected)
    np.testing.assert_allclose(to_points(SENSOR, found)[expected][:, 0], -9, atol=1e-4)
    assert expected[:, 0].any() and expected[:, -1].any()


def test_wireframes_hide_nothing_and_thicken_without_wrapping():
    thin, thick = (layout(NO_MAP, one_box([-10, 1.01, 0]), pixels) for pixels in (1, 3))
    x_m = to_points(SENSOR, thin)[thin > 0][:, 0]
    assert x_m.min() < -11.9 and x_m.max() > -8.1
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.where(thin > 0, thin, np.inf), 1, constant_values=np.inf), (3, 3)
    )
    np.testing.assert_array_equal(thick, np.nan_to_num(around.min(axis=(2, 3)), posinf=0))
    assert thick[:, 0].any() and not thick[:, -1].any()


def test_an_ellipsoid_is_hit_on_its_near_surface():
    rays = solids.world_rays(SENSOR, Sweep(jnp.eye(4)))
    pose, size_m = from_euler(jnp.array([[0.0, 8, 0]]), 0.0), jnp.array([[6.0, 2, 3]])
    range_m = np.asarray(solids.cast(rays, solids.unit_sphere, pose, size_m, jnp.ones(1, bool)))
    hit = np.isfinite(range_m)
    points_m = range_m[hit][:, None] * SENSOR.rays[hit]
    np.testing.assert_allclose(np.linalg.norm((points_m - [0, 8, 0]) / [3, 1, 1.5], axis=1), 1, atol=1e-3)
    assert hit.sum() > 500 and points_m[:, 1].max() < 8


@pytest.mark.parametrize("clip", [True, False])
def test_points_above_the_fan(clip):
    canvas = draw_points(
        blank(SENSOR, STILL), SENSOR, STILL, jnp.array([[3.0, 0, 4]]), jnp.ones(1, bool), clip_to_fan=clip
    )
    assert np.argwhere(np.isfinite(canvas)).tolist() == ([] if clip else [[0, 0, 512]])


def test_holes_fill_from_their_own_row_first():
    canvas = jnp.array([[[1, 1, 1, 1], [jnp.inf, 7, 7, 5], [jnp.inf] * 4, [jnp.inf] * 4]])
    assert fill_holes(canvas, 1)[0, :, 0].tolist() == [1, 5, 5, np.inf]


OFFSET = dataclasses.replace(lv.load_sensor("waymo_top"), row_azimuth_offset_deg=(3.0, -2.0) * 32)


@pytest.mark.parametrize(
    ("source", "target"),
    [("mini32", "kitti_hdl64e"), ("kitti_hdl64e", "mini32"), ("mini32", OFFSET), (OFFSET, "mini32")],
    ids=lambda s: getattr(s, "name", s),
)
def test_resampling_keeps_flat_surfaces_exact(source, target):
    source, target = lv.load_sensor(source), lv.load_sensor(target)
    found, expected = np.asarray(resample(ground_and_wall(source), source, target)), ground_and_wall(target)
    seen = (target.elevation_rad >= source.fan_rad[0]) & (target.elevation_rad <= source.fan_rad[1])
    assert not found[~seen].any()
    assert (np.abs(found - expected)[seen] < 0.02).mean() > 0.93  # the rest lie in the corner, or at the range limit


def test_resampling_invents_nothing_across_depth_edges():
    source = lv.load_sensor("mini32")
    near = np.random.default_rng(0).random((8, 32)).repeat(4, 0).repeat(8, 1) < 0.5
    found = np.asarray(resample(np.where(near, 8.0, 14.0).astype(np.float32), source, lv.load_sensor("pai_pandar128")))
    assert np.minimum(np.abs(found - 8), np.abs(found - 14))[found > 0].max() < 0.2


def test_fans_that_barely_overlap_are_refused():
    with pytest.raises(lv.InputError, match="overlap"):
        require_overlap(lv.load_sensor("mini32"), lv.Sensor("skyward", tuple(range(45, 5, -1))))

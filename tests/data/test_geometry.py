import dataclasses
import subprocess
import sys

import jax
import layouts
import numpy as np
import pytest
import yard
from scipy.spatial.transform import Rotation

from lidarverse_data import trajectory
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import lift, look_up, project
from lidarverse_data.poses import Sweep, compose, from_euler, invert, part_of, transform_partly
from lidarverse_data.scan import Scan
from lidarverse_data.selection import frame_numbers
from lidarverse_data.sensor import Sensor, load_sensor, sensor_names

STAGGERED = Sensor("staggered", (-3.0, 5.0, 1.0, -12.0), 90, row_azimuth_offset_deg=(0.0, 5.2, -3.1, 1.0))
SENSORS = [*sensor_names(), STAGGERED]


def random_ranges(sensor, seed=0):
    random = np.random.default_rng(seed)
    return (random.uniform(3, 95, sensor.shape) * (random.random(sensor.shape) > 0.1)).astype(np.float32)


def test_poses_agree_with_scipy():
    random = np.random.default_rng(0)
    angles, position, points, share = random.uniform(-1, 1, (3, 20)), *random.normal(size=(2, 20, 3)), random.random(20)
    poses, rotation = from_euler(position, *angles), Rotation.from_euler("ZYX", angles.T)
    np.testing.assert_allclose(poses[:, :3, :3], rotation.as_matrix(), atol=1e-12)
    np.testing.assert_allclose(invert(poses), np.linalg.inv(poses), atol=1e-12)
    np.testing.assert_allclose(compose(poses, poses[::-1]), poses @ poses[::-1], atol=1e-12)
    partly = Rotation.from_rotvec(share[:, None] * rotation.as_rotvec())
    np.testing.assert_allclose(transform_partly(poses, share, points), partly.apply(points) + share[:, None] * position)
    np.testing.assert_allclose(part_of(poses, share)[:, :3, :3], partly.as_matrix(), atol=1e-12)


def test_columns_run_clockwise_from_behind():
    level = Sensor("level", (0.0, -1.0), 4)
    np.testing.assert_allclose(level.rays[0], [[-1, 0, 0], [0, 1, 0], [1, 0, 0], [0, -1, 0]], atol=1e-7)


@pytest.mark.parametrize("name", ["pai_pandar128", "waymo_top", STAGGERED], ids=str)
def test_lookup_equals_exhaustive_search(name):
    sensor, points = load_sensor(name), np.random.default_rng(1).normal(size=(3000, 3)) * [20, 20, 3]
    elevation = np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1))
    row = np.abs(elevation[:, None] - sensor.elevation_rad).argmin(axis=1)
    azimuth = np.arctan2(points[:, 1], points[:, 0]) - sensor.row_offset_rad[row]
    column = np.cos(azimuth[:, None] - sensor.azimuth_rad).argmax(axis=1)
    pixel = look_up(sensor, points)
    np.testing.assert_array_equal([pixel.row, pixel.column], [row, column])
    np.testing.assert_array_equal(pixel.in_fan, (elevation >= sensor.fan_rad[0]) & (elevation <= sensor.fan_rad[1]))


@pytest.mark.parametrize("name", SENSORS, ids=str)
def test_range_image_to_points_and_back(name):
    sensor = load_sensor(name)
    range_m = random_ranges(sensor)
    found_m = Scan.from_range_image(sensor, range_m, measured=True).range_image(sensor)
    # KITTI's two blocks of lasers have different origins, so their nearest beams cross close to the sensor.
    assert (np.abs(found_m - range_m) > 1e-4).mean() <= (0.003 if sensor.beam_origin_z_m else 0)
    assert Sensor.from_json(sensor.to_json()) == sensor


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_a_moving_sweep_projects_onto_its_own_pixels(run):
    sensor = load_sensor("nuscenes_hdl32e")
    range_m = np.maximum(random_ranges(sensor), 10)
    start, motion = from_euler(np.array([30.0, -12, 2]), 2.0, 0.03), from_euler(np.array([1.2, 0.05, 0]), 0.01)
    sweep = Sweep(start.astype(np.float32), invert(motion).astype(np.float32))
    world_m = lift(sensor, sweep, range_m)
    np.testing.assert_allclose(
        world_m[:, -1],
        (start @ motion @ np.c_[range_m[:, -1:] * sensor.rays[:, -1], np.ones(32)].T).T[:, :3],
        atol=1e-3,
    )
    pixel = run(lambda s, p: project(sensor, s, p))(sweep, world_m)
    inner = slice(None), slice(8, -8)  # at the seam, a moving sensor can see one place twice
    np.testing.assert_array_equal([pixel.row[inner], pixel.column[inner]], np.indices(sensor.shape)[:, :, 8:-8])
    np.testing.assert_allclose(pixel.range_m[inner], range_m[inner], atol=0.01)


def test_the_first_return_closest_to_a_ray_wins_and_brings_its_intensity():
    sensor = Sensor("level", (1.0, 0.0), 8)
    points_m = np.array([[9, 0, 0], [5, 0, 0], [1, 0, 0], [0, 3, 3], [0, -200, 0], [4, 1, 0]], np.float32)
    scan = Scan(points_m, np.arange(6, dtype=np.float32)).on_grid(sensor)
    np.testing.assert_allclose(scan.points_m, [[5, 0, 0]], atol=1e-6)
    assert (scan.intensity.tolist(), scan.row.tolist(), scan.column.tolist()) == ([1], [1], [4])


def test_sweeps_around_poses_that_hold_half_way():
    poses = from_euler(np.array([[0.0, 0, 0], [2, 0, 0], [6, 0, 0]]), 0.0)
    motion = trajectory.sweep_motion(poses, np.array([0, 0.2, 0.4]), 0.1)
    sweep = trajectory.sweeps(poses, motion, 0.5)
    np.testing.assert_allclose(sweep.world_from_start[:, 0, 3], [-0.5, 1, 5])
    np.testing.assert_allclose(sweep.end_from_start[:, 0, 3], [-1, -2, -2])


@pytest.mark.parametrize(
    "change", [{"elevation_deg": (1.0, 1.0)}, {"columns": 10**6}, {"min_range_m": 200.0}, {"beam_origin_z_m": (0.0,)}]
)
def test_impossible_sensors_are_refused(change):
    with pytest.raises(InputError, match="must have"):
        dataclasses.replace(Sensor("level", (1.0, 0.0)), **change)


def test_selections():
    assert [frame_numbers(s) for s in ("2:5", "3", "9, 0,4", "7,", 2, range(1, 3))] == [
        (2, 3, 4),
        (0, 1, 2),
        (0, 4, 9),
        (7,),
        (0, 1),
        (1, 2),
    ]
    for bad in "5:5", "a:b", "-1:3", "1:2:3", "", "0:999999999999", [-1]:
        with pytest.raises(InputError, match="selection"):
            frame_numbers(bad)


def test_the_data_package_and_the_command_line_start_without_jax():
    code = "import sys, lidarverse_jax.cli, lidarverse_data.readers; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_sensor_file_may_spell_its_numbers_freely(tmp_path):
    (tmp_path / "own.json").write_text(
        '{"elevation_deg": [1, "-2.5"], "columns": 256.0, "beam_origin_z_m": null}', "utf-8-sig"
    )
    assert load_sensor(tmp_path / "own.json") == Sensor("custom", (1.0, -2.5), 256)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_a_sweep_may_start_at_any_column(run):
    sensor = load_sensor("mini32").mounted(forward_deg=90, start_deg=180)
    true = yard.Sweep(0, layouts.ROOF, sensor.elevation_deg, 256)
    start, end = yard.vehicle_at(np.array([0, 0.1])) @ layouts.ROOF
    sweep, range_m = Sweep(start, invert(end) @ start), np.roll(true.range_m, 64, axis=1)
    np.testing.assert_allclose(lift(sensor, sweep, range_m), np.roll(true.world_m, 64, axis=1), atol=0.005)
    column = run(lambda s, p: project(sensor, s, p).column)(sweep, true.world_m[:, 8:-8])
    np.testing.assert_array_equal(column, (true.column[:, 8:-8] + 64) % 256)

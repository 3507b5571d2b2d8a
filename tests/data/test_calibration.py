"""Sensors, compensation and poses, found from bare points."""

import dataclasses

import layouts
import numpy as np
import pytest
import yard
from layouts import FAN_DEG, ROOF, folder
from scipy.spatial import KDTree

import lidarverse_jax as lv
from lidarverse_data.compensation import as_measured
from lidarverse_data.converting import converted
from lidarverse_data.geometry import look_up
from lidarverse_data.levelling import levelled
from lidarverse_data.summary import summarise


def shuffled(points_m):
    return np.random.default_rng(0).permutation(points_m.reshape(-1, 3))


def drive_in(path):
    return lv.calibrated(lv.read_drive(path))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_sensor_is_fitted_from_shuffled_noisy_points(seed, tmp_path):
    rng = np.random.default_rng(seed)
    elevation_deg = 6 - np.cumsum(rng.uniform(0.25, 1.0, rng.integers(12, 48)))
    origin_z_m, columns = rng.uniform(-0.2, 0.2) * np.linspace(1, 0.5, len(elevation_deg)), int(rng.integers(400, 900))

    def points(sweep, _):
        beam_m = sweep.raw_m - origin_z_m[:, None, None] * [0, 0, 1]
        noisy_m = sweep.raw_m + beam_m * rng.normal(0, 0.02, (*sweep.ring.shape, 1)) / sweep.range_m[..., None]
        return shuffled(noisy_m[rng.random(sweep.ring.shape) > 0.1])

    folder(tmp_path, columns, points, elevation_deg=elevation_deg, origin_z_m=origin_z_m)
    (tmp_path / "times.txt").write_text("0\n0.05\n0.1")
    drive = drive_in(tmp_path)
    assert (drive.sensor.shape, drive.sensor.rate_hz, drive.compensated) == ((len(elevation_deg), columns), 20, False)
    told = elevation_deg > -10  # lower rings see only flat ground, at one distance, which a height can stand in for
    np.testing.assert_allclose(np.array(drive.sensor.elevation_deg)[told], elevation_deg[told], atol=0.02)
    np.testing.assert_allclose(drive.sensor.origin_z_m[told], origin_z_m[told], atol=0.005)
    scan = drive.scan(2)
    gap_m, _ = KDTree(scan.on_grid(drive.sensor).points_m).query(scan.points_m)
    assert gap_m.max() < 0.01


@pytest.mark.parametrize(("start_deg", "phase"), [(180, 0.5), (0, 0.0), (130, 1.0)])
def test_compensation_is_found_undone_and_done_again(start_deg, phase, tmp_path):
    poses = yard.vehicle_at(np.arange(3) / 10 + (phase - 0.5) / 10) @ ROOF
    each = iter(poses)
    folder(tmp_path, points=lambda sweep, _: shuffled(sweep.seen_from(next(each))), start_deg=start_deg)
    np.savetxt(tmp_path / "poses.txt", poses.reshape(-1, 16))
    drive = drive_in(tmp_path)
    assert (drive.compensated, drive.pose_phase, drive.sensor.start_deg % 360) == (True, phase, start_deg)
    true_m = np.roll(yard.Sweep(0.05, ROOF, FAN_DEG, 900, start_deg).range_m, (180 - start_deg) * 900 // 360, axis=1)
    assert np.quantile(np.abs(as_measured(drive).scan(1).range_image(drive.sensor) - true_m), 0.95) < 0.02
    assert np.quantile(yard.off_walls_m(yard.moved(poses[1], converted(drive).scan(1).points_m)), 0.95) < 0.005


def test_rings_give_the_mount_of_a_cloud_in_the_vehicles_frame(tmp_path):
    mount = yard.pose([1.3, 0.2, 1.7], pitch=0.05, roll=-0.02)
    folder(tmp_path, points=lambda sweep, _: yard.moved(mount, sweep.raw_m), mount=mount)
    for file in tmp_path.glob("*.bin"):
        np.c_[np.fromfile(file, "<f4").reshape(-1, 4), np.arange(16).repeat(900)].astype("<f4").tofile(file)
    np.savetxt(tmp_path / "poses.txt", yard.vehicle_at(np.arange(3) / 10).reshape(-1, 16))
    drive = drive_in(tmp_path)
    np.testing.assert_allclose(drive.poses, yard.vehicle_at(np.arange(3) / 10) @ mount, atol=0.01)
    np.testing.assert_allclose(drive.sensor.elevation_deg, FAN_DEG, atol=0.02)
    assert "(1.30, 0.20, 1.70)" in drive.notes[0]


def test_one_sensor_is_taken_from_a_merged_cloud(tmp_path):
    def both(sweep, _):
        other = yard.Sweep(0, ROOF, FAN_DEG[:8] + 0.1, 900, 40)
        return np.r_[yard.fired(sweep.raw_m), yard.fired(other.raw_m) + np.array([0, 0, 0.8])]

    first = drive_in(folder(tmp_path, points=both))
    assert (first.sensor.rows, "merges 2 sensors" in first.notes[0]) == (16, True)
    assert abs(len(lv.read_drive(tmp_path, topic="1").scan(0)) - 8 * 900) < 50


def rosette(*_):
    turn = np.linspace(0, 600, 20_000)
    return (
        np.c_[np.ones(len(turn)), 0.6 * np.sin(2.7 * turn) * np.cos(turn), 0.6 * np.sin(2.7 * turn) * np.sin(turn)] * 20
    )


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (lambda sweep, _: sweep.world_m, "world frame"),
        (lambda sweep, _: shuffled(sweep.raw_m + ROOF[:3, 3]), "vehicle's frame"),
        (lambda sweep, _: shuffled(yard.moved(yard.pose([0, 0, 0], pitch=0.03), sweep.raw_m)), "wrong extrinsic"),
        (lambda sweep, _: 1000 * sweep.raw_m, "not in metres"),
        (rosette, "solid-state"),
    ],
)
def test_points_that_fit_no_spinning_sensor_get_a_diagnosis(points, cause, tmp_path):
    drive = lv.read_drive(folder(tmp_path, points=points))
    assert cause in summarise(drive)["diagnosis"]
    with pytest.raises(lv.InputError, match=cause):
        converted(drive)


def test_a_world_that_starts_at_the_first_scan_is_noticed(tmp_path):
    first = yard.vehicle_at(0.0) @ ROOF
    folder(tmp_path, points=lambda sweep, pose: yard.moved(np.linalg.inv(first) @ pose, sweep.raw_m))
    np.savetxt(tmp_path / "poses.txt", (np.linalg.inv(first) @ lv.read_poses(tmp_path / "poses.txt")).reshape(-1, 16))
    with pytest.raises(lv.InputError, match="world frame"):
        drive_in(tmp_path)


def test_a_cameras_poses_are_refused(tmp_path):
    drive = lv.read_drive(folder(tmp_path))
    poses = np.array([yard.pose([0, 0, 2 * frame]) for frame in range(3)])
    with pytest.raises(lv.InputError, match="camera"):
        lv.calibrated(dataclasses.replace(drive, poses=poses, motion=None))


def test_poses_are_estimated_from_the_named_scans_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "FRAMES", range(8))
    true = lv.read_poses(folder(tmp_path, elevation_deg=np.linspace(25, -8, 64)) / "poses.txt")
    (tmp_path / "poses.txt").unlink()
    (tmp_path / "000002.bin").write_bytes(b"")
    (tmp_path / "000007.bin").write_bytes(b"spoilt")
    drive = lv.with_estimated_poses(lv.read_drive(tmp_path), "0:6")
    np.testing.assert_allclose(drive.poses, np.linalg.inv(true[0]) @ true, atol=0.2)
    assert "with ICP from scans 0:6" in drive.notes[0]


def test_rocking_that_the_poses_miss_is_levelled():
    sensor = lv.load_sensor("pandaset_pandar64")
    sweep = yard.Sweep(0, ROOF, sensor.elevation_deg, 1024)
    points_m, fraction = sweep.raw_m.reshape(-1, 3), 10 * sweep.time_s.ravel()
    rise_m = np.deg2rad(0.12) * np.sin(9 * fraction) * np.hypot(*points_m.T[:2])
    rocked_m = points_m + np.outer(rise_m, [0, 0, 1])
    assert np.mean(look_up(sensor, rocked_m).row == sweep.ring.ravel()) < 0.7
    assert np.mean(look_up(sensor, levelled(sensor, rocked_m, fraction)).row == sweep.ring.ravel()) > 0.995
    assert levelled(sensor, points_m, fraction) is points_m


def test_a_slow_drive_with_few_beams_is_not_taken_to_stand_still():
    street = lv.procedural_drive(503, 12, "mini32", natural=False)
    true_m = np.linalg.norm(street.poses[-1, :3, 3] - street.poses[0, :3, 3])
    found = lv.with_estimated_poses(lv.Drive(street.frames, street.scan, sensor=street.sensor))
    assert 1 < true_m < 4 and np.linalg.norm(found.poses[-1, :3, 3]) == pytest.approx(true_m, rel=0.05)

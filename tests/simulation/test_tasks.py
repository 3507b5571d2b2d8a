"""The three tasks and the simulator, with the shipped model on procedural streets."""

import dataclasses
import threading
import time

import jax
import layouts
import numpy as np
import pytest
import yard

import lidarverse_jax as lv
from helpers import compilations, ground_and_wall, poses_ahead, scan_bytes
from lidarverse_data.geometry import inside_box, lift
from lidarverse_data.poses import from_euler
from lidarverse_data.scene import NO_BOXES
from lidarverse_jax.evaluation.cars import cars_placed
from lidarverse_jax.evaluation.scores import range_error, range_images

TEST_STREETS = range(2000, 2012)


@pytest.fixture(params=["mini", "raycast"])
def model(request, mini):
    return mini if request.param == "mini" else lv.load("raycast")


def only(drive, frames):
    def scan(frame):
        assert frame in frames, f"frame {frame} was read"
        return drive.scan(frame)

    return dataclasses.replace(drive, scan=scan)


def test_mini_forecasts_better_than_repeating(mini):
    streets = [lv.procedural_drive(seed, 9, "mini32") for seed in TEST_STREETS]
    true_m = np.array([range_images(street) for street in streets])
    made = (lv.forecast(mini, own, observed=5, frames="5:9", seed=seed, fuse=False) for seed, own in enumerate(streets))
    ours = range_error(np.array(list(map(range_images, made))), true_m[:, 5:])
    assert ours["l1_m"] <= 0.8 * range_error(true_m[:, [4] * 4], true_m[:, 5:])["l1_m"]
    assert ours["returned"] > 0.95


def test_mini_puts_cars_where_the_map_says(mini):
    assert cars_placed(mini, (lv.procedural_drive(seed, 9, "mini32") for seed in TEST_STREETS))["within_1_m"] >= 0.8


def test_an_empty_prediction_does_not_score_well():
    assert range_error(np.zeros((1, 2, 2)), np.ones((1, 2, 2))) == {"l1_m": np.inf, "returned": 0}


def test_the_seed_decides_the_bytes(mini, street):
    first, again, other = (scan_bytes(lv.generate(mini, street, frames=6, seed=seed)) for seed in (1, 1, 2**32 - 1))
    assert first == again != other


def test_a_forecast_reads_no_other_scan_and_no_future_box(model, street):
    blind = dataclasses.replace(only(street, range(6)), boxes=street.boxes[:6] + (NO_BOXES,) * 14)
    expected, found = (lv.forecast(model, d, observed=range(6), frames=range(6, 12)) for d in (street, blind))
    assert scan_bytes(found) == scan_bytes(expected)
    assert (found.frames, found.boxes) == (tuple(range(6, 12)), None)
    assert 0.8 < found.scan(6).measured.mean() < 1


def test_the_model_and_the_ray_caster_never_read_at_once(mini, street):
    reading = threading.Lock()

    def scan(frame):
        assert reading.acquire(blocking=False)
        time.sleep(0.02)
        found = street.scan(frame)
        reading.release()
        return found

    assert len(lv.forecast(mini, dataclasses.replace(street, scan=scan), observed=6, frames="6:8")) == 2


def test_selecting_fewer_frames_changes_none_of_them(mini, street):
    whole, some = (lv.forecast(mini, street, observed="0,3,4", frames=frames) for frames in ("5:16", "9,15"))
    assert scan_bytes(some) == scan_bytes(whole.select([9, 15]))


def test_map_coordinates_give_the_scans_of_local_ones(model, street):
    utm = from_euler(np.array([456_789.0, 5_432_100, 110]), 0.0)
    boxes = tuple(dataclasses.replace(b, world_from_box=utm @ b.world_from_box) for b in street.boxes)
    far = dataclasses.replace(street, poses=utm @ street.poses, boxes=boxes, motion=None)
    near = dataclasses.replace(street, motion=None)
    found, expected = (
        range_images(lv.resimulate(model, d, observed="0,4", frames=6, shift_left_m=1)) for d in (far, near)
    )
    assert (np.abs(found - expected) > 0.01).mean() < 1e-3


def test_the_first_block_after_one_scan_follows_given_poses_past_the_logs_end(mini):
    errors = []
    for seed in TEST_STREETS[:4]:
        street = lv.procedural_drive(seed, 5, "mini32")
        still = np.repeat(street.poses[:1], 4, axis=0)
        made = [
            lv.forecast(mini, street[:1], observed=1, frames="1:5", poses=p, fuse=False)
            for p in (street.poses[1:], still)
        ]
        np.testing.assert_allclose(made[0].times_s, street.times_s[1:])
        errors.append([range_error(range_images(d), range_images(street[1:]))["l1_m"] for d in made])
    driven, standing = np.mean(errors, axis=0)
    assert driven < 0.8 * standing


def test_an_observed_scan_is_replayed_only_at_its_own_pose(mini, street):
    blind = only(street, (0, 1, 4, 9))
    same, shifted = (
        lv.resimulate(mini, blind, observed="0,1,4,9", frames=6, shift_left_m=m, fuse=False) for m in (0, 1.5)
    )
    assert [bool(scan.measured.any()) for scan in same.scans()] == [True, True, False, False, False, False]
    np.testing.assert_allclose(range_images(same[:2]), range_images(street[:2]), atol=1e-4)
    assert not any(scan.measured.any() for scan in shifted.scans())
    np.testing.assert_allclose(
        shifted.poses[:, :3, 3] - street.poses[:6, :3, 3], 1.5 * street.poses[:6, :3, 1], atol=1e-9
    )


def test_a_shift_to_the_left_brings_the_left_wall_nearer(model):
    sensor = lv.load_sensor("mini32")
    scan = lv.Scan.from_range_image(sensor, np.roll(ground_and_wall(sensor, wall_x_m=10), -64, axis=1), measured=True)
    drive = lv.Drive((0, 1, 2), lambda frame: scan, poses_ahead(3), sensor=sensor)
    x, y, z = lv.resimulate(model, drive, observed=3, frames=3, shift_left_m=3.5).scan(1).points_m.T
    assert np.median(y[(np.abs(x) < 4) & (z > -1) & (y > 0)]) == pytest.approx(6.5, abs=0.3)


def test_resimulated_traffic_follows_its_boxes(model):
    def on_traffic(drive, street):
        boxes, range_m = street.boxes[4], range_images(drive.select([4]))
        world_m = lift(street.sensor, street[4].sweeps(), range_m)[range_m > 0]
        raised_m = world_m[world_m[:, 2] > 0.4][:, None]
        return inside_box(raised_m, boxes.world_from_box[boxes.moving], boxes.size_m[boxes.moving] + 0.6).sum()

    found = np.zeros(3)
    for street in (lv.procedural_drive(seed, 9, "mini32") for seed in TEST_STREETS[:4]):
        made = [
            lv.resimulate(model, d, observed="0,8", frames="4:5", fuse=False)
            for d in (street, dataclasses.replace(street, boxes=None))
        ]
        found += [on_traffic(drive, street) for drive in (street, *made)]
    true, with_boxes, without = found
    assert with_boxes > max(0.6 * true, without)


def test_output_comes_in_the_named_sensors_pattern(model, street):
    made = lv.forecast(model, street, observed=3, frames="3:4", sensor="waymo_top")
    scan = made.scan(3)
    assert made.sensor.name == "waymo_top"
    assert len(scan) > 5000
    np.testing.assert_allclose(
        scan.points_m / np.linalg.norm(scan.points_m, axis=1)[:, None],
        made.sensor.rays[scan.row, scan.column],
        atol=1e-5,
    )


def test_guidance_changes_the_result(mini, street):
    results = [scan_bytes(lv.generate(mini, street, frames=1, **options)) for options in ({}, {"guidance": 2.0})]
    assert results[0] != results[1]


def test_a_second_block_compiles_nothing(mini, street):
    def controls(frames):
        return lv.Controls(street.poses[frames], street.boxes[frames], street.map)

    simulator = lv.Simulator(mini)
    state, _ = simulator.step(simulator.reset(jax.random.key(0)), controls(slice(1)))
    with compilations() as compiled:
        for frames in slice(1, 5), slice(5, 7), slice(7, 20):
            state, scans = simulator.step(state, controls(frames))
        assert compiled == []
        jax.jit(lambda x: x + 1)(1)
        assert compiled  # the listener does hear
    assert scans.frames == tuple(range(7, 20))


def test_a_state_is_a_value_and_the_simulator_is_the_forecast(mini, street):
    simulator = lv.Simulator(mini)
    state, scans = simulator.reset(jax.random.key(0), observed=street[:1]), []
    for frames in slice(1, 5), slice(5, 9):
        controls = lv.Controls(street.poses[frames], motion=street.motion[frames])
        (_, first), (state, again) = simulator.step(state, controls), simulator.step(state, controls)
        assert scan_bytes(first) == scan_bytes(again)
        scans.append(range_images(first))
    expected = range_images(lv.forecast(mini, street, observed=1, frames="1:9", fuse=False))
    assert (np.abs(np.concatenate(scans) - expected) > 0.01).mean() < 1e-3


def test_overflow_raises(mini, street):
    with pytest.raises(lv.InputError, match="cache_voxels"):
        lv.Simulator(mini, cache_voxels=2048).reset(0, street)
    for option in "max_boxes", "max_segments":
        simulator = lv.Simulator(mini, **{option: 2})
        with pytest.raises(lv.InputError, match=option):
            simulator.step(simulator.reset(0), lv.Controls(street.poses, street.boxes, street.map))


@pytest.mark.parametrize("intensity", [False, True])
def test_a_sensor_that_faces_and_starts_elsewhere_is_simulated_in_its_own_frame(
    model, intensity, tmp_path, monkeypatch, request
):
    """As nuScenes has it: y is forward, sweeps start on the left, and points are compensated to their end."""
    monkeypatch.setattr(layouts, "FRAMES", range(7))
    drive = dataclasses.replace(lv.read_drive(layouts.nuscenes(tmp_path)), boxes=None, map=None)
    if not intensity:
        drive = drive.with_scans(lambda scan, _: dataclasses.replace(scan, intensity=None))
    elif model.config:
        reason = "mini takes a closed yard with intensity for its own drift, and moves the walls"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    made = lv.resimulate(model, drive, observed=5, frames="5:7", shift_left_m=0.5, fuse=False)
    np.testing.assert_allclose((made.poses[0] - drive.poses[5])[:3, 3], 0.5 * yard.vehicle_at(0.25)[:3, 1], atol=1e-9)
    assert (made.compensated, made.sensor) == (True, drive.sensor)
    world_m = yard.moved(made.poses[1], made.scan(6).points_m)
    off_m = yard.off_walls_m(world_m[world_m[:, 2] > yard.ORIGIN_M[2] + 1])  # a sweep covers 0.45 m
    assert np.quantile(off_m, 0.98) < 0.1 if model.config is None else np.median(off_m) < 0.15


def test_what_a_sensor_sees_and_the_model_does_not_is_named(mini):
    wide = lv.Sensor("wide", tuple(np.linspace(30, -30, 31).tolist()), 256, max_range_m=200)
    made = lv.generate(mini, frames=1, sensor=wide)
    unseen = 31 - len(np.unique(made.scan(0).row))
    assert f"no points on {unseen} of wide's beams" in made.notes[0] and "beyond 100 m" in made.notes[1]
    assert lv.generate(mini, frames=1).notes == ()


def test_a_procedural_street_is_driven_at_the_rate_of_the_sensor(mini):
    slow, fast = (lv.generate(mini, frames=n, sensor=s) for n, s in ((2, "mini32"), (3, "nuscenes_hdl32e")))
    np.testing.assert_allclose(fast.times_s, [0, 0.05, 0.1])
    np.testing.assert_allclose(fast.poses[2], slow.poses[1], atol=1e-4)

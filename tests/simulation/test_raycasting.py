"""`raycast` and fusion, in the yard and on streets whose truth is known."""

import dataclasses

import numpy as np
import pytest
import yard
from layouts import ROOF
from PIL import Image

import lidarverse_jax as lv
from lidarverse_data.geometry import inside_box, lift
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.raycasting.fusion import fuse
from lidarverse_jax.raycasting.raycast import Raycaster
from lidarverse_jax.viz import colours

SENSOR = lv.load_sensor("mini32")
RAYCAST = lv.load("raycast")
SIZE_M = np.array([4.4, 1.8, 1.7])


def car_at(time_s, speed):
    return yard.pose(yard.ORIGIN_M + np.array([14 + speed * time_s, 6, 0.85]))


def yard_drive(speed=0.0, count=10, size_m=SIZE_M, window=False):
    """With a car in it. Returns the drive, and where each scan shows the car."""
    images, on_car = [], []
    for frame in range(count):
        sweep = yard.Sweep(frame / 10, ROOF, SENSOR.elevation_deg, 256)
        from_m = (sweep.vehicle @ ROOF)[:, :3, 3]
        rays, centre_m = (sweep.world_m - from_m) / sweep.range_m[..., None], car_at(frame / 10, speed)[:3, 3]
        with np.errstate(divide="ignore"):
            faces_m = np.sort([(centre_m + side * size_m / 2 - from_m) / rays for side in (-1, 1)], axis=0)
        enter_m = faces_m[0].max(axis=-1)
        on_car.append((enter_m > 0) & (enter_m < faces_m[1].min(axis=-1)))
        height_m = (from_m + rays * np.where(on_car[-1], enter_m, 0)[..., None])[..., 2] - yard.ORIGIN_M[2]
        is_glass = window & on_car[-1] & (np.abs(height_m - 1.0) < 0.3)
        images.append(np.float32(np.where(on_car[-1], enter_m, sweep.range_m) * ~is_glass))
    scans = [lv.Scan.from_range_image(SENSOR, image, measured=True) for image in images]
    brightness = (np.float32(0.2 + 0.6 * own[image > 0]) for own, image in zip(on_car, images, strict=True))
    scans = [dataclasses.replace(scan, intensity=own) for scan, own in zip(scans, brightness, strict=True)]
    times_s = np.arange(count) / 10
    return lv.Drive(
        tuple(range(count)), scans.__getitem__, yard.vehicle_at(times_s) @ ROOF, times_s, SENSOR, pose_phase=0.0
    ), on_car


def errors_m(made, true):
    found_m, true_m = range_images(made), range_images(true.select(made.frames))
    return np.where(found_m > 0, np.abs(found_m - true_m), np.nan)


def test_surfaces_are_exact_and_what_stands_in_front_is_not_fattened():
    drive, on_car = yard_drive()
    made = lv.resimulate(RAYCAST, drive, observed="0,4,9", frames="2,6")
    error_m = errors_m(made, drive)
    assert np.isnan(error_m).mean() < 0.03
    assert np.nanquantile(error_m, 0.8) < 0.01
    assert np.sum(made.scan(6).intensity > 0.5) == pytest.approx(on_car[6].sum(), rel=0.08)
    assert made.scan(6).measured.all()
    np.testing.assert_allclose(
        range_images(lv.resimulate(RAYCAST, drive, observed="0,4", frames="4,")), range_images(drive[4]), 1e-6
    )


def test_poses_that_drift_are_refined_against_the_scans():
    drive, _ = yard_drive()
    drift = np.array([yard.pose([0, 0.03 * frame, 0.02 * frame], 0.001 * frame) for frame in range(10)])
    logged = dataclasses.replace(drive, poses=drive.poses @ drift)
    assert np.nanmedian(errors_m(lv.resimulate(RAYCAST, logged, observed="0,4,9", frames="2,6"), drive)) < 0.015


@pytest.mark.parametrize("speed", [-8.0, 14.0], ids=["oncoming", "driving away"])
def test_a_car_with_no_box_leaves_no_trail_and_goes_on(speed):
    drive, on_car = yard_drive(speed)
    made = lv.forecast(RAYCAST, drive, observed=5, frames="9,")
    scan, range_m = made.scan(9), range_images(made)
    world_m = lift(SENSOR, made.sweeps(), range_m)[range_m > 0]
    of_car = inside_box(world_m, car_at(0.9, speed), SIZE_M + 0.8) & (world_m[:, 2] > yard.ORIGIN_M[2] + 0.3)
    assert of_car.sum() > 0.6 * on_car[9].sum()
    assert not scan.measured[of_car].any()
    assert np.sum(yard.off_walls_m(world_m[scan.measured]) > 0.4) <= 0.05 * on_car[4].sum()


def test_a_lorry_that_slides_along_its_own_side_is_followed():
    drive, _ = yard_drive(4.0, size_m=np.array([14, 2.5, 3.4]))
    (lorry, *_) = Raycaster(drive[:5], drive[9])._sources.source(4).actors
    np.testing.assert_allclose(lorry.velocity_m_per_s, [4, 0, 0], atol=0.5)


def test_the_wall_does_not_show_through_a_moving_cars_glass():
    drive, on_car = yard_drive(-4.0, window=True)
    is_glass = on_car[7] & (range_images(drive[7])[0] == 0)
    assert is_glass.sum() > 50
    assert np.mean(range_images(lv.forecast(RAYCAST, drive, observed=7, frames="7,"))[0][is_glass] > 0) < 0.3


def scan_of(drive, range_m):
    return lv.Scan.from_range_image(drive.sensor, np.float32(range_m), measured=False)


def test_fusion_keeps_each_measurement_and_adds_only_what_could_be_there():
    drive, _ = yard_drive()
    caster, true_m = Raycaster(drive[:2], drive[9]), range_images(drive[9])[0]
    cast = caster.cast(0)
    is_open = cast.range_m == 0
    right, biased, wrong = (fuse(caster, 0, cast, scan_of(drive, true_m * factor)) for factor in (1, 0.95, 0.5))
    for fused in right, biased, wrong:
        np.testing.assert_array_equal(fused.range_m[~is_open], cast.range_m[~is_open])
        np.testing.assert_array_equal(fused.measured, ~is_open)
    assert is_open.sum() > 100
    assert np.mean(right.range_m[is_open] > 0) > 0.85
    assert np.median(np.abs(biased.range_m / true_m - 1)[is_open]) < 0.01
    assert np.mean(wrong.range_m[is_open] > 0) < 0.15


def test_far_from_the_observed_scans_the_model_is_left_alone():
    drive, _ = yard_drive(count=2)
    far = dataclasses.replace(drive[1], poses=drive.poses[1:] @ yard.pose([300, 0, 0]))
    caster, generated_m = Raycaster(drive[:1], far), range_images(drive)[0]
    fused_m = fuse(caster, 0, caster.cast(0), scan_of(drive, generated_m)).range_m
    np.testing.assert_allclose(fused_m, generated_m, rtol=1e-6)


def test_output_is_fused_by_default_and_says_which_points_are_which(lidarverse, street, tmp_path):
    lv.write_drive(street[:9], tmp_path / "log")
    usual = "forecast", tmp_path / "log", "--observed", "0:1", "--frames", "8:9", "--out"
    for name, options in ("fused", ()), ("alone", ["--no-fuse"]), ("cast", ["--model", "raycast"]):
        assert lidarverse(*usual, tmp_path / name, *options)[0] == 0
    fused, alone, cast = (lv.read_drive(tmp_path / name).scan(8) for name in ("fused", "alone", "cast"))
    np.testing.assert_array_equal(fused.points_m[fused.measured], cast.points_m)
    assert len(fused) > len(cast)
    assert not alone.measured.any()
    pale = {tuple(colour) for colour in colours.PALETTE[-colours.SHADES :].tolist()}
    shown = (
        {colour for _, colour in Image.open(tmp_path / name / "preview.gif").convert("RGB").getcolors()}
        for name in ("fused", "alone")
    )
    assert [len(own & pale) > 5 for own in shown] == [True, False]

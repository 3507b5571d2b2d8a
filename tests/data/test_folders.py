import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import lidarverse_jax as lv
from helpers import files_in, ground_and_wall, poses_ahead, scan_bytes
from lidarverse_data.calibration import sensor_of
from lidarverse_data.clouds import read_cloud, write_cloud
from lidarverse_data.writer import write_folder

LINES = ["1 0 0 0.5 0 1 0 0 0 0 1 0", "1 0 0 1.5 0 1 0 0 0 0 1 0"]


def plain_folder(folder, names=("0.bin", "1.bin"), sensor="nuscenes_hdl32e"):
    sensor = lv.load_sensor(sensor)
    folder.mkdir(exist_ok=True)
    for i, name in enumerate(names):
        write_cloud(
            folder / "new.bin",
            lv.Scan.from_range_image(sensor, ground_and_wall(sensor, wall_x_m=20 - i), measured=True),
        )
        (folder / "new.bin").rename(folder / name)
    np.savetxt(folder / "poses.txt", poses_ahead(len(names))[:, :3].reshape(-1, 12))
    return folder


@pytest.mark.parametrize("cloud_format", ["bin", "pcd", "ply"])
def test_an_output_folder_opens_as_the_drive_that_was_written(tmp_path, street, cloud_format):
    drive = street[10:13]
    lv.write_drive(drive, tmp_path / "out [1] é", format=cloud_format)
    back = lv.read_drive(tmp_path / "out [1] é")
    assert (back.frames, back.sensor, back.pose_phase, back.format) == (drive.frames, drive.sensor, 0.0, "lidarverse")
    assert scan_bytes(back) == scan_bytes(drive)
    np.testing.assert_allclose(back.poses, drive.poses, atol=1e-12)
    np.testing.assert_allclose(back.times_s, drive.times_s)
    assert [b.to_json() for b in back.boxes] == [b.to_json() for b in drive.boxes]
    assert back.map.to_json() == drive.map.to_json()
    for name in "row", "column", "time_s", "measured", "intensity":
        np.testing.assert_array_equal(getattr(back.scan(11), name), getattr(drive.scan(11), name))
    assert (tmp_path / "out [1] é" / "scans" / f"000010.{cloud_format}").exists()
    with Image.open(tmp_path / "out [1] é" / "preview.gif") as preview:
        assert preview.n_frames == 3
        assert len(preview.convert("RGB").getcolors()) > 100


@pytest.mark.parametrize("suffix", [".bin", ".pcd", ".ply"])
def test_clouds_empty_and_truncated(tmp_path, suffix):
    file = tmp_path / f"scan{suffix}"
    for count in 0, 1, 50:
        write_cloud(file, lv.Scan(np.ones((count, 3), np.float32), np.arange(count)))
        assert read_cloud(file).intensity.tolist() == list(range(count))
    file.write_bytes(file.read_bytes()[: -7 if suffix == ".bin" else -32])
    with pytest.raises(lv.InputError, match=f"scan{suffix}"):
        read_cloud(file)


def test_other_files_and_other_runs_are_never_overwritten_unasked(tmp_path, street):
    run = dataclasses.replace(street[:3], run={"seed": 0})
    lv.write_drive(run, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    for other in street[:3], run[:2], dataclasses.replace(run, run={"seed": 1}):
        with pytest.raises(lv.InputError, match="--overwrite"):
            lv.write_drive(other, tmp_path)
    assert files_in(tmp_path) == before
    lv.write_drive(run, tmp_path)
    lv.write_drive(street[5:7], tmp_path, overwrite=True)
    assert lv.read_drive(tmp_path).frames == (5, 6)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(lv.InputError, match="being read"):
        lv.write_drive(lv.read_drive(tmp_path)[:1], tmp_path, overwrite=True)


def test_a_failed_run_leaves_earlier_output_alone_and_its_own_scans_readable(tmp_path, street):
    def failing():
        yield street.scan(0)
        raise KeyboardInterrupt

    lv.write_drive(street[5:7], tmp_path / "old")
    before = files_in(tmp_path / "old")
    for folder in "old", "new":
        with pytest.raises(KeyboardInterrupt):
            write_folder(street[:3], failing(), tmp_path / folder, overwrite=True)
    assert files_in(tmp_path / "old") == before
    assert scan_bytes(lv.read_drive(tmp_path / "new")) == scan_bytes(street[:1])
    assert json.loads((tmp_path / "new/run.json").read_text())["complete"] is False


def test_a_second_run_into_a_folder_is_refused_until_the_first_has_ended(tmp_path, street):
    def interrupted():
        yield street.scan(0)
        with pytest.raises(lv.InputError, match="Another run"):
            lv.write_drive(street[5:7], tmp_path / "x/..", overwrite=True)
        yield street.scan(1)

    write_folder(street[:2], interrupted(), tmp_path)
    assert scan_bytes(lv.read_drive(tmp_path)) == scan_bytes(street[:2])
    lv.write_drive(street[5:7], tmp_path, overwrite=True)


def test_a_newer_format_is_refused(tmp_path):
    (plain_folder(tmp_path) / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(lv.InputError, match="Upgrade"):
        lv.read_drive(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES),
        "My drive 2\n\n" + "\n\n".join(LINES) + "\n,,,\n",
        "# comment\n" + "\n".join(line.replace(" ", ", ") for line in LINES),
        "\n".join(line.replace(" ", ";").replace(".", ",") for line in LINES),
        "\n".join(line.replace(" ", "\t") + "\t0\t0\t0\t1" for line in LINES),
    ],
)
def test_poses_as_people_save_them(tmp_path, text):
    (tmp_path / "poses.txt").write_text(text, "utf-8")
    expected = poses_ahead(2)
    expected[:, 0, 3] += 0.5
    np.testing.assert_allclose(lv.read_poses(tmp_path / "poses.txt"), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES[0] + "\n1 0 0", "Line 2"),
        ("0.1 0 0 0 0 0 0 1 0", "9 values"),
        (LINES[0].replace("0.5", "nan"), "Pose 1"),
        (LINES[0] + "\n" + LINES[1].replace("1 0 0", "2 0 0", 1), "Pose 2"),
        ("x" + LINES[0] + "\n" + LINES[1], "Line 1"),
        (LINES[0], "1 rows for 2 scans"),
        ("", "no numbers"),
    ],
)
def test_bad_poses_name_their_cause(tmp_path, text, message):
    (plain_folder(tmp_path) / "poses.txt").write_text(text)
    with pytest.raises(lv.InputError, match=message):
        lv.read_drive(tmp_path)


@pytest.mark.parametrize(
    ("names", "frames"),
    [
        (("9.BIN", "10.bin"), (9, 10)),
        (("scan_9.bin", "Scan_10.bin"), (0, 1)),
        (("1317384506000.bin", "1317384506100.bin"), (0, 1)),
        (("5.25.bin", "5.3.bin"), (0, 1)),
    ],
)
def test_scans_come_in_the_order_of_their_names(tmp_path, names, frames):
    drive = lv.read_drive(plain_folder(tmp_path, names))
    assert drive.frames == frames
    assert [round(float(scan.points_m[:, 0].max())) for scan in drive.scans()] == [20, 19]


@pytest.mark.parametrize("name", ["kitti_hdl64e", "nuscenes_hdl32e", "pai_pandar128", "waymo_top"])
def test_a_known_sensor_is_recognised(tmp_path, name):
    assert sensor_of(lv.read_drive(plain_folder(tmp_path, sensor=name))).name == name


def test_an_unknown_sensor_is_fitted_and_a_shapeless_cloud_refused(tmp_path):
    own = lv.Sensor("own", tuple(np.linspace(15.0, -15, 16).tolist()), 360, first_azimuth_deg=180.3)
    drive = lv.read_drive(plain_folder(tmp_path, sensor=own))
    np.testing.assert_allclose(sensor_of(drive).rays, own.rays, atol=1e-4)
    for name in "0.bin", "1.bin":
        write_cloud(tmp_path / name, lv.Scan(np.random.default_rng(0).normal(size=(5000, 3)) * 10))
    with pytest.raises(lv.InputError, match="--sensor"):
        sensor_of(drive)


def test_a_root_of_several_drives_lists_them(tmp_path):
    plain_folder(tmp_path / "monday")
    assert len(lv.read_drive(tmp_path)) == 2
    plain_folder(tmp_path / "tuesday", ("0.bin",))
    with pytest.raises(lv.InputError, match="monday, tuesday"):
        lv.read_drive(tmp_path)
    assert len(lv.read_drive(tmp_path, drive="tue")) == 1

import numpy as np
import pytest
from scipy.spatial import KDTree

import lidarverse_jax as lv
from lidarverse_data.calibration import sensor_of
from lidarverse_data.geometry import inside_box, look_up
from lidarverse_data.poses import transform
from lidarverse_data.trajectory import path_length_m


def test_a_drive_heading_north(tmp_path):
    """Made here from the format's definition: the LiDAR is 1 m ahead of the IMU, and a car pulls away from it."""
    drive = tmp_path / "day_drive_0001_sync"
    for folder in "velodyne_points/data", "oxts/data":
        (drive / folder).mkdir(parents=True)
    for frame in range(3):
        np.array([[5, 0, 0, 0.5], [np.nan, 0, 0, 0]], "<f4").tofile(drive / f"velodyne_points/data/{frame:010d}.bin")
        latitude = 49 + np.rad2deg(2 * frame / 6_378_137)
        np.savetxt(drive / f"oxts/data/{frame:010d}.txt", [[latitude, 8, 100, 0, 0, np.pi / 2, *[0] * 24]])
    (drive / "oxts/timestamps.txt").write_text("".join(f"2011-09-26 13:02:25.{i}00000000\n" for i in range(3)))
    steps = "<item><tx>10</tx><ty>2</ty><tz>-1.7</tz><rz>0</rz></item>" * 2
    track = f"<objectType>Car</objectType><h>1.4</h><w>2</w><l>4</l><first_frame>1</first_frame><poses>{steps}</poses>"
    (drive / "tracklet_labels.xml").write_text(f"<root><tracklets><item>{track}</item></tracklets></root>")
    with pytest.raises(lv.InputError, match=r"calib_imu_to_velo\.txt is missing"):
        lv.read_drive(drive)
    (tmp_path / "calib_imu_to_velo.txt").write_text("calib_time: 16:47:16\nR: 1 0 0 0 1 0 0 0 1\nT: -1 0 0\n")

    found = lv.read_drive(tmp_path)
    np.testing.assert_allclose(found.poses[:, :3, 3], [[0, 0, 0], [2, 0, 0], [4, 0, 0]], atol=1e-4)
    np.testing.assert_allclose(found.times_s, [0, 0.1, 0.2])
    np.testing.assert_allclose(found.boxes[2].world_from_box[0, :3, 3], [14, 2, -1], atol=1e-4)
    assert [boxes.moving.tolist() for boxes in found.boxes] == [[], [False], [True]]  # known from the past alone
    assert found.scan(1).intensity.tolist() == [0.5]


def test_real_drive(kitti):
    drive = lv.read_drive(kitti)
    assert (drive.format, len(drive), round(path_length_m(drive.poses))) == ("kitti_raw", 108, 107)
    assert len({track for boxes in drive.boxes for track in boxes.track}) == 15
    first, second = (transform(drive.poses[i], drive.scan(i).points_m) for i in (10, 11))
    assert np.median(KDTree(first).query(second[second[:, 2] > -1][::20])[0]) < 0.07
    boxes = drive.boxes[10]
    assert inside_box(first, boxes.world_from_box[0], boxes.size_m[0]).sum() > 100


def test_the_beam_table_recovers_the_stored_rings(kitti):
    points_m = lv.read_drive(kitti).scan(0).points_m
    ring = np.r_[0, np.cumsum(np.diff(np.arctan2(points_m[:, 1], points_m[:, 0]) % (2 * np.pi)) < -np.pi)]
    assert (look_up(lv.load_sensor("kitti_hdl64e"), points_m).row == ring).mean() > 0.999


def test_real_folder_of_pcd_files(samples):
    drive = lv.read_drive(samples / "pcd_folder")
    assert (len(drive), round(path_length_m(drive.poses)), sensor_of(drive).name) == (22, 17, "kitti_hdl64e")

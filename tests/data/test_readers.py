"""Each format, written from its definition, must give back the same yard."""

import json

import layouts
import numpy as np
import pytest
import yard

import lidarverse_jax as lv
from lidarverse_data.calibration import calibrated
from lidarverse_data.compensation import as_measured, compensated
from lidarverse_data.converting import converted

# Beams, whether points are compensated, and how far from the walls they may lie after a round trip.
FORMATS = {
    "waymo_v1": (16, True, 0.03),
    "waymo_v2": (16, True, 0.03),
    "nuscenes": (32, True, 0.03),
    "argoverse2": (32, True, 0.03),
    "pandaset": (64, True, 0.03),
    "pai": (128, False, 0.1),  # the authors' binning turns the image by half a column
    "rds_hq": (128, True, 0.03),
    "lidarverse_sample": (16, False, 0.005),
    "ros1": (16, False, 0.005),
    "ros2": (16, False, 0.005),
    "mcap": (16, False, 0.005),
}


def in_world(drive, position):
    scan = drive.scan(drive.frames[position])
    if not drive.compensated:
        scan = compensated(scan, drive.sensor, drive.motion[position], drive.pose_phase)
    return yard.moved(drive.poses[position], scan.points_m)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_yard(name, tmp_path):
    (beams, is_compensated, tolerance_m), _ = FORMATS[name], (tmp_path / "in").mkdir()
    getattr(layouts, name)(tmp_path / "in")
    lv.write_drive(converted(lv.read_drive(tmp_path / "in")), tmp_path / "out")
    drive = lv.read_drive(tmp_path / "out")
    assert (drive.frames, drive.sensor.rows, drive.compensated) == ((0, 1, 2), beams, is_compensated)
    np.testing.assert_allclose(np.diff(drive.times_s), drive.period_s, rtol=1e-4)
    for position in 1, 0, 2:  # out of order, too
        assert np.quantile(yard.off_walls_m(in_world(drive, position)), 0.9) < tolerance_m
    measured = as_measured(drive).scan(1)
    assert (measured.range_image(drive.sensor) > 0).mean(axis=1).min() > 0.97
    if name != "lidarverse_sample":
        assert np.median(measured.intensity) == pytest.approx(0.25, abs=0.002)
        assert np.median(drive.scan(1).intensity) == np.median(lv.read_drive(tmp_path / "in").scan(1).intensity)
    heading = drive.poses[1, :3, :3] @ yard.pose(np.zeros(3), np.deg2rad(drive.sensor.forward_deg))[:3, 0]
    assert heading[0] > 0.99
    if name not in ("ros1", "ros2", "mcap"):
        np.testing.assert_allclose(drive.boxes[1].world_from_box, [layouts.BOX], atol=1e-4)
        np.testing.assert_allclose(drive.boxes[1].size_m, [yard.BOX_SIZE_M])
    if name not in ("ros1", "ros2", "mcap", "pandaset", "waymo_v2"):
        assert drive.map.kinds.count("lane_line") == 1
        np.testing.assert_allclose(drive.map.lines_m[drive.map.kinds.index("lane_line")][:, :2], yard.LINE_M[:, :2])


@pytest.mark.parametrize("name", ["waymo_v1", "waymo_v2", "ros1", "ros2", "mcap"])
def test_frames_of_one_file_come_in_any_order(name, tmp_path):
    drive = lv.read_drive(getattr(layouts, name)(tmp_path, columns=64))
    scans = [scan.points_m.tobytes() for scan in drive.scans()]
    assert len(set(scans)) == 3
    assert all(drive.scan(frame).points_m.tobytes() == scans[frame] for frame in (2, 0, 0, 2, 1))


def test_the_upside_down_sensor_of_argoverse_is_chosen_by_name(tmp_path):
    drive = calibrated(lv.read_drive(layouts.argoverse2(tmp_path), topic="down_lidar"))
    assert drive.sensor.elevation_deg[0] == pytest.approx(25, abs=0.02)
    assert drive.poses[0, 2, 3] - yard.ORIGIN_M[2] == pytest.approx(1.7)
    with pytest.raises(lv.InputError, match="up_lidar, down_lidar"):
        lv.read_drive(tmp_path, topic="top")


def test_a_lane_of_nuscenes_bends_left_and_right(tmp_path):
    found = lv.read_drive(layouts.nuscenes(tmp_path, 8) / "v1.0-mini").map
    assert sorted(found.kinds) == ["crosswalk", "lane_centre", "lane_line"]  # and no line from across the city
    np.testing.assert_allclose(found.lines_m[-1][-1, :2] - yard.LINE_M[0, :2], [20, 23], atol=1e-9)


def test_a_root_of_mixed_formats_lists_its_drives(tmp_path):
    layouts.waymo_v1(tmp_path / "a/b", columns=8)
    layouts.nuscenes(tmp_path / "c", 8)
    with pytest.raises(lv.InputError, match=r"segment-1\.tfrecord, scene-0001; expected one drive"):
        lv.read_drive(tmp_path)
    assert lv.read_drive(tmp_path, drive="0001").format == "nuscenes"


@pytest.mark.parametrize("suffix", [".npy", ".las", ".laz", ".pcd", ".ply", ".pcd.bin"])
def test_each_kind_of_cloud_file(suffix, tmp_path):
    table = np.array([[5.5, 1.25, -1, 9, 3], [0, 0, 0, 0, 0], [7.25, -2, 0.5, 200, 1]], np.float32)
    text, file = "\r\n".join("  ".join(map(str, row)) for row in table), tmp_path / f"SCAN{suffix.upper()}"
    if suffix in (".las", ".laz"):
        import laspy

        cloud = laspy.create(point_format=1)
        cloud.x, cloud.y, cloud.z, cloud.intensity = table.T[:4]
        cloud.write(file)
    elif suffix == ".npy":
        with file.open("wb") as opened:
            np.save(opened, table)
    else:
        names = "x y z Intensity ring"
        pcd = f"VERSION .7\nFIELDS {names}\nSIZE 4 4 4 4 4\nTYPE F F F F F\nCOUNT 1 1 1 1 1\n"
        pcd += "WIDTH 3\nHEIGHT 1\nPOINTS 3\nDATA ascii\n"
        ply = "ply\nformat ascii 1.0\nelement vertex 3\n" + "".join(f"property float {n}\n" for n in names.split())
        file.write_bytes(
            {".pcd": (pcd + text).encode(), ".ply": f"{ply}end_header\n{text}".encode()}.get(suffix, table.tobytes())
        )
    for path in tmp_path, file:
        scan = lv.read_drive(path).scan(0)
        np.testing.assert_array_equal(np.c_[scan.points_m, scan.intensity], table[::2, :4])
        assert suffix in (".las", ".laz") or scan.row.tolist() == [3, 1]


def test_a_scene_of_the_users_own_needs_no_scans(tmp_path):
    car = {"track": "car", "size_m": [4, 2, 1.5]}
    boxes = {"all": [{"track": 7, "label": "Van", "size_m": [5, 2, 2], "centre_m": [9, 3, 1], "yaw_deg": 90}]}
    boxes |= {str(frame): [car | {"centre_m": [20 + frame, 0, 0.75]}] for frame in range(3)}
    scene = {"boxes": boxes, "map": [{"kind": "lane_line", "points_m": [[0, 2, 0], [50, 2, 0]]}]}
    (tmp_path / "Scene.json").write_text(json.dumps(scene), "utf-8-sig")
    (tmp_path / "poses.csv").write_text("x,y,z,yaw_deg\n0,0,1.8,0\n1,0,1.8,1\n2,0,1.8,2\n")
    drive = lv.read_drive(tmp_path)
    assert [(b.track, b.moving.tolist()) for b in drive.boxes[::2]] == [
        (("7", "car"), [False, m]) for m in (False, True)
    ]
    np.testing.assert_allclose(drive.boxes[2].world_from_box[0], yard.pose([9, 3, 1], np.pi / 2), atol=1e-12)
    with pytest.raises(lv.InputError, match="no scans"):
        drive.scan(0)
    (tmp_path / "Scene.json").write_text(json.dumps(scene).replace("yaw_deg", "yaw"))
    with pytest.raises(lv.InputError, match="the key 'yaw'"):
        lv.read_drive(tmp_path)

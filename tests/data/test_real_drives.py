"""Every real sample, against what its makers say of it."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import lidarverse_jax as lv
from lidarverse_data.geometry import inside_box
from lidarverse_data.poses import invert, transform
from lidarverse_data.summary import summarise


@pytest.mark.parametrize(
    ("path", "kind", "beams", "is_compensated"),
    [
        ("kitti_raw/2011_09_26/2011_09_26_drive_0052_sync", "kitti_raw", 64, False),
        ("kitti_odometry", "kitti_odometry", 64, True),
        ("kitti_tracking", "kitti_tracking", 64, False),
        ("pcd_folder", "folder", 64, False),
        ("pandaset", "pandaset", 64, True),
        ("av2", "argoverse2", 32, True),
        ("nuscenes", "nuscenes", 32, True),
        ("ply_folder", "folder", 32, True),
        ("ros", "ros", 64, False),
    ],
)
def test_inspect_and_convert(lidarverse, samples, tmp_path, path, kind, beams, is_compensated):
    facts = json.loads(lidarverse("inspect", samples / path, "--json")[1])
    assert [facts[name] for name in ("format", "beams", "motion_compensated", "empty_rows")] == [
        kind,
        beams,
        is_compensated,
        0,
    ]
    assert facts["alignment_cm"] is None or facts["alignment_cm"] < 8
    last = facts["last_frame"]
    assert lidarverse("convert", samples / path, "--frames", f"{max(last - 1, 0)},{last}", "--out", tmp_path)[0] == 0
    original, made = lv.calibrated(lv.read_drive(samples / path)).scan(last), lv.read_drive(tmp_path).scan(last)
    gap_m, nearest = KDTree(original.points_m, balanced_tree=False).query(made.points_m[::7])
    assert np.median(gap_m) < 0.02
    assert len(np.unique(made.row)) == beams
    assert np.mean(made.intensity[::7] == original.intensity[nearest]) > 0.9


def points_in_boxes(drive):
    world_m, boxes = transform(drive.poses[0], drive.scan(0).points_m.astype(np.float64)), drive.boxes[0]
    local_m = (transform(invert(pose), world_m) for pose in boxes.world_from_box)
    counts = (
        int((np.abs(own) <= size_m / 2).all(axis=1).sum()) for own, size_m in zip(local_m, boxes.size_m, strict=True)
    )
    return dict(zip(boxes.track, counts, strict=True))


def test_each_box_of_nuscenes_holds_its_count(samples):
    rows = json.loads((samples / "nuscenes/v1.0-mini/sample_annotation.json").read_text())
    assert len(rows) == 68
    assert points_in_boxes(lv.read_drive(samples / "nuscenes")) == {
        r["instance_token"]: r["num_lidar_pts"] for r in rows
    }


def test_the_boxes_and_lanes_of_argoverse_line_up_with_its_scan(samples):
    up, down = (lv.read_drive(samples / "av2", topic=name) for name in ("up_lidar", "down_lidar"))
    rows = pd.read_feather(next(samples.glob("av2/sensor/val/*/annotations.feather")))
    true = rows[rows.timestamp_ns == 315966265259836000].set_index("track_uuid").num_interior_pts
    found = (pd.Series(points_in_boxes(up)) + pd.Series(points_in_boxes(down)))[true.index]
    assert np.abs(found - true).sum() < 0.002 * true.sum()

    scan = up.scan(0)
    world_m = transform(up.poses[0], scan.points_m)
    painted = [line_m for line_m, kind in zip(up.map.lines_m, up.map.kinds, strict=True) if kind == "lane_line"]
    on_lines_m = np.concatenate([np.linspace(m[:-1], m[1:], 200).reshape(-1, 3) for m in painted])

    def brightness(shift_m):
        return scan.intensity[KDTree(on_lines_m + shift_m).query(world_m, distance_upper_bound=0.15)[0] < 1].mean()

    assert brightness(0) > max(brightness(np.array([x, y, 0])) for x, y in ((0.5, 0.7), (-0.5, -0.7)))
    gap_m, nearest = KDTree(on_lines_m[:, :2]).query(world_m[:, :2])
    assert np.median(np.abs(world_m[gap_m < 0.1, 2] - on_lines_m[nearest[gap_m < 0.1], 2])) < 0.1


@pytest.mark.parametrize("path", ["pandaset", "kitti_tracking"])
def test_cars_lie_along_their_boxes(samples, path):
    drive = lv.read_drive(samples / path)
    world_m, boxes = transform(drive.poses[0], drive.scan(0).points_m), drive.boxes[0]
    cars = np.array(boxes.label) == "car"

    def held(order):  # above the ground
        pairs = zip(boxes.world_from_box[cars], boxes.size_m[cars][:, order] - [0, 0, 0.4], strict=True)
        return sum(inside_box(world_m, pose, size_m).sum() for pose, size_m in pairs)

    assert held([0, 1, 2]) > max(1000, 1.3 * held([1, 0, 2]))


@pytest.mark.parametrize(
    ("path", "facts"),
    [
        ("rds_hq", {"frames": 100, "path_m": pytest.approx(102.5, abs=1), "map_lines": 964}),
        ("waymo/v1", {"frames": 1, "boxes": 18, "beams": 64}),
        ("waymo/v2", {"frames": 199}),
    ],
)
def test_samples_without_scans_are_scenes(samples, path, facts):
    found = summarise(lv.read_drive(samples / path))
    assert {name: found[name] for name in facts} == facts
    assert found["scans"] == 0


def test_packets_get_a_way_to_convert_them(samples):
    with pytest.raises(lv.InputError, match="ROS driver"):
        lv.read_drive(samples / "ouster")


def test_kitti_odometry_as_a_bare_folder_is_found_to_be_compensated(samples):
    drive = lv.calibrated(lv.read_drive(samples / "kitti_odometry/sequences/00/velodyne"))
    assert (drive.sensor.name, drive.compensated, drive.pose_phase) == (
        "kitti_hdl64e",
        True,
        pytest.approx(0.5, abs=0.05),
    )


@pytest.mark.parametrize(
    ("name", "last"), [pytest.param("pandaset/002", 53, marks=pytest.mark.slow), ("pcd_folder/kitti_drive_0048", 12)]
)
def test_forecasts_of_pandaset_and_of_a_folder_without_poses(lidarverse, samples, tmp_path, name, last):
    true, path = lv.read_drive(samples / name), samples / name
    if is_bare := "pcd" in name:
        path = shutil.copytree(path, tmp_path / "bare", ignore=lambda *_: ["poses.txt"])
    span = "--observed", f"{last - 8}:{last - 3}", "--frames", f"{last - 3}:{last + 1}"
    status, _, said = lidarverse("forecast", path, *span, "--model", "raycast", "--out", tmp_path / "out")
    assert (status, "with ICP" in said) == (0, is_bare)
    true_m = true.scan(last).points_m[::20]
    true_m = true_m[(true_m[:, 2] > -1) & (np.linalg.norm(true_m, axis=1) < 25)]
    scans = lv.read_drive(tmp_path / "out").scan(last), true.scan(last - 4)
    ours_m, repeated_m = (np.median(KDTree(scan.points_m).query(true_m)[0]) for scan in scans)
    assert ours_m < 0.6 * repeated_m


def test_estimated_poses_drift_by_under_2_per_cent_on_kitti(kitti):
    true = lv.read_drive(kitti)[:30]
    found = lv.with_estimated_poses(dataclasses.replace(true, poses=None, motion=None))
    way_m = (np.linalg.inv(true.poses[0]) @ true.poses[-1])[:3, 3]
    assert np.linalg.norm(found.poses[-1, :3, 3] - way_m) < 0.02 * np.linalg.norm(way_m)

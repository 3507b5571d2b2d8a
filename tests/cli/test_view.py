import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lidarverse_jax as lv
from lidarverse_data.poses import from_euler
from lidarverse_jax.viz import colours
from lidarverse_jax.viz.recording import write_recording

UTM = from_euler(np.array([500_000.3, 5_400_000.7, 120]), 0.0)


def logged(file, entity, component):
    """What a recording holds, by frame."""
    from rerun.chunk import RrdReader

    batches = (chunk.to_record_batch() for chunk in RrdReader(file).stream() if chunk.entity_path == entity)
    rows = (row for batch in batches for row in batch.to_pylist() if row.get(component) is not None)
    return {row.get("frame"): np.array(row[component]) for row in rows}


def test_a_recording_holds_each_frame_beside_its_truth_and_keeps_utm_precision(street, tmp_path):
    boxes = [dataclasses.replace(own, world_from_box=UTM @ own.world_from_box) for own in street.boxes[:3]]
    boxes[2] = boxes[2][[]]
    far = dataclasses.replace(street[:3], poses=UTM @ street.poses[:3], boxes=tuple(boxes))
    lv.view(far, file := tmp_path / "new/drive.rrd", truth=far[:2])
    for root, frames in ("/drive0", [0, 1, 2]), ("/drive1", [0, 1]):
        points = logged(file, f"{root}/world/sensor/points", "Points3D:positions")
        assert sorted(points) == sorted(logged(file, f"{root}/range", "Image:buffer")) == frames
        np.testing.assert_array_equal(points[1], street.scan(1).points_m)
    origin_m = street.poses[0, :3, 3]
    place_m = logged(file, "/drive0/world/sensor", "Transform3D:translation")[2][0]
    centres_m = logged(file, "/drive0/world/boxes", "Boxes3D:centers")[1]
    np.testing.assert_allclose(place_m, street.poses[2, :3, 3] - origin_m, atol=1e-4)
    np.testing.assert_allclose(centres_m, street.boxes[1].world_from_box[:, :3, 3] - origin_m, atol=1e-4)
    assert list(logged(file, "/drive1/world/sensor/points", "Clear:is_recursive")) == [2]


def test_pictures_show_which_points_are_generated(lidarverse, street, tmp_path):
    half = street[:3].with_scans(lambda scan, _: dataclasses.replace(scan, measured=scan.points_m[:, 0] < 0))
    lv.write_drive(half, tmp_path / "made")
    lv.write_drive(street[1:4], tmp_path / "true")
    usual = "view", tmp_path / "made", "--truth", tmp_path / "true", "--color", "origin", "--out"
    assert lidarverse(*usual, tmp_path / "a.GIF")[0] == lidarverse(*usual, tmp_path / "a.png", "--frames", "1,")[0] == 0
    assert Image.open(tmp_path / "a.GIF").n_frames == 3
    quarters = np.split(np.array(Image.open(tmp_path / "a.png")), [510, 514, 1024], axis=1)
    found = [{colours.MEASURED, colours.GENERATED} & set(np.unique(quarters[n])) for n in (0, 2, 3)]
    assert found == [{colours.MEASURED}, {colours.GENERATED}, {colours.MEASURED}]


def test_a_drive_with_no_poses_is_shown_too(street, tmp_path):
    lv.view(lv.Drive((4, 5), street.scan), file := tmp_path / "drive.rrd")
    assert sorted(logged(file, "/drive0/world/sensor/points", "Points3D:positions")) == [4, 5]


def test_what_cannot_be_shown_is_refused_and_leaves_files_alone(street, tmp_path, monkeypatch):
    (mine := tmp_path / "mine.png").write_text("mine")
    dark = street[:2].with_scans(lambda scan, _: dataclasses.replace(scan, intensity=None))
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 1))
    for message, options in {
        "exists": {"out": mine},
        "ends in .rrd": {"out": tmp_path / "a.mp4"},
        "no intensity": {"out": mine, "overwrite": True, "color": "intensity"},
        "one of height": {"color": "red"},
        "some in both": {"truth": street[5:]},
        "needs a display": {},
    }.items():
        with pytest.raises(lv.InputError, match=message):
            lv.view(dark, **options)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"


def test_a_recording_on_a_full_disk_gets_a_message(street):
    with pytest.raises(lv.InputError, match="room"):
        write_recording({"": street[:2]}, Path("/dev/full"))


def test_ctrl_c_is_answered_and_leaves_no_part_of_a_file(lidarverse, street, tmp_path, monkeypatch):
    lv.write_drive(street[:1], tmp_path / "log")

    def interrupted(picture, path, **options):
        path.touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(Image.Image, "save", interrupted)
    status, _, said = lidarverse("view", tmp_path / "log", "--out", tmp_path / "look.gif")
    assert (status, "Interrupted" in said, [path.name for path in tmp_path.iterdir()]) == (130, True, ["log"])

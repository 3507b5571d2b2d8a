import dataclasses

import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import scan_bytes
from lidarverse_data.poses import invert
from lidarverse_jax.evaluation.edits import altered_elsewhere, held, rays_meeting, seen_through
from lidarverse_jax.simulation.frames import MAX_SHAPES


def own(boxes, track):
    return boxes[[boxes.track.index(track)]]


def most_seen(drive):
    pose, boxes, points_m = drive.poses[0], drive.boxes[0], drive.scan(drive.frames[0]).points_m
    parked = [
        t
        for t in boxes[~boxes.moving].track
        if np.linalg.norm((invert(pose) @ own(boxes, t).world_from_box)[0, :3, 3]) > 7
    ]
    return max(parked, key=lambda track: held(pose, own(boxes, track), points_m))


@pytest.fixture(scope="module")
def stills(street):
    """As a drive with compensated points has them, so that boxes can be checked in one frame."""
    from lidarverse_data.compensation import as_recorded

    moved = dataclasses.replace(street[:13], compensated=True)
    return moved.with_scans(lambda scan, position: as_recorded(moved, scan, position))


def check_recorded(model, drive, frames, place_m, **options):
    track = most_seen(drive.select(frames))
    made = lv.edit(model, drive, frames=frames, insert=[("Car", *place_m, 0)], remove=[track], **options)
    for frame, pose, boxes, old in zip(made.frames, made.poses, made.boxes, drive.select(frames).boxes, strict=True):
        new, gone, before, after = own(boxes, "inserted-1"), own(old, track), drive.scan(frame), made.scan(frame)
        assert set(boxes.track) == set(old.track) - {track} | {"inserted-1"}
        assert (
            altered_elsewhere(pose, new + gone, before.points_m, after.points_m, 0.6 if drive.compensated else 1.5) == 0
        )
        assert held(pose, gone, before.points_m) > 20 and held(pose, gone, after.points_m) == 0
        assert seen_through(pose, new, before.points_m) > 10 and seen_through(pose, new, after.points_m) == 0
        assert held(pose, new, after.points_m) >= 50
        hid, shows = (rays_meeting(pose, gone, scan.points_m, 0)[0].sum() for scan in (before, after))
        assert shows > 0.5 * hid
        assert 50 <= (~after.measured).sum() < 0.1 * len(after) and after.intensity[~after.measured].mean() > 0.02
    return made


@pytest.mark.parametrize(("place_m", "fuse"), [((10, 0), False), ((-10, 0), True)], ids=["model alone", "at the seam"])
def test_an_edit_changes_its_objects_and_nothing_else(mini, stills, place_m, fuse):
    check_recorded(mini, stills, [1, 2], place_m, fuse=fuse)


@pytest.mark.slow
def test_an_edit_of_kitti_needs_no_network(kitti):
    check_recorded(lv.load("raycast"), lv.calibrated(lv.read_drive(kitti))[:4], [0], (-10, 0))


def test_a_moved_object_is_in_its_new_box_and_the_folder_keeps_that(lidarverse, stills, tmp_path):
    lv.write_drive(stills[:3], tmp_path / "in")
    track = most_seen(stills)
    arguments = "edit", tmp_path / "in", "--frames", "0:2", "--move", f"{track}:0,-2.5", "--out", tmp_path / "out"
    assert lidarverse(*arguments)[0] == 0
    made = lv.read_drive(tmp_path / "out")
    pose, points_m, old, new = (
        made.poses[0],
        made.scan(0).points_m,
        own(stills.boxes[0], track),
        own(made.boxes[0], track),
    )
    np.testing.assert_allclose(
        (invert(pose) @ (new.world_from_box - old.world_from_box))[0, :2, 3], [0, -2.5], atol=0.01
    )
    assert new.has_shape.all() and held(pose, old, points_m) == 0 and held(pose, new, points_m) > 20


def test_an_edit_in_a_rollout_lasts_through_later_controls_and_a_saved_state(mini, stills, tmp_path):
    sim, track = lv.Simulator(mini), most_seen(stills[4:])
    plain = sim.reset(0, stills[:5])
    state = sim.edit(plain, insert=[("truck", -12, 0, 0)], remove=[track])
    sim.save(state, tmp_path / "state")
    for part in stills[5:9], stills[9:13]:
        controls = lv.Controls(part.poses, part.boxes, part.map)
        (state, made), (plain, unedited) = sim.step(state, controls), sim.step(plain, controls)
        if part.frames[0] == 5:
            assert scan_bytes(sim.step(sim.restore(tmp_path / "state"), controls)[1]) == scan_bytes(made)
        pose, points_m, gone = made.poses[-1], made.scan(made.frames[-1]).points_m, own(part.boxes[-1], track)
        assert track not in made.boxes[-1].track and held(pose, gone, points_m) == 0
        assert held(pose, gone, unedited.scan(made.frames[-1]).points_m) > 10
        new = own(made.boxes[-1], "inserted-1")
        assert held(pose, new, points_m) > 20 and seen_through(pose, new, points_m) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Got 0 changes"),
        ({"remove": ["nothing"]}, "no track 'nothing'.*the nearest are"),
        ({"insert": [("giraffe", 10, 0, 0)]}, "no class 'giraffe'"),
        ({"insert": [("car", np.nan, 0, 0)]}, "expected 3 numbers"),
        ({"insert": [("car", 10, 0, 0)] * (MAX_SHAPES + 1)}, "expected 1 to 64"),
    ],
)
def test_bad_changes_are_refused(mini, street, changes, message):
    with pytest.raises(lv.InputError, match=message):
        lv.edit(mini, street, frames=2, **changes)

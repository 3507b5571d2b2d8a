"""From drives to a training set, and from there to batches."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import toy

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_data.preparing import prepare
from lidarverse_data.shuffling import shuffled_rows
from lidarverse_data.training_set import TrainingSet
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.training import recipes, run
from lidarverse_jax.training.sources import RecordedClips

UTM = np.array([[0, -1, 0, 500_000.001], [1, 0, 0, 5_400_000.001], [0, 0, 1, 100], [0, 0, 0, 1]])


def moved(drive, world):
    boxes = tuple(dataclasses.replace(own, world_from_box=world @ own.world_from_box) for own in drive.boxes)
    lines_m = tuple(line_m @ world[:3, :3].T + world[:3, 3] for line_m in drive.map.lines_m)
    return dataclasses.replace(
        drive, poses=world @ drive.poses, boxes=boxes, map=lv.Map(lines_m, drive.map.kinds), source="moved"
    )


def test_a_set_holds_its_drives_exactly_and_no_clip_spans_a_gap(street, mini, tmp_path):
    far = moved(street, UTM)
    prepare([far[[*range(6), *range(8, 11), *range(13, 20)]]], tmp_path, [street])
    windows = TrainingSet(tmp_path).windows("train", 5)
    assert len(windows) == 2 + 0 + 3
    for window, first in zip((windows[i] for i in range(5)), (0, 1, 13, 14, 15), strict=True):
        part = far[first : first + 5]
        np.testing.assert_array_equal(window.sweeps.world_from_start, part.sweeps().world_from_start)
        np.testing.assert_array_equal(window.range_m, range_images(part))
        assert [own.track for own in window.boxes] == [own.track for own in part.boxes]

    @jax.jit
    def layout(clip):
        return mini.config.draw_layout(clip.scans.sweeps, clip.map, clip.scans.boxes)

    here, there = (
        layout(RecordedClips(mini.config, TrainingSet(tmp_path).windows(s, 5))[0]) for s in ("validation", "train")
    )
    assert (here > 0).mean() > 0.03
    assert (np.abs(here - there) > 0.01).mean() < 0.001
    with pytest.raises(lv.InputError, match="has 7; expected at least a clip's 9"):
        TrainingSet(tmp_path).windows("train", 9)


def test_hosts_share_one_sequence_of_batches_that_resumes_anywhere():
    def read(rows, first, count):
        return np.array(list(itertools.islice(shuffled_rows(range(10), 4, rows, 3, first), count)))

    whole = read(range(4), 0, 10)
    assert np.sort(whole.reshape(4, 10)).tolist() == [list(range(10))] * 4
    assert len({tuple(own) for own in whole.reshape(4, 10)}) == 4
    np.testing.assert_array_equal(np.hstack([read([0, 1], 3, 7), read([2, 3], 3, 7)]), whole[3:])


def test_prepare_then_train_on_drives_of_two_sensors(lidarverse, kitti, street, tmp_path):
    lv.write_drive(street[:6], tmp_path / "street")
    lv.write_drive(lv.read_drive(kitti)[:6], tmp_path / "kitti")
    drives, data = (tmp_path / "street", tmp_path / "kitti"), tmp_path / "set"
    assert lidarverse("prepare", *drives, "--out", data)[:2] == (
        0,
        f"Wrote 12 scans to {data}; train on them with --set data={data}\n",
    )
    before = files_in(data)
    (tmp_path / "kitti/scans/000003.bin").write_bytes(b"")
    for extra, message in ([], "already holds"), (["--overwrite"], "Frame 3 of"), (["--validation", drives[0]], "both"):
        status, _, errors = lidarverse("prepare", *drives, "--out", data, *extra)
        assert (status, message in errors, "Traceback" in errors) == (2, True, False), errors
    assert files_in(data) == before

    examples = "{'frames': 5, 'known_frames': (1,), 'geometry_shares': (0.0, 0.5, 0.5), 'prefill': True}"
    settings = [f"examples={{'name': 'lidarverse_jax.training.examples:ConditionedClips', 'settings': {examples}}}"]
    settings += ["order=two", "steps=20", "checkpoint_every=20"]
    run.train(recipes.load_recipe(toy.__file__, [*settings, f"data={data}"]), tmp_path / "run")
    assert np.mean(toy.losses(tmp_path / "run")[-5:], axis=0)[1] < 0.7 * toy.losses(tmp_path / "run")[0][1]
    with pytest.raises(lv.InputError, match="trained with data="):
        run.train(recipes.load_recipe(toy.__file__, settings), tmp_path / "run")

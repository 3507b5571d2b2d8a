"""From drives to a training set, and from there to batches."""

import dataclasses
import itertools
import json

import jax
import layouts
import numpy as np
import pytest
import toy
import yard

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_data.geometry import lift
from lidarverse_data.preparing import on_beam, on_processes, prepare, split_by_drive
from lidarverse_data.readers import find_drives
from lidarverse_data.readers.files import Source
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
    lv.write_drive(far[[*range(6), *range(8, 11), *range(13, 20)]], tmp_path / "far")
    lv.write_drive(street[:5], tmp_path / "near")
    prepare(split_by_drive(find_drives(tmp_path), find_drives(tmp_path / "near")), out := tmp_path / "set")
    windows = TrainingSet(out).windows("train", 5)
    assert len(windows) == 2 + 0 + 3
    for window, first in zip((windows[i] for i in range(5)), (0, 1, 13, 14, 15), strict=True):
        part = far[first : first + 5]
        np.testing.assert_allclose(window.sweeps, part.sweeps(), atol=1e-7, rtol=0)
        np.testing.assert_array_equal(window.range_m, range_images(part))
        assert [own.track for own in window.boxes] == [own.track for own in part.boxes]

    @jax.jit
    def layout(clip):
        return mini.config.draw_layout(clip.scans.sweeps, clip.map, clip.scans.boxes)

    here, there = (
        layout(RecordedClips(mini.config, TrainingSet(out).windows(s, 5))[0]) for s in ("validation", "train")
    )
    assert (here > 0).mean() > 0.03
    assert (np.abs(here - there) > 0.01).mean() < 0.001
    with pytest.raises(lv.InputError, match="has 7; expected at least a clip's 9"):
        TrainingSet(out).windows("train", 9)


def test_hosts_share_one_sequence_of_batches_that_resumes_anywhere():
    def read(rows, first, count):
        return np.array(list(itertools.islice(shuffled_rows([(range(10), 1.0)], 4, rows, 3, first), count)))

    whole = read(range(4), 0, 10)
    assert np.sort(whole.reshape(4, 10)).tolist() == [list(range(10))] * 4
    assert len({tuple(own) for own in whole.reshape(4, 10)}) == 4
    np.testing.assert_array_equal(np.hstack([read([0, 1], 3, 7), read([2, 3], 3, 7)]), whole[3:])


def test_sources_mix_by_weight_whatever_their_lengths():
    rows = np.array(
        list(itertools.islice(shuffled_rows([(range(3), 3.0), (range(10, 999), 1.0)], 4, range(4), 0, 0), 50))
    )
    assert (rows < 3).mean() == 0.75


def test_a_sensor_that_faces_and_starts_elsewhere_is_stored_as_models_take_it(tmp_path):
    prepare({"train": find_drives(layouts.nuscenes(tmp_path / "in"))}, tmp_path / "set")
    window = TrainingSet(tmp_path / "set").windows("train", 2)[0]
    assert (window.sensor.forward_deg, window.sensor.start_deg) == (0, 180)
    assert window.sweeps.world_from_start[0, 0, 0] > 0.99
    assert np.quantile(yard.off_walls_m(lift(window.sensor, window.sweeps, window.range_m)), 0.98) < 0.06


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "FRAMES", range(6))
    for number in range(3):
        layouts.folder(tmp_path / "fleet" / str(number), 100 + 10 * number)
    return {"train": find_drives(tmp_path / "fleet")}


def records(folder):
    windows = TrainingSet(folder).windows("train", 1)
    return (folder / "training_set.json").read_text(), [windows[i].range_m.tobytes() for i in range(len(windows))]


def test_processes_beam_and_an_interrupted_run_give_the_same_records(fleet, tmp_path):
    heard = []

    def interrupted(jobs, report):
        heard.append(len(jobs))
        on_processes(1)(jobs[:2], report)
        if len(jobs) > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(fleet, tmp_path / "resumed", interrupted)
    with pytest.raises(lv.InputError, match="missing"):
        TrainingSet(tmp_path / "resumed")
    prepare(fleet, tmp_path / "resumed", interrupted)
    assert heard == [3, 1]
    prepare(fleet, tmp_path / "processes", on_processes(2))
    prepare(fleet, tmp_path / "beam", on_beam(["--runner=FnApiRunner"]))
    assert len(records(tmp_path / "beam")[1]) == 18
    assert records(tmp_path / "resumed") == records(tmp_path / "processes") == records(tmp_path / "beam")


def test_bad_files_are_named_and_cost_only_themselves_until_they_are_mended(fleet, tmp_path):
    prepare(fleet, tmp_path / "clean")
    before = files_in(tmp_path / "fleet")
    for name, data in ("0/poses.txt", b"1 2 3"), ("1/000002.bin", b"spoilt"), ("2/000005.bin", b""):
        (tmp_path / "fleet" / name).write_bytes(data)
    made = prepare(fleet, tmp_path / "set")
    assert (made.drives, made.scans) == (2, 10)
    assert all(
        part in remark for part, remark in zip(("0/poses.txt", "000002.bin", "Frame 5"), made.remarks, strict=True)
    )
    assert [run["scans"] for run in TrainingSet(tmp_path / "set").splits["train"]] == [2, 3, 5]
    assert set(records(tmp_path / "set")[1]) < set(records(tmp_path / "clean")[1])

    for name, data in before.items():
        (tmp_path / "fleet" / name).write_bytes(data)
    prepare(fleet, tmp_path / "set")
    assert records(tmp_path / "set") == records(tmp_path / "clean")


def test_a_set_is_replaced_only_when_asked_and_only_by_a_whole_one(fleet, tmp_path):
    prepare(fleet, out := tmp_path / "set")
    before, fewer = records(out), {"train": fleet["train"][:1]}
    with pytest.raises(lv.InputError, match="--overwrite"):
        prepare(fewer, out)
    (tmp_path / "fleet/0/poses.txt").write_text("")
    with pytest.raises(lv.InputError, match=r"No scan is left.*poses\.txt"):
        prepare(fewer, out, overwrite=True)
    assert records(out) == before
    prepare({"train": fleet["train"][1:]}, out, overwrite=True)
    assert records(out)[1] == before[1][6:]
    assert len(list(out.glob("records-*"))) == 1


def test_splits_are_by_drive_in_any_order(tmp_path):
    drives = [Source("folder", tmp_path / str(number), str(number)) for number in range(45)]
    forward, backward = (split_by_drive(own, share=0.1) for own in (drives + drives[:3], drives[::-1]))
    assert (len(forward["train"]), len(forward["validation"])) == (41, 4)
    assert forward["validation"] == backward["validation"]
    assert not set(forward["train"]) & set(forward["validation"])


@pytest.mark.slow
def test_prepare_then_train_on_pandaset_and_kitti_mixed(lidarverse, samples, tmp_path):
    for name, path in ("a", "pandaset"), ("b", "kitti_odometry"):
        assert lidarverse("prepare", samples / path, "--out", tmp_path / name)[0] == 0
    assert json.loads((tmp_path / "a/training_set.json").read_text())["splits"]["train"][0]["scans"] == 56
    examples = "{'frames': 5, 'known_frames': (1,), 'geometry_shares': (0.0, 0.5, 0.5), 'prefill': True}"
    settings = [f"examples={{'name': 'lidarverse_jax.training.examples:ConditionedClips', 'settings': {examples}}}"]
    settings += ["order=two", "steps=20", "checkpoint_every=20"]
    mixed = recipes.load_recipe(toy.__file__, [*settings, f"data={tmp_path}/a=3,{tmp_path}/b=1"])
    assert lv.load(run.train(mixed, tmp_path / "run")).trained_on == ("kitti_odometry/00", "pandaset/002")
    assert np.mean(toy.losses(tmp_path / "run")[-5:], axis=0)[1] < 0.7 * toy.losses(tmp_path / "run")[0][1]
    with pytest.raises(lv.InputError, match="trained with data="):
        run.train(recipes.load_recipe(toy.__file__, [*settings, f"data={tmp_path}/a"]), tmp_path / "run")


def test_train_prepares_the_drives_that_it_is_given(lidarverse, fleet, tmp_path):
    given = "train", toy.__file__, tmp_path / "fleet/0", "--set", "order=one", "--out"
    before = files_in(tmp_path / "fleet")
    assert "holds other files" in lidarverse(*given, tmp_path / "fleet")[2]
    assert files_in(tmp_path / "fleet") == before
    for _ in "trains", "resumes":
        assert lidarverse(*given, tmp_path / "run")[0] == 0
    assert lv.load(tmp_path / "run/models/one").trained_on == (fleet["train"][0].label,)

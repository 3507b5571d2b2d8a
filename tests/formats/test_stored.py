"""What each format version wrote must go on opening, whole."""

import shutil
from pathlib import Path

import jax
import make_stored
import numpy as np
import pytest
from toy import losses

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_data.training_set import TrainingSet
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.training import run


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "a copy of é")


def test_an_output_folder_its_graph_and_a_training_set_of_it(stored):
    drive, points = lv.read_drive(stored / "output"), np.fromfile(stored / "output/scans/000002.bin", np.float32)
    np.testing.assert_array_equal(np.c_[drive.scan(2).points_m, drive.scan(2).intensity].ravel(), points)
    np.testing.assert_allclose(drive.poses[:, :3].reshape(3, 12), np.loadtxt(stored / "output/poses.txt"), atol=1e-12)
    assert drive.map.lines_m and all(drive.boxes)
    assert lv.read_graph(stored / "output/graph.json") == lv.parse_prompt(make_stored.PROMPT)
    window = TrainingSet(stored / "set").windows("train", 3)[0]
    np.testing.assert_allclose(window.range_m, range_images(drive), atol=1e-4)
    assert [boxes.track for boxes in window.boxes] == [boxes.track for boxes in drive.boxes]


def test_a_run_goes_on_from_its_checkpoint_and_its_examples(stored):
    before, examples, model = (
        losses(stored / "run"),
        files_in(stored / "run/examples"),
        lv.load(stored / "run/models/one"),
    )
    again = lv.load(run.train(make_stored.recipe(), stored / "run"))
    jax.tree.map(np.testing.assert_array_equal, again.networks, model.networks)
    run.train(make_stored.recipe("steps=3"), stored / "run")
    assert (losses(stored / "run")[:-1], files_in(stored / "run/examples")) == (before, examples)


def test_a_package_and_a_state_that_it_saved(stored):
    simulator = lv.Simulator(lv.load(stored / "run/models/one"))
    state = simulator.restore(stored / "state.safetensors")
    assert (state.course.next_frame, len(state.course.waiting), int(state.device.frame)) == (3, 2, 1)
    assert state.device.world.voxels.latest is None and state.device.world.voxels.store.filled.sum() > 400


def test_an_evaluation_is_tabled_from_its_stored_windows(stored):
    before = files_in(stored / "scores/windows")
    rows = make_stored.evaluate(stored)["rows"]
    assert 0 < rows["raycast"]["l1_m"] < 5
    assert files_in(stored / "scores/windows") == before

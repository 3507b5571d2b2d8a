import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_jax.cli import app
from lidarverse_jax.evaluation.scores import range_error, range_images

ROOT = Path(__file__).parents[2]


@pytest.fixture
def log(tmp_path, street):
    lv.write_drive(street[:8], tmp_path / "log")
    return tmp_path / "log"


def without_timing(folder):
    return files_in(folder) | {"run.json": json.loads((folder / "run.json").read_text()) | {"timing": None}}


@pytest.mark.slow
def test_the_demo_gives_the_same_bytes_each_time(lidarverse, tmp_path):
    results = []
    for _ in range(2):
        assert lidarverse("demo", "--out", tmp_path)[0] == 0
        results.append({task: without_timing(tmp_path / task) for task in ("generate", "forecast", "resimulate")})
    assert results[0] == results[1]
    for task in results[0]:
        drive = lv.read_drive(tmp_path / task)
        assert (drive.run["task"], drive.run["model"]) == (task, "mini")
        assert min(map(len, drive.scans())) > 5000


def test_inspect_and_convert(lidarverse, log, tmp_path, street):
    assert lidarverse("convert", log, "--frames", "2,5", "--format", "ply", "--out", tmp_path / "part")[0] == 0
    facts = json.loads(lidarverse("inspect", tmp_path / "part", "--json")[1])
    assert (facts["frames"], facts["beams"], facts["boxes"]) == (2, 32, len(street.boxes[2]) + len(street.boxes[5]))
    assert facts["path_m"] == pytest.approx(np.linalg.norm(street.poses[5, :3, 3] - street.poses[2, :3, 3]), abs=1e-3)
    np.testing.assert_allclose(lv.read_drive(tmp_path / "part").scan(5).points_m, street.scan(5).points_m, atol=1e-4)


def test_generate_along_a_scene_and_forecast_at_given_poses(lidarverse, log, tmp_path, street):
    assert lidarverse("generate", "--scene", log, "--frames", "3", "--out", tmp_path / "new")[0] == 0
    assert lv.read_drive(tmp_path / "new").map.kinds == street.map.kinds
    np.savetxt(tmp_path / "path.csv", street.poses[8:11, :3].reshape(-1, 12), delimiter=",")
    given = "--poses", tmp_path / "path.csv", "--no-fuse"
    assert (
        lidarverse("forecast", log, "--observed", "0:6", "--frames", "8:11", *given, "--out", tmp_path / "ahead")[0]
        == 0
    )
    np.testing.assert_allclose(lv.read_drive(tmp_path / "ahead").poses, street.poses[8:11], atol=1e-9)


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


MISTAKES = {
    "does not exist": (shutil.rmtree, []),
    "has no frames 8:12; it holds 0:8": (None, ["--frames", "4:12"]),
    "not after the last observed": (None, ["--frames", "2:6"]),
    "frame selection": (None, ["--observed", "first"]),
    "9 rows for 8 scans": (lambda log: np.savetxt(log / "poses.txt", np.tile(np.eye(4).ravel(), (9, 1))), []),
    "probably truncated": (lambda log: cut(log / "scans/000002.bin", 1001), []),
    "has 100 points": (lambda log: cut(log / "scans/000002.bin", 1600), []),
    "has no points": (lambda log: (cut(log / "scans/000002.bin", 0), shutil.rmtree(log / "fields")), []),
    "scene.json is unreadable": (lambda log: cut(log / "scene.json", 50), []),
    "No model at": (None, ["--model", "maxi"]),
    "No sensor": (None, ["--sensor", "hdl"]),
    "sampling steps": (None, ["--steps", "0"]),
    "Got seed": (None, ["--seed", "-1"]),
    "does not sample": (None, ["--model", "raycast", "--steps", "2"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_message_and_leaves_earlier_output_alone(lidarverse, log, tmp_path, message):
    earlier = files_in(shutil.copytree(log, tmp_path / "out"))
    damage, arguments = MISTAKES[message]
    if damage:
        damage(log)
    for out in ["out", "--overwrite"], ["fresh"]:
        usual = "forecast", log, "--observed", "0:4", "--frames", "4:8", "--out", tmp_path / out[0], *out[1:]
        status, printed, errors = lidarverse(*usual, *arguments)
        assert (status, printed, errors.count("\n")) == (2, "", 1)
        assert message in errors
    assert files_in(tmp_path / "out") == earlier
    assert not (tmp_path / "fresh").exists()


@pytest.fixture
def run_examples(mini, monkeypatch):
    """On the grid for which other tests compile the same programs."""
    monkeypatch.setattr(lv, "load", {"mini": mini}.__getitem__)

    def run(page):
        names = {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
        return names

    return run


@pytest.mark.parametrize("page", ["README.md", "docs/simulating.md"])
def test_the_python_examples_run(run_examples, page, tmp_path, monkeypatch, street):
    monkeypatch.chdir(tmp_path)
    lv.write_drive(street, "2011_09_26_drive_0001_sync")
    assert len(run_examples(page)["future"]) == len(lv.read_drive("out/from_python")) == 10


def command_lines(page):
    text = (ROOT / page).read_text().replace("\\\n", " ")
    found = re.findall(r"^(?:srun |pip install \S+ && )?lidarverse (.*)$", text, re.MULTILINE)
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in found]


def test_every_command_in_the_docs_parses():
    lines = [line for page in [*ROOT.glob("*.md"), *ROOT.glob("[dk]*/*.md")] for line in command_lines(page)]
    assert len(lines) > 40
    for line in lines:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, line = command.commands[line[0]], line[1:]
        command.make_context("lidarverse", line)


def test_the_docs_can_be_followed_in_one_folder():
    """No command is refused because another has written there."""
    lines = {tuple(line) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] for line in command_lines(page)}
    outs = [Path(line[line.index("--out") + 1]) for line in lines if "--out" in line]
    assert [out for out in outs if sum(other.is_relative_to(out) for other in outs) > 1] == []


@pytest.mark.slow
def test_the_guide_to_your_drive_runs(lidarverse, tmp_path, monkeypatch, street):
    monkeypatch.chdir(tmp_path)
    lv.write_drive(street, "DRIVE")
    for line in command_lines("docs/your-drive.md"):
        assert lidarverse(*line, *["--set=steps=2"] * (line[0] == "train"))[0] == 0, line


def test_the_example_policy_drives(run_examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/driving.md")
    assert (names["truncated"], names["driven_m"] > 1, Path("drive.gif").is_file()) == (True, True, True)


def test_the_examples_of_the_controls_run(run_examples):
    names = run_examples("docs/controls.md")
    assert [len(names[name]) for name in ("left", "edited", "staged", "scans")] == [8, 2, 5, 4]


@pytest.mark.parametrize("model", ["mini", pytest.param("raycast", marks=pytest.mark.slow)])  # fusion runs it too
@pytest.mark.parametrize(
    ("task", "observed", "frames"),
    [
        (["forecast", "--observed", "0:5", "--frames", "5:9"], range(5), range(5, 9)),
        pytest.param(
            ["resimulate", "--observed", "0,4", "--frames", "0:5", "--shift-left", "3.5"],
            (0, 4),
            range(5),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["forecast", "resimulate"],
)
def test_kitti_output_depends_on_the_observed_scans_alone(lidarverse, kitti, tmp_path, model, task, observed, frames):
    spoilt = shutil.copytree(
        kitti, tmp_path / "day/drive", ignore=shutil.ignore_patterns("*.bin"), copy_function=shutil.copyfile
    )
    shutil.copy(kitti.parent / "calib_imu_to_velo.txt", spoilt.parent)
    for file in kitti.glob("velodyne_points/data/*.bin"):
        (spoilt / file.relative_to(kitti)).write_bytes(file.read_bytes() if int(file.stem) in observed else b"spoilt")
    for drive, out in (kitti, "a"), (spoilt, "b"):
        assert lidarverse(*task, drive, "--model", model, "--out", tmp_path / out)[0] == 0
    assert files_in(tmp_path / "a/scans") == files_in(tmp_path / "b/scans")
    made = lv.read_drive(tmp_path / "a")
    assert (made.frames, made.sensor.name) == (tuple(frames), "kitti_hdl64e")
    assert all(len(scan) > 35_000 and scan.measured.mean() > 0.7 for scan in made.scans())
    if task[0] == "forecast":
        assert range_error(range_images(made), range_images(lv.read_drive(kitti).select(frames)))["l1_m"] < 2

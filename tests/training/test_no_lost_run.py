"""Real processes that are killed, stopped and starved of disk, and checkpoints that are damaged."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import toy
from toy import logged, losses

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_jax.training import loop, recipes, run

QUICK = "order=one", "steps=8"  # an objective that compiles at once


def start(out, *settings, options=(), devices=1):
    line = [sys.executable, "-m", "lidarverse_jax", "train", toy.__file__, "--out", out, *options]
    own = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    arguments = [*line, *(f"--set={setting}" for setting in settings)]
    return subprocess.Popen(
        arguments, env=os.environ | own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@contextlib.contextmanager
def running(*processes):
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def until(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def ends_with(status, process):
    said = process.communicate(timeout=240)[0]
    assert process.returncode == status, said
    return said


def has_logged(out, step):
    return lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= step


def train(out, *settings, **options):
    return run.train(recipes.load_recipe(toy.__file__, settings), out, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    ends_with(0, start(out))
    assert [step for step, _ in losses(out)] == list(range(1, 45))
    return out


def test_a_run_that_is_killed_or_stopped_at_any_moment_ends_as_an_unbroken_one(unbroken, tmp_path):
    def saving(step):
        return lambda: has_logged(tmp_path, step)() and any(tmp_path.glob("checkpoints/two/*tmp*"))

    for moment in (tmp_path / "models/one").exists, saving(12), has_logged(tmp_path, 21):
        with running(start(tmp_path)) as (process,):
            until(moment, process)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    with running(start(tmp_path, "checkpoint_every=1000", "stages.two.steps=100000")) as (process,):
        until(has_logged(tmp_path, 23), process)
        process.terminate()
        said = ends_with(128 + signal.SIGTERM, process)
    last = logged(tmp_path)[-1]["step"]
    assert f"Stopped at step {last}" in said
    assert (tmp_path / f"checkpoints/two/{last - 4}").exists()
    assert losses(tmp_path)[:44] == losses(unbroken)[:last]

    if last > 44:  # it ran past the unbroken run before the signal came
        shutil.rmtree(tmp_path / f"checkpoints/two/{last - 4}")
    ends_with(0, start(tmp_path))
    assert losses(tmp_path) == losses(unbroken)
    assert files_in(tmp_path / "models") == files_in(unbroken / "models")
    assert not any(tmp_path.glob("checkpoints/*/*tmp*"))


def test_ctrl_c_saves_the_step_that_it_falls_in(tmp_path):
    def report(stage, step, steps):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(loop.Stopped) as stopped:
        run.train(recipes.load_recipe(toy.__file__, QUICK), tmp_path, report)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (stopped.value.step, stopped.value.signal) == (3, signal.SIGINT)
    assert [path.name for path in tmp_path.glob("checkpoints/*/3")] == ["3"]


def pair(out, *settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", "2", "--process-id"
    return running(*(start(out, *settings, options=(*joining, str(number)), devices=2) for number in range(2)))


@pytest.mark.slow
def test_two_processes_train_lose_one_and_go_on_with_other_meshes(unbroken, tmp_path):
    with pair(tmp_path, "mesh.fsdp=4") as both:
        until(has_logged(tmp_path, 11), *both)
        both[1].kill()
    with pair(tmp_path, "mesh.sequence=2", "accumulate=2") as both:
        until(has_logged(tmp_path, 16), *both)
        both[1].terminate()
        assert all("Stopped at step" in ends_with(128 + signal.SIGTERM, process) for process in both)
    ends_with(0, start(tmp_path))
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=2e-3)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:10])


def flip_a_bit(file):
    if "/d/" in str(file) and len(data := bytearray(file.read_bytes())) > 20_000:
        for place in range(4000, len(data) - 4000, 1500):
            data[place] ^= 1
        file.write_bytes(data)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("short"), *QUICK)
    return out


@pytest.fixture
def copy(short, tmp_path):
    return shutil.copytree(short, tmp_path / "run")


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, os.remove])
def test_a_damaged_newest_checkpoint_costs_only_itself(damage, short, copy, capfd):
    for file in [file for file in (copy / "checkpoints/one/8").rglob("*") if file.is_file()]:
        damage(file)
    heard = []
    train(copy, *QUICK, report=lambda stage, step, steps: heard.append(step))
    assert heard == [7, 8]
    assert "Checkpoint 8 is damaged" in capfd.readouterr().err
    assert losses(copy) == losses(short)
    assert files_in(copy / "models") == files_in(short / "models")


def test_checkpoints_that_all_fail_to_open_are_left_alone(copy):
    for file in copy.glob("checkpoints/one/*/_METADATA"):
        cut_short(file)
    before = files_in(copy)
    with pytest.raises(lv.InputError, match="No checkpoint"):
        train(copy, *QUICK)
    assert files_in(copy) == before


FULL_DISK = """
import resource, sys
from lidarverse_jax.training import recipes, run

def report(stage, step, steps):  # for some steps, no file can grow past a few bytes
    resource.setrlimit(resource.RLIMIT_FSIZE, (30 if 3 <= step < 7 else resource.RLIM_INFINITY, resource.RLIM_INFINITY))

run.train(recipes.load_recipe(sys.argv[1], sys.argv[3:]), sys.argv[2], report)
"""


def test_a_full_disk_costs_only_the_checkpoints_of_that_time(short, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FULL_DISK, toy.__file__, tmp_path, *QUICK], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "one/4 was not saved" in done.stderr
    assert "cannot be written" in done.stderr
    assert "Traceback" not in done.stderr
    assert losses(tmp_path) == losses(short)
    assert files_in(tmp_path / "models") == files_in(short / "models")
    assert (tmp_path / "checkpoints/one/8").exists()


def test_a_bad_batch_is_skipped_and_named_and_a_run_of_them_stops(tmp_path, capfd):
    model = lv.load(train(tmp_path / "few", "order=one", "steps=30", "objective.settings.poison=2.0"))
    skipped = [line["step"] for line in logged(tmp_path / "few") if line["loss"] is None]
    assert 0 < len(skipped) < 10
    assert f"not finite at step {skipped[0]}," in capfd.readouterr().err
    assert logged(tmp_path / "few")[skipped[0] - 1]["skipped"] == skipped[:1]
    assert np.isfinite(model.networks["dit"]["params"]["head"]["kernel"]).all()

    with pytest.raises(lv.InputError, match="3 times in a row, up to step 4"):
        train(tmp_path / "wild", *QUICK, "optimizer.learning_rate=1e30")
    assert not any((tmp_path / "wild").glob("checkpoints/one/*"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=1", "seed=0, not 1.*--retune"),
        ("batch=2", "batch=4, not 2"),
        ("model.dit.depth=3", "depth=2, not 3"),
        ("optimizer.ema=none", "ema=power, not none"),
        ("steps=4", "at step 8"),
    ],
)
def test_a_changed_recipe_is_refused(copy, setting, message):
    with pytest.raises(lv.InputError, match=message):
        train(copy, *QUICK, setting)


def test_a_run_from_before_a_setting_was_added_goes_on_with_its_default(copy):
    path = copy / "recipe.json"
    earlier = json.loads(path.read_text())
    stage = earlier["recipe"]["stages"]["one"]
    del stage["half_package"], stage["examples"]["settings"]["frames"], earlier["recipe"]["model"]["dit"]["directions"]
    path.write_text(json.dumps(earlier))
    with pytest.raises(lv.InputError, match="directions=False, not True"):
        train(copy, *QUICK, "model.dit.directions=true")
    train(copy, *QUICK, "steps=9")
    assert losses(copy)[-1][0] == 9


def test_a_folder_in_which_checkpoints_would_be_lost_is_refused(tmp_path):
    with pytest.raises(lv.InputError, match="pattern"):
        train(tmp_path / "runs [new]/one", *QUICK)
    assert not any(tmp_path.iterdir())


def test_a_second_job_in_the_folder_is_refused(tmp_path):
    refused = []

    def second(stage, step, steps):
        with pytest.raises(lv.InputError, match="Another run"):
            train(tmp_path, *QUICK)
        refused.append(step)

    train(tmp_path, *QUICK, report=second)
    assert refused == [step for step, _ in losses(tmp_path)] == list(range(1, 9))


def test_harmless_changes_and_asked_for_ones_go_on(short, copy):
    train(copy, *QUICK, "steps=10", "accumulate=0", "saved=products", "log_every=2", "stages.two.batch=2")
    train(copy, *QUICK, "steps=12", "optimizer.learning_rate=1e-4", retune=True)
    assert losses(copy)[:8] == losses(short)
    assert [step for step, _ in losses(copy)[8:]] == [10, 11, 12]

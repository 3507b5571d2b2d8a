"""Recipes, whole runs, and where they start from."""

import json
import re
import struct
from pathlib import Path

import jax
import numpy as np
import pytest
import toy
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from tensorboardX.proto.event_pb2 import Event
from toy import logged, losses

import lidarverse_jax as lv
import parity_files
from helpers import compilations, files_in
from lidarverse_jax import sharding
from lidarverse_jax.models import codec
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.training import batches, recipes, run, starting
from lidarverse_jax.training.journal import Journal
from lidarverse_jax.training.plans import plans_of
from lidarverse_jax.training.sources import street_clip
from lidarverse_jax.weights import package
from lidarverse_jax.weights.key_mapping import map_cosmos
from lidarverse_jax.weights.loading import open_model

KEY = jax.random.key(0)


def events_in(folder):
    for path in sorted(folder.glob("tensorboard/*")):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            yield Event.FromString(data[12 : 12 + length])
            data = data[16 + length :]


def test_the_debug_recipe_trains_and_shows_that_it_does(lidarverse, tmp_path):
    assert lidarverse("train", "debug", "--out", tmp_path, "--set", "steps=30", "--set", "checkpoint_every=30")[0] == 0
    lines = logged(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert np.mean([line["loss"] for line in lines[-10:]]) < 0.6 * lines[0]["loss"]
    assert all(0 < lines[-1][name] < 50 for name in ("mfu", "step_seconds", "validation/loss", "validation/l1_m"))
    assert lv.load(tmp_path / "models/teacher").config.sampler.visibility == "bidirectional"
    values = [(event.step, value) for event in events_in(tmp_path) for value in event.summary.value]
    np.testing.assert_allclose(
        [(s, v.simple_value) for s, v in values if v.tag == "teacher/loss"], losses(tmp_path), 1e-6
    )
    assert values[-1][1].image.encoded_image_string == (tmp_path / "samples/00000030.png").read_bytes()


@pytest.mark.slow
def test_the_tokenizer_learns_and_its_latents_end_normalised(tmp_path):
    settings = [
        "objective={'name': 'lidarverse_jax.objectives.reconstruction:Reconstruction'}",
        "examples={'name': 'lidarverse_jax.training.examples:RangeClips', 'settings': {'frames': 1}}",
        "optimizer={'kind': 'muon', 'learning_rate': 1e-2}",
        "reuse={'pool_batches': 10, 'passes': 6}",
    ]
    model = lv.load(
        run.train(
            recipes.load_recipe(toy.__file__, [*settings, "order=one", "steps=60", "checkpoint_every=60"]), tmp_path
        )
    )
    assert logged(tmp_path)[-1]["loss"] < 0.5 * logged(tmp_path)[0]["loss"]

    @jax.jit
    def unseen_latents(keys):
        range_m = jax.lax.map(lambda key: street_clip(model.config, 1, key).scans.range_m, keys)
        return codec.encode(model.config, model.networks["tokenizer"], range_m, None)[0].reshape(-1, 4)

    latents = unseen_latents(jax.random.split(jax.random.key(1), 64))
    np.testing.assert_allclose([latents.mean(0), latents.std(0) - 1], 0, atol=0.25)


def test_the_guides_objective_trains_from_stored_examples_with_no_recompilation(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/objectives.md").read_text()
    (tmp_path / "mine.py").write_text(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0])
    settings = "order=two", f"objective.name={tmp_path}/mine.py:robust_flow", "stored_examples=10", "steps=30"
    with compilations() as compiled:
        counts = []
        run.train(
            recipes.load_recipe(toy.__file__, settings), tmp_path / "run", lambda *_: counts.append(len(compiled))
        )
    assert counts[2] == counts[-1]
    assert np.mean(losses(tmp_path / "run")[-8:], axis=0)[1] < 0.7 * losses(tmp_path / "run")[0][1]

    stored = files_in(tmp_path / "run/examples/two")
    (tmp_path / "run/examples/two/00000005.safetensors").unlink()
    run.train(recipes.load_recipe(toy.__file__, [*settings, "steps=31"]), tmp_path / "run")
    assert files_in(tmp_path / "run/examples/two") == stored
    assert len(set(stored.values())) == 12


def test_another_objective_does_not_get_the_settings_of_the_one_that_it_replaces():
    def settings(*overrides):
        return recipes.load_recipe("debug", overrides).stages["teacher"].objective.settings

    assert settings("objective.settings.lowest=0.1", "objective.name=mine.py:robust_flow") == {"lowest": 0.1}
    assert settings("stages.teacher.objective.name=lidarverse_jax.objectives.flow:Flow") == settings() != {}


def test_a_pool_serves_each_example_once_a_pass_and_resumes_anywhere():
    def fresh(first):
        return (np.arange(2) + 2 * number for number in range(first, 100))

    pooled = batches.reused(fresh, batches.Reuse(3, 2), sharding.data_mesh(2), 2, KEY)
    served = [batch.tolist() for batch, _ in zip(pooled(0), range(12), strict=False)]
    assert [sorted(np.ravel(served[n : n + 3])) for n in (0, 3, 6)] == [[*range(6)], [*range(6)], [*range(6, 12)]]
    assert served[:3] != served[3:6]
    assert [batch.tolist() for batch, _ in zip(pooled(4), range(8), strict=False)] == served[4:]


def test_the_shipped_weights_fit_their_architecture_and_are_under_16_mb(shipped):
    assert jax.tree.map(np.shape, shipped.networks) == jax.tree.map(np.shape, network_shapes(shipped.config))
    assert sum(path.stat().st_size for path in Path(package.__file__).with_name("mini").iterdir()) < 16e6


def test_a_half_package_loads_as_float32_with_its_tokenizer_whole(tmp_path):
    networks = jax.device_get(toy.random_networks(toy.CONFIG))
    package.write_package(tmp_path, toy.CONFIG, package.halved(package.tensors_of(networks)))
    expected = networks | {"dit": jax.tree.map(lambda x: np.float32(np.float16(x)), networks["dit"])}
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), lv.load(tmp_path).networks, expected)


def test_fine_tuning_starts_from_the_released_weights(released):
    recipe = recipes.load_recipe("finetune", [f"start={released / 'lidarverse-bidir-pai'}"])
    (teacher, _, student), source = plans_of(recipe), lv.load(recipe.start)
    assert (teacher.config.cache.voxel_m, student.result.cache.voxel_m, student.result.sampler.steps) == (0.15, 0.1, 4)
    tensors = starting.fitting(teacher.config, open_model(recipe.start).tensors, "it")
    found = package.tensors_of(starting.first_networks(teacher.config, tensors, KEY, sharding.data_mesh(1)))
    for name, tensor in package.tensors_of(source.networks).items():
        assert "cross_" in name or np.array_equal(found[name].read(), tensor.read().astype(np.float32))
    with pytest.raises(lv.InputError, match="do not fit"):
        starting.fitting(toy.CONFIG, tensors, "it")


def test_a_cosmos_checkpoint_gives_the_blocks_and_the_time_embedding_alone(released):
    model, path = lv.load(released), released / "lidarverse-sfdmd-pai/ema_model.pt"
    networks = starting.first_networks(
        model.config, starting.cosmos_tensors(model.config, path), KEY, sharding.data_mesh(1)
    )
    for name, ours in networks["dit"]["params"].items():
        pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(model.networks["dit"]["params"][name]), strict=True)
        assert all(np.allclose(a, np.float32(b), rtol=0.01) for a, b in pairs) == name.startswith(("blocks", "time_"))
    with pytest.raises(lv.InputError, match="No block"):
        starting.cosmos_tensors(recipes.load_recipe("mini").model, path)

    keys = dict(parity_files.full_size_keys("dit"))
    others = {
        "net_ema.blocks.0.mlp.layer1.weight": 0,
        "net.crossattn_proj.0.weight": 0,
        "net.blocks.0._extra_state": b"",
    }
    assert len(map_cosmos(keys | others)) == 28 * 20 + 3


def test_logs_and_packages_may_be_in_a_bucket(tmp_path, monkeypatch, mini):
    class Bucket(MemoryFileSystem):
        def _open(self, path, mode="rb", **options):
            assert "a" not in mode
            return super()._open(path, mode, **options)

    monkeypatch.setattr(type(epath.backend.fsspec_backend), "fs", lambda *_: Bucket())
    root = epath.Path("gs://mock/run")
    for kept, steps in (0, (1, 2, 3)), (2, (3, 4)):
        journal = Journal(root, kept)
        for step in steps:
            journal.write(step, "a", {"loss": float(kept)})
        journal.close()
    assert [json.loads(line)["loss"] for line in (root / "metrics.jsonl").read_text().splitlines()] == [0, 0, 2, 2]
    package.write_package(root / "model", mini.config, package.tensors_of(mini.networks))
    jax.tree.map(np.testing.assert_array_equal, lv.load("gs://mock/run/model").networks, mini.networks)


@pytest.mark.parametrize(
    "name", ["mini", "paper", pytest.param("paper_16x16", marks=pytest.mark.slow), "self_forcing_one_gpu"]
)
def test_the_shipped_recipes_build(name, released):
    assert plans_of(recipes.load_recipe(name, [f"start={released}"] * ("gpu" in name)))


@pytest.mark.parametrize(("recorded", "grid"), [("nuscenes_hdl32e", "mini32"), ("kitti_hdl64e", "mini64")])
def test_fine_tuning_takes_the_grid_on_which_its_drives_are_simulated(recorded, grid):
    (plan,) = plans_of(recipes.load_recipe("adapt"), [lv.load_sensor(recorded)])
    assert [plan.result.grids[turn].sensor.name for turn in plan.turns] == [grid]


def test_a_dry_run_counts_what_a_device_holds(lidarverse):
    status, out, _ = lidarverse(
        "train",
        "paper",
        "--dry-run",
        "--json",
        "--devices",
        64,
        "--set",
        "mesh.fsdp=8",
        "--set",
        "order=map_21",
        "--set",
        "batch=64",
    )
    row = json.loads(out)["rows"]["map_21"]
    assert (status, row["mesh"], row["trained_parameters"]) == (0, "8x8x1", 1_957_201_920 - 411_048_960)
    assert row["tflop_per_step"] == pytest.approx(64 * 171, rel=0.005)
    assert row["optimizer_gb"] == pytest.approx(3 * 4 * 1.546 / 8, rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "debug, drivelaw, finetune, mini"),
        ("debug --set stepz=3", "Did you mean 'steps'"),
        ("debug --set stages.teachr.steps=3", "Did you mean 'stages.teacher.steps'"),
        ("debug --set optimizer.learning_rte=1", "optimizer.learning_rate'"),
        ("debug --set objective.settings.sampler.stps=1", "sampler.steps'"),
        ("debug --set steps=many", "steps is 'many'; expected int"),
        ("debug --set steps", "KEY=VALUE"),
        ("debug --set steps=0", "at least 1"),
        ("debug --set optimizer.learning_rate=1e999", "finite"),
        ("debug --set objective.name=absent.py:loss", "is missing"),
        ("debug --set mesh.fsdp=64", "more than the"),
        ("debug --set accumulate=3", "equal turns"),
        ("debug --set data=nowhere", "training_set.json is missing"),
        ("debug --processes 2", "together"),
        ("debug --devices 8", "dry run"),
        ("debug", "holds other files"),
    ],
)
def test_mistakes_get_a_message(lidarverse, tmp_path, arguments, message):
    (tmp_path / "mine.txt").touch()
    status, _, errors = lidarverse("train", *arguments.split(), "--out", tmp_path)
    assert status == 2
    assert message in errors

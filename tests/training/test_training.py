import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_jax import sharding
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.models import codec
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.objectives.flow import Flow, LatentClips
from lidarverse_jax.objectives.objective import Objective, Update
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.training import loop, recipes, run
from lidarverse_jax.training.batches import Reuse, batch_source
from lidarverse_jax.training.examples import RangeClips
from lidarverse_jax.training.optimizers import OptimizerConfig

DEBUG = recipes.load_recipe("debug")


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@dataclasses.dataclass(frozen=True)
class Stripes:
    """Latent clips with an easy pattern, which compile far faster than streets."""

    def __call__(self, config, networks, key):
        clean = jnp.broadcast_to(jax.random.normal(key, (config.latent_shape[-1],)), (5, *config.latent_shape))
        return LatentClips(clean, Conditions(0 * clean, 0 * clean, jnp.arange(5) < 1, jnp.int32(0)))


def stripes(monkeypatch, objective="flow:Flow", **changes):
    monkeypatch.setattr("helpers.Stripes", Stripes, raising=False)
    parts = recipes.Component(f"lidarverse_jax.objectives.{objective}"), recipes.Component("helpers:Stripes")
    return dataclasses.replace(DEBUG.stages["teacher"], objective=parts[0], examples=parts[1], **changes)


def test_the_debug_recipe_trains_and_writes_a_package(lidarverse, tmp_path):
    assert lidarverse("train", "debug", "--out", tmp_path, "--set", "steps=30", "--set", "checkpoint_every=30")[0] == 0
    lines = logged(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert np.mean([line["loss"] for line in lines[-10:]]) < 0.6 * lines[0]["loss"]
    assert lv.load(tmp_path / "models/teacher").config.sampler.visibility == "bidirectional"


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    stages = {
        "one": stripes(monkeypatch, steps=4),
        "two": stripes(monkeypatch, "teacher_forcing:TeacherForcing", steps=60),
    }
    recipe = dataclasses.replace(DEBUG, stages=stages, order=("one", "two"), checkpoint_every=20)

    def interrupt(stage, step, steps):
        if (stage, step) == ("two", 27):
            raise KeyboardInterrupt

    run.train(recipe, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run.train(recipe, tmp_path / "broken", interrupt)
    with (tmp_path / "broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    run.train(recipe, tmp_path / "broken")
    assert files_in(tmp_path / "broken/models") == files_in(tmp_path / "whole/models")
    first, second = ([(line["step"], line["loss"]) for line in logged(tmp_path / name)] for name in ("whole", "broken"))
    assert first == second
    assert [step for step, _ in first] == list(range(1, 65))
    assert np.mean([loss for _, loss in first[-15:]]) < 0.6 * np.mean([loss for _, loss in first[:8]])

    with pytest.raises(lv.InputError, match="seed=0, not 1"):
        run.train(dataclasses.replace(recipe, seed=1), tmp_path / "broken")
    for file in (tmp_path / "broken/checkpoints/two/60").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(lv.InputError, match="whole checkpoint"):
        run.train(recipe, tmp_path / "broken")


def test_the_tokenizer_learns_and_its_latents_end_normalised(tmp_path):
    objective = recipes.Component("lidarverse_jax.objectives.reconstruction:Reconstruction", {"latent_noise": 0.2})
    examples = recipes.Component("lidarverse_jax.training.examples:RangeClips", {"frames": 1})
    stage = recipes.Stage(objective, examples, 60, 4, OptimizerConfig("muon", 1e-2), Reuse(10, 6))
    model = lv.load(
        run.train(dataclasses.replace(DEBUG, stages={"only": stage}, order=("only",), checkpoint_every=60), tmp_path)
    )
    assert logged(tmp_path)[-1]["loss"] < 0.5 * logged(tmp_path)[0]["loss"]

    @jax.jit
    def unseen_latents(keys):
        range_m = jax.lax.map(lambda key: RangeClips(1)(model.config, {}, key), keys)
        return codec.encode(model.config, model.networks["tokenizer"], range_m, None)[0].reshape(-1, 4)

    latents = unseen_latents(jax.random.split(jax.random.key(1), 64))
    np.testing.assert_allclose([latents.mean(0), latents.std(0) - 1], 0, atol=0.25)


@pytest.mark.parametrize("objective", [Flow, TeacherForcing])
def test_the_true_velocity_has_no_loss_and_known_frames_do_not_count(objective):
    @dataclasses.dataclass(frozen=True)
    class Oracle(objective):
        offset: float = 0.0

        def predict(self, network, variables, noisy, sigma, clips, key):
            level = sigma[..., None, None, None]
            return jnp.where(level > 0, (noisy - clips.clean) / level + self.offset, 100.0)

    clips = jax.vmap(lambda key: Stripes()(DEBUG.model, {}, key))(jax.random.split(jax.random.key(0), 3))
    for offset in 0.0, 0.5:
        loss, _ = (
            Oracle(offset=offset)(DEBUG.model, optax.sgd(1)).updates[0].loss({"dit": None}, clips, jax.random.key(1))
        )
        assert loss == pytest.approx(offset**2, abs=1e-5)


def test_the_pixel_error_weighs_returns_in_the_layout(mini):
    range_m = range_images(lv.procedural_drive(3, 1))[None]
    latents, _ = jax.jit(codec.encode, static_argnums=0)(mini.config, mini.networks["tokenizer"], range_m, None)

    @jax.jit
    def error(true_m, in_layout):
        clips = LatentClips(latents, None, true_m, in_layout & (true_m > 0))
        return Flow(layout_weight=10.0).pixel_error(mini.config, mini.networks["tokenizer"], latents, clips).sum()

    nearer_m = np.where(range_m > 5, range_m / 2, range_m)
    assert error(range_m, False) < 0.03
    assert error(nearer_m, False) == pytest.approx(2 * np.log(2) / np.log(40) * (range_m > 5).mean(), rel=0.1)
    assert error(nearer_m, True) == pytest.approx(10 * float(error(nearer_m, False)), rel=0.02)


def toy(loss):
    networks = {name: {"params": jnp.zeros(())} for name in ("a", "b", "frozen")}
    return Objective((Update(loss, "a", optax.sgd(1)), Update(loss, "b", optax.sgd(1), every=3))), networks


def test_each_update_trains_its_own_network_at_its_own_pace():
    objective, networks = toy(lambda networks, batch, key: (-sum(n["params"] for n in networks.values()), {}))
    state = loop.initial_state(objective, networks)
    for _ in range(6):
        state, _ = loop.train_step(objective, state, None, jax.random.key(0))
    assert {name: n["params"] for name, n in state.networks.items()} == {"a": 6, "b": 2, "frozen": 0}


def test_a_loss_that_is_not_finite_names_its_step_and_reaches_no_checkpoint(tmp_path):
    objective, networks = toy(lambda networks, batch, key: (batch * networks["a"]["params"], {}))
    options = {"mesh": sharding.data_mesh(1), "checkpoints": tmp_path / "saved", "checkpoint_every": 2, "log_every": 5}
    with pytest.raises(lv.InputError, match="at step 3"):
        loop.train(
            objective,
            networks,
            lambda step: np.float32([1, 1, np.nan, 1][step]),
            jax.random.key(0),
            steps=4,
            metrics=loop.MetricsFile(tmp_path / "metrics.jsonl", "toy", 0),
            report=lambda step: None,
            **options,
        )
    assert [path.name for path in (tmp_path / "saved").glob("[0-9]*")] == ["2"]


def test_a_pool_serves_each_example_once_a_pass_and_is_then_renewed():
    at = batch_source(
        lambda _, key: jax.random.uniform(key), None, 2, Reuse(3, 2), sharding.data_mesh(2), jax.random.key(0)
    )
    first, second, third = (np.concatenate([at(step) for step in range(3 * n, 3 * n + 3)]).tolist() for n in range(3))
    assert first != second and len(set(first)) == 6 and set(first) == set(second)
    assert not set(first) & set(third)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "debug, mini"),
        (["debug", "--set", "stepz=3"], "Did you mean 'steps'"),
        (["debug", "--set", "steps=many"], "a value like 20"),
        (["debug", "--set", "steps=0"], "at least 1"),
        (["debug"], "holds other files"),
    ],
)
def test_bad_recipes(lidarverse, tmp_path, arguments, message):
    (tmp_path / "mine.txt").touch()
    status, _, errors = lidarverse("train", *arguments, "--out", tmp_path)
    assert status == 2
    assert message in errors

"""A training run: a recipe's stages in order, each ending in a model package that the next starts from."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from lidarverse_data.errors import InputError
from lidarverse_data.training_set import TrainingSet, mixture
from lidarverse_jax import sharding
from lidarverse_jax.rendering.resample import require_overlap
from lidarverse_jax.training import batches, hosts, loop, record, starting
from lidarverse_jax.training.checkpoints import Checkpoints
from lidarverse_jax.training.journal import Journal
from lidarverse_jax.training.plans import Plan, plans_of
from lidarverse_jax.training.recipes import Recipe
from lidarverse_jax.training.sources import RecordedClips
from lidarverse_jax.training.step import Learner, TrainState, as_batch
from lidarverse_jax.training.stored import StoredExamples
from lidarverse_jax.training.validation import validation
from lidarverse_jax.weights import package
from lidarverse_jax.weights.loading import open_model

_SURVEYED_EXAMPLES = 512


def _key(recipe: Recipe, *names: str) -> jax.Array:
    """`procedural_drive` uses a seed's own key, so none of its streets is ever trained on."""
    return jax.random.fold_in(jax.random.key(recipe.seed), zlib.crc32("/".join(names).encode()))


def _first_tensors(recipe: Recipe, plan: Plan) -> Mapping[str, package.Tensor]:
    tensors = starting.fitting(plan.config, open_model(recipe.start).tensors, recipe.start) if recipe.start else {}
    return tensors | (starting.cosmos_tensors(plan.config, recipe.cosmos) if recipe.cosmos else {})


def _write_result(
    folder: epath.Path, plan: Plan, learner: Learner, state: TrainState, fresh: batches.Batches, trained_on: list[str]
) -> None:
    networks = learner.result(state)

    def survey(function: Callable[..., Any]) -> Any:
        each = jax.jit(sharding.map_examples(learner.mesh, lambda weights, x: function(weights, as_batch(x))))
        count = min(-(-_SURVEYED_EXAMPLES // plan.stage.batch), plan.stage.steps)
        parts = [sharding.to_host(learner.mesh, each(networks, batch)) for batch in itertools.islice(fresh(0), count)]
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)

    kept = {name: own for name, own in plan.objective.finish(networks, survey).items() if name in ("tokenizer", "dit")}
    # An array at a time, so that no device ever holds the whole.
    whole = jax.tree.map(lambda x: sharding.to_host(learner.mesh, x) if isinstance(x, jax.Array) else x, kept)
    if hosts.is_first():
        package.write_package(folder, plan.result, package.tensors_of(whole), trained_on)
    hosts.wait_for_all("package written")


def _run_stage(
    root: epath.Path,
    recipe: Recipe,
    plan: Plan,
    data: list[tuple[TrainingSet, float]],
    tensors: Callable[[], Mapping[str, package.Tensor]],
    report: Callable[[int], None],
) -> None:
    learner, stage, key = plan.learner(recipe.mesh), plan.stage, functools.partial(_key, recipe, plan.name)
    mesh, checkpoints = learner.mesh, Checkpoints(root / "checkpoints" / plan.name)
    if mesh.size < jax.device_count():
        hosts.note(f"Stage {plan.name} uses {mesh.size} of {jax.device_count()} devices, for a batch of {stage.batch}.")
    state = checkpoints.restore(plan.state_shapes(learner))
    state = state or learner.start(starting.first_networks(plan.config, tensors(), _key(recipe, "weights"), mesh))
    if int(state.step) > stage.steps:
        raise InputError(f"{checkpoints.folder} is at step {state.step}; expected at most {stage.steps}. Raise steps.")
    make, tokenizer = (
        plan.maker(learner),
        jax.jit(functools.partial(jax.tree.map, jnp.copy))(state.networks["tokenizer"]),
    )

    def examples(split: str) -> batches.Batches:
        windows = ((one.windows(split, plan.examples.frames), weight) for one, weight in data if split in one.splits)
        clips = [(RecordedClips(plan.config, own), weight) for own, weight in windows]
        given = batches.read(clips, mesh, stage.batch, key(split)) if data else None
        return batches.made(make, tokenizer, given, key(split))

    fresh = source = examples("train")
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), next(fresh(0)))
    if stage.stored_examples:
        stored = StoredExamples(root / "examples" / plan.name, stage.stored_examples, like)
        stored.fill(fresh)
        source = batches.read([(stored, 1.0)], mesh, stage.batch, key("stored"))
    validate = None
    has_held_out = not data or any("validation" in one.splits for one, _ in data)
    if recipe.validation_batches and plan.objective.validate and has_held_out:
        validate = validation(
            learner, plan.config.sensor, examples("validation"), recipe.validation_batches, key("noise")
        )

    source = batches.reused(source, stage.reuse, mesh, stage.batch, key("reuse"))
    schedule = loop.Schedule(
        plan.name, plan.steps_before, recipe.checkpoint_every, recipe.log_every, recipe.validate_every
    )
    with contextlib.closing(Journal(root, plan.steps_before + int(state.step))) as journal:
        try:
            flops = plan.flops_per_step(like)
            state = loop.train(
                learner, state, source, key("steps"), schedule, checkpoints, journal, validate, flops, report
            )
        finally:
            checkpoints.wait()
    drives = [run["drive"] for one, _ in data for run in one.splits["train"]]
    drives += open_model(recipe.start).trained_on if recipe.start else ()
    _write_result(root / "models" / plan.name, plan, learner, state, fresh, drives)


def train(
    recipe: Recipe,
    out: epath.PathLike,
    report: Callable[[str, int, int], None] = lambda *_: None,
    *,
    retune: bool = False,
) -> epath.Path:
    """Train or resume, and return the last stage's package. `report` hears the stage, the step and its total.

    With `retune`, a run may go on with another seed, or other numbers for its optimisers.
    """
    root, plans, data = epath.Path(out).resolve(), plans_of(recipe), mixture(recipe.data) if recipe.data else []
    for plan in plans:  # a mistake in the last stage is found now, and not days later
        plan.learner(recipe.mesh)
        for own, split in ((one, split) for one, _ in data for split in one.splits):
            for sensor in own.windows(split, plan.examples.frames).sensors:
                require_overlap(sensor, plan.config.sensor)
    mixed = ",".join(f"{one.fingerprint}={weight / sum(w for _, w in data):.6g}" for one, weight in data)
    fingerprints = {"data": mixed or None, "start": recipe.start and open_model(recipe.start).fingerprint}
    record.claim(root, recipe, plans, fingerprints | {"cosmos": bool(recipe.cosmos)}, retune=retune)

    newest = max((number for number, plan in enumerate(plans) if record.has_started(root, plan.name)), default=0)
    hosts.wait_for_all("stages listed")
    for number, plan in list(enumerate(plans))[newest:]:

        def tensors(number: int = number) -> Mapping[str, package.Tensor]:
            if number == 0:
                return _first_tensors(recipe, plans[0])
            return package.open_package(root / "models" / plans[number - 1].name).tensors

        heard = functools.partial(lambda plan, step: report(plan.name, step, plan.stage.steps), plan)
        _run_stage(root, recipe, plan, data, tensors, heard)
    return root / "models" / plans[-1].name

"""A training run: a recipe's stages in order, each ending in a model package that the next starts from."""

import contextlib
import dataclasses
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from lidarverse_data.errors import InputError, reading
from lidarverse_data.folders import sole_writer
from lidarverse_data.training_set import TrainingSet, mixture
from lidarverse_jax import sharding
from lidarverse_jax.language.captions import embedded
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.rendering.resample import require_overlap
from lidarverse_jax.streets import weather
from lidarverse_jax.training import batches, hosts, loop, record, sensors, starting
from lidarverse_jax.training.checkpoints import Checkpoints
from lidarverse_jax.training.journal import Journal
from lidarverse_jax.training.plans import Plan, plans_of
from lidarverse_jax.training.recipes import Recipe
from lidarverse_jax.training.sources import RecordedClips, lead_frames
from lidarverse_jax.training.step import Learner, TrainState, as_batch
from lidarverse_jax.training.stored import StoredExamples
from lidarverse_jax.training.validation import validation
from lidarverse_jax.weights import package, settings
from lidarverse_jax.weights.loading import open_model

_SURVEYED_EXAMPLES = 512


def _key(recipe: Recipe, *names: str) -> jax.Array:
    """`procedural_drive` uses a seed's own key, so none of its streets is ever trained on."""
    return jax.random.fold_in(jax.random.key(recipe.seed), zlib.crc32("/".join(names).encode()))


def _captions(recipe: Recipe, data: list[tuple[TrainingSet, float]]) -> dict[str, str]:
    if not recipe.captions:
        return {}
    with reading(recipe.captions, "a JSON object with a caption for each drive"):
        given = settings.from_json(dict[str, str], json.loads(epath.Path(recipe.captions).read_bytes()), "captions")
    drives = {run["drive"] for one, _ in data for runs in one.splits.values() for run in runs}
    for name in sorted(given.keys() - drives):
        raise InputError(
            f"{recipe.captions} names {name!r}; expected drives of the data, as {min(drives, default='')}."
        )
    return given


def _first_tensors(root: epath.Path, recipe: Recipe, so_far: list[Plan]) -> Mapping[str, package.Tensor]:
    *earlier, plan = so_far
    if earlier:
        before = root / "models" / earlier[-1].name
        return starting.fitting(plan.config, package.open_package(before).tensors, before)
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

    finished = plan.objective.finish(networks, survey)
    kept = {name: finished[name] for name in network_shapes(plan.config)}
    # An array at a time, so that no device ever holds the whole.
    whole = jax.tree.map(lambda x: sharding.to_host(learner.mesh, x) if isinstance(x, jax.Array) else x, kept)
    if hosts.is_first():
        tensors = package.tensors_of(whole)
        tensors = package.halved(tensors) if plan.stage.half_package else tensors
        package.write_package(folder, plan.result, tensors, trained_on)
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
    tokenizer = jax.jit(functools.partial(jax.tree.map, jnp.copy))(plan.read_by_examples(state.networks))
    grids = {number: grid for number, grid in enumerate((plan, *plan.others)) if number in plan.turns}
    captions = _captions(recipe, data)
    makers = {number: grid.maker(learner) for number, grid in grids.items()}

    def examples(split: str, number: int) -> batches.Batches:
        windows = ((one.windows(split, plan.window_frames), weight) for one, weight in data if split in one.splits)
        clips = [(RecordedClips(grids[number].config, x, captions, lead_frames(plan.examples)), w) for x, w in windows]
        own = key(split + "+" * number)
        recorded = batches.read(clips, mesh, stage.batch, own) if clips and stage.streets.share < 1 else None
        return batches.made(makers[number], tokenizer, recorded, own, stage.streets.share)

    def source(number: int) -> tuple[batches.Batches, float | None]:
        """A sensor's batches, and the FLOPs of a step on one."""
        given = examples("train", number)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), next(given(0)))
        if stage.stored_examples:
            stored = StoredExamples(root / "examples" / (plan.name + "+" * number), stage.stored_examples, like)
            stored.fill(given)
            given = batches.read([(stored, 1.0)], mesh, stage.batch, key("stored"))
        pool = -(-stage.reuse.pool_batches * plan.turns.count(number) // len(plan.turns))
        reuse = dataclasses.replace(stage.reuse, pool_batches=pool)
        return batches.reused(given, reuse, mesh, stage.batch, key("reuse")), grids[number].flops_per_step(like)

    sources, lead = {number: source(number) for number in grids}, min(grids)
    counts = [sources[number][1] or 0 for number in plan.turns]
    validate, checker = None, learner._replace(objective=grids[lead].objective)
    has_held_out = not data or stage.streets.share or any("validation" in one.splits for one, _ in data)
    if recipe.validation_batches and plan.objective.validate and has_held_out:
        held_out = examples("validation", lead)
        validate = validation(checker, grids[lead].config.sensor, held_out, recipe.validation_batches, key("noise"))

    learner = learner._replace(objective=sensors.joint({number: grid.objective for number, grid in grids.items()}))
    in_turns = sensors.in_turns({number: own for number, (own, _) in sources.items()}, plan.turns)
    schedule = loop.Schedule(
        plan.name, plan.steps_before, recipe.checkpoint_every, recipe.log_every, recipe.validate_every
    )
    with contextlib.closing(Journal(root, plan.steps_before + int(state.step))) as journal:
        try:
            flops = sum(counts) / len(counts)
            state = loop.train(
                learner, state, in_turns, key("steps"), schedule, checkpoints, journal, validate, flops, report
            )
        finally:
            checkpoints.wait()
    drives = [run["drive"] for one, _ in data for run in one.splits["train"]]
    drives += open_model(recipe.start).trained_on if recipe.start else ()
    _write_result(root / "models" / plan.name, grids[lead], checker, state, examples("train", lead), drives)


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
    root, data = epath.Path(out).resolve(), mixture(recipe.data) if recipe.data else []
    plans = plans_of(recipe, [sensor for one, _ in data for sensor in one.sensors])
    for plan in plans:  # a mistake in the last stage is found now, and not days later
        plan.learner(recipe.mesh)
        for own, split in ((one, split) for one, _ in data for split in one.splits):
            for sensor in own.windows(split, plan.window_frames).sensors:
                for grid in plan, *plan.others:
                    require_overlap(sensor, grid.config.sensor)
    captions = _captions(recipe, data)
    if captions and not plans[-1].config.text:
        raise InputError("The recipe has captions, and its model takes no text. Set model.text, or leave them out.")
    for config, text in ((plan.config, plan.config.text) for plan in plans if plan.config.text):
        needs_words = not data or text.motion_prompts  # the readers' threads would each load the encoder
        for caption in *captions.values(), *weather.PHRASES[:needs_words]:
            embedded(config, caption)
    mixed = ",".join(f"{one.fingerprint}={weight / sum(w for _, w in data):.6g}" for one, weight in data)
    fingerprints = {"data": mixed or None, "start": recipe.start and open_model(recipe.start).fingerprint}
    fingerprints |= {"captions": str(zlib.crc32(json.dumps(captions, sort_keys=True).encode()))} if captions else {}
    with sole_writer(root) if hosts.is_first() else contextlib.nullcontext():
        record.claim(root, recipe, fingerprints | {"cosmos": bool(recipe.cosmos)}, retune=retune)
        newest = max((number for number, plan in enumerate(plans) if record.has_started(root, plan.name)), default=0)
        hosts.wait_for_all("stages listed")
        for number, plan in list(enumerate(plans))[newest:]:
            tensors = functools.partial(_first_tensors, root, recipe, plans[: number + 1])
            heard = functools.partial(lambda plan, step: report(plan.name, step, plan.stage.steps), plan)
            _run_stage(root, recipe, plan, data, tensors, heard)
    return root / "models" / plans[-1].name

"""A training run: a recipe's stages in order, each ending in a model package."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from flax.traverse_util import flatten_dict

from lidarverse_data.errors import InputError, reading
from lidarverse_jax import sharding
from lidarverse_jax.models.initial import initial_networks
from lidarverse_jax.training import loop
from lidarverse_jax.training.batches import batch_source
from lidarverse_jax.training.optimizers import build_optimizer
from lidarverse_jax.training.recipes import Recipe
from lidarverse_jax.weights import package, settings

FORMAT_VERSION = 1
_FINISHING_BATCHES = 64


def _claim(out: epath.Path, recipe: Recipe) -> None:
    """Start a run in an empty folder, or check that the run there is this one."""
    record, values = out / "recipe.json", settings.to_json(recipe)
    if record.exists():
        with reading(record, "the recipe of the run to resume"):
            earlier = json.loads(record.read_text())["recipe"]
        started = [name for name in earlier["order"] if (out / "checkpoints" / name).exists()]

        def binding(values: dict[str, Any]) -> dict[str, Any]:
            """What the steps so far depend on. The newest stage may grow, and later ones may change freely."""
            stages = {name: values["stages"].get(name, {}) for name in started}
            order = values["order"][: len(started)]
            flat = flatten_dict(
                {"model": values["model"], "seed": values["seed"], "order": order, "stages": stages}, sep="."
            )
            return {key: value for key, value in flat.items() if key != f"stages.{started[-1]}.steps"}

        old, new = (binding(earlier), binding(values)) if started else ({}, {})
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                raise InputError(
                    f"{out} was trained with {key}={old.get(key)}, not {new.get(key)}. Choose another folder."
                )
    elif out.exists() and any(path.name != "recipe.partial" for path in out.iterdir()):
        raise InputError(f"{out} holds other files; expected an empty folder or a training run. Choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    (out / "recipe.partial").write_text(json.dumps({"format_version": FORMAT_VERSION, "recipe": values}, indent=1))
    (out / "recipe.partial").replace(record)


def train(recipe: Recipe, out: epath.PathLike, report: Callable[[str, int, int], None] = lambda *_: None) -> epath.Path:
    """Train or resume, and return the last stage's package. `report` hears the stage, the step and its total."""
    root, config, first_step = epath.Path(out).resolve(), recipe.model, 0
    parts = {
        name: (recipe.stages[name].objective.build(), recipe.stages[name].examples.build()) for name in recipe.order
    }
    _claim(root, recipe)
    # `procedural_drive` uses a seed's own key, so none of its streets is ever trained on.
    root_key = jax.random.fold_in(jax.random.key(recipe.seed), zlib.crc32(b"training"))
    networks = jax.jit(functools.partial(initial_networks, config))(root_key)

    for number, name in enumerate(recipe.order):
        stage, (make_objective, example), folder = recipe.stages[name], parts[name], root / "models" / name
        if any((root / "checkpoints" / later).exists() for later in recipe.order[number + 1 :]):
            finished = package.read_package(folder, name)
            assert finished.config is not None
            config, networks = finished.config, finished.networks
        else:
            objective = make_objective(config, build_optimizer(stage.optimizer, stage.steps))
            data_key, step_key = jax.random.split(jax.random.fold_in(root_key, zlib.crc32(name.encode())))
            mesh = sharding.data_mesh(stage.batch)
            networks = jax.device_put(networks, sharding.replicated(mesh))
            batch_at = batch_source(
                functools.partial(example, config), networks, stage.batch, stage.reuse, mesh, data_key
            )
            networks = loop.train(
                objective,
                networks,
                batch_at,
                step_key,
                steps=stage.steps,
                mesh=mesh,
                checkpoints=root / "checkpoints" / name,
                checkpoint_every=recipe.checkpoint_every,
                metrics=loop.MetricsFile(root / "metrics.jsonl", name, first_step),
                log_every=recipe.log_every,
                report=lambda step, name=name, total=stage.steps: report(name, step, total),  # type: ignore[misc]
            )
            last_steps = range(max(stage.steps - _FINISHING_BATCHES, 0), stage.steps)
            networks = objective.finish(networks, map(batch_at, last_steps))
            config = dataclasses.replace(config, sampler=objective.sampler or config.sampler)
            package.write_package(folder, config, package.tensors_of(networks))
        first_step += stage.steps
    return folder

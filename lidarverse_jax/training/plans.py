"""A recipe's stages, built and checked before any of them runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from lidarverse_data.errors import InputError
from lidarverse_jax import sharding
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.objectives.objective import Objective
from lidarverse_jax.training import batches
from lidarverse_jax.training.recipes import Recipe, Stage
from lidarverse_jax.training.step import Learner, TrainState
from lidarverse_jax.weights import package, settings


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    stage: Stage
    config: ModelConfig  # as the stage computes with it
    result: ModelConfig  # as its package has it
    objective: Objective
    examples: Any
    steps_before: int

    def learner(self, layout: sharding.Layout, devices: Sequence[Any] | None = None) -> Learner:
        mesh = sharding.make_mesh(layout, self.stage.batch, devices)
        own = self.stage.batch * mesh.shape[sharding.SEQUENCE] // mesh.size
        if own % (turns := self.stage.accumulate or own):
            raise InputError(
                f"Stage {self.name} gives each device {own} examples, which cannot be taken in {turns} equal turns. "
                "Change accumulate; 0 takes one at a time."
            )
        return Learner(self.objective, mesh, self.stage.steps, turns)

    def state_shapes(self, learner: Learner) -> TrainState:
        return learner.state_shapes(_network_shapes(self.config))

    def maker(self, learner: Learner) -> jax.stages.Wrapped:
        return batches.example_maker(self.config, self.examples, learner.mesh, self.stage.batch)

    def flops_per_step(self, batch: Any) -> float | None:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), batch)
        return None if self.objective.flops is None else float(self.objective.flops(one) * self.stage.batch)


_network_shapes = functools.lru_cache(maxsize=8)(network_shapes)


def _computing(config: ModelConfig, stage: Stage) -> ModelConfig:
    tokenizer, dit = (
        dataclasses.replace(config.tokenizer, dtype=stage.tokenizer_dtype or config.tokenizer.dtype),
        config.dit,
    )
    if stage.saved:
        tokenizer = dataclasses.replace(tokenizer, remat=stage.saved != "everything")
        dit = dit and dataclasses.replace(dit, saved=stage.saved)
    return dataclasses.replace(config, tokenizer=tokenizer, dit=dit)


def plans_of(recipe: Recipe) -> list[Plan]:
    plans: list[Plan] = []
    config, before = recipe.model, 0
    for name in recipe.order:
        stage, where = recipe.stages[name], f"recipe.stages.{name}"
        if stage.model:
            old = package.stored_shapes(_network_shapes(config))
            config = settings.from_json(
                ModelConfig, settings.merged(settings.to_json(config), stage.model), f"{where}.model"
            )
            if plans and package.stored_shapes(_network_shapes(config)) != old:
                raise InputError(
                    f"{where}.model changes the shapes of the weights; expected those of the stage before."
                )
        computing = _computing(config, stage)
        objective = stage.objective.build(f"{where}.objective", recipe.folder)(computing, stage.optimizer)
        if not isinstance(objective, Objective):
            raise InputError(f"{stage.objective.name} gave a {type(objective).__name__}; expected an Objective.")
        examples = stage.examples.build(f"{where}.examples", recipe.folder)
        if not 1 <= getattr(examples, "frames", 0) <= 256:
            raise InputError(f"{where}.examples is {examples}; expected a dataclass with 1 to 256 frames.")
        config = dataclasses.replace(config, sampler=objective.sampler or config.sampler)
        plans.append(Plan(name, stage, computing, config, objective, examples, before))
        before += stage.steps
    return plans

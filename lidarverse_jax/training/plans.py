"""A recipe's stages, built and checked before any of them runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from lidarverse_data.errors import InputError
from lidarverse_data.sensor import Sensor
from lidarverse_jax import sharding
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.initial import Networks, network_shapes
from lidarverse_jax.objectives.objective import Objective
from lidarverse_jax.training import batches, starting
from lidarverse_jax.training.recipes import Recipe, Stage
from lidarverse_jax.training.sources import lead_frames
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
    others: tuple["Plan", ...] = ()  # the same stage on the model's other sensors

    @property
    def turns(self) -> tuple[int, ...]:
        return self.stage.sensor_turns or tuple(range(1 + len(self.others)))

    @property
    def window_frames(self) -> int:
        return self.examples.frames + lead_frames(self.examples)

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

    def read_by_examples(self, networks: Networks) -> Any:
        names = getattr(self.examples, "reads", None)
        return {name: networks[name] for name in names} if names else networks["tokenizer"]

    def maker(self, learner: Learner) -> jax.stages.Wrapped:
        stage = self.stage
        return batches.example_maker(
            self.config, self.examples, learner.mesh, stage.batch, stage.streets, learner.accumulate
        )

    def flops_per_step(self, batch: Any) -> float | None:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), batch)
        return None if self.objective.flops is None else float(self.objective.flops(one) * self.stage.batch)


_network_shapes = functools.lru_cache(maxsize=8)(network_shapes)


def _computing(config: ModelConfig, stage: Stage) -> ModelConfig:
    tokenizer, dit = (
        dataclasses.replace(config.tokenizer, dtype=stage.tokenizer_dtype or config.tokenizer.dtype),
        config.dit,
    )
    dit = dit and dataclasses.replace(dit, dtype=stage.dit_dtype or dit.dtype)
    if stage.saved:
        tokenizer = dataclasses.replace(tokenizer, remat=stage.saved != "everything")
        dit = dit and dataclasses.replace(dit, saved=stage.saved)
    return dataclasses.replace(config, tokenizer=tokenizer, dit=dit)


def plans_of(recipe: Recipe, recorded: Sequence[Sensor] = ()) -> list[Plan]:
    """A stage that names no sensors and has no streets takes those that the recorded ones would be simulated on."""
    plans: list[Plan] = []
    config, before = recipe.model, 0
    for name in recipe.order:
        stage, where = recipe.stages[name], f"recipe.stages.{name}"
        if stage.model:
            old = package.stored_shapes(_network_shapes(config))
            config = settings.from_json(
                ModelConfig, settings.merged(settings.to_json(config), stage.model), f"{where}.model"
            )
            if plans:  # only controls may be added
                unread: Any = {tensor: package.Tensor(shape, None) for tensor, shape in old.items()}  # type: ignore[arg-type]
                starting.fitting(config, unread, f"the stage before {where}.model")
        if not (stage.sensor_turns or stage.streets.share):
            rows = {config.grid_for(sensor).sensor_id - config.sensor_id for sensor in recorded}
            stage = dataclasses.replace(stage, sensor_turns=tuple(sorted(rows)))
        grids, build = _computing(config, stage).grids, stage.objective.build(f"{where}.objective", recipe.folder)
        objective, *others = (build(grid, stage.optimizer) for grid in grids)
        if not isinstance(objective, Objective):
            raise InputError(f"{stage.objective.name} gave a {type(objective).__name__}; expected an Objective.")
        if not set(stage.sensor_turns) <= set(range(len(grids))):
            raise InputError(f"{where}.sensor_turns is {stage.sensor_turns}; expected 0 to {len(grids) - 1}.")
        examples = stage.examples.build(f"{where}.examples", recipe.folder)
        if not 1 <= getattr(examples, "frames", 0) <= 256:
            raise InputError(f"{where}.examples is {examples}; expected a dataclass with 1 to 256 frames.")
        config = dataclasses.replace(config, sampler=objective.sampler or config.sampler)
        first, *rest = (
            Plan(name, stage, grid, config, own, examples, before)
            for grid, own in zip(grids, (objective, *others), strict=True)
        )
        plans.append(dataclasses.replace(first, others=tuple(rest)))
        before += stage.steps
    return plans

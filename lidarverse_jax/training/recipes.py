"""A recipe: an `ml_collections` file, turned once into frozen dataclasses."""

import ast
import dataclasses
import pkgutil
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

import lidarverse_configs
from lidarverse_data.errors import InputError, reading
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.training.batches import Reuse
from lidarverse_jax.training.optimizers import OptimizerConfig
from lidarverse_jax.weights import settings


@dataclasses.dataclass(frozen=True)
class Component:
    """A dataclass, named as `module:Class`, and the values of its fields."""

    name: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def build(self) -> Any:
        with reading(self.name, "an importable dataclass, as module:Class"):
            return settings.from_json(pkgutil.resolve_name(self.name), self.settings, self.name)


@dataclasses.dataclass(frozen=True)
class Stage:
    objective: Component
    examples: Component
    steps: int
    batch: int
    optimizer: OptimizerConfig = OptimizerConfig()
    reuse: Reuse = Reuse()


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: ModelConfig
    stages: dict[str, Stage]
    order: tuple[str, ...]
    seed: int = 0
    checkpoint_every: int = 1000
    log_every: int = 1
    cpu_devices: int = 1  # without an accelerator, split each batch over this many CPU devices

    def __post_init__(self) -> None:
        if not self.order or len(set(self.order)) < len(self.order) or not set(self.order) <= self.stages.keys():
            raise InputError(f"order is {self.order}; expected stages among {sorted(self.stages)}, each once.")
        counts = {name: getattr(self, name) for name in ("checkpoint_every", "log_every", "cpu_devices")}
        for name, stage in self.stages.items():
            own = {"steps": stage.steps, "batch": stage.batch, **dataclasses.asdict(stage.reuse)}
            counts |= {f"{key} of stage {name}": value for key, value in own.items()}
        for name, count in counts.items():
            if count < 1:
                raise InputError(f"{name} is {count}; expected at least 1.")


def _recipe_file(source: str) -> Path:
    shipped = {path.stem: path for path in Path(lidarverse_configs.__file__).parent.glob("[!_]*.py")}
    if source not in shipped and not Path(source).is_file():
        raise InputError(f"No recipe {source!r}; expected a Python file or one of {', '.join(sorted(shipped))}.")
    return shipped.get(source, Path(source))


def load_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """A shipped recipe by name, or a file with `get_config()`, changed by `KEY=VALUE` overrides."""
    with reading(source, "a Python file whose get_config() returns a ConfigDict"):
        config = runpy.run_path(str(_recipe_file(source)))["get_config"]()
    known = flatten_dict(config.to_dict(), sep=".")
    for override in overrides:
        key, _, text = override.partition("=")
        if key not in known:
            raise settings.unknown_key(key, known)
        try:
            config.update_from_flattened_dict({key: text if isinstance(known[key], str) else ast.literal_eval(text)})
        except (ValueError, TypeError, SyntaxError) as error:
            raise InputError(f"{key} is set to {text!r}; expected a value like {known[key]!r}.") from error
    values = config.to_dict()
    values.pop("steps", None)  # a recipe of one stage may offer this short name for that stage's steps
    with reading(source, "a recipe with a model, stages and their order"):
        return settings.from_json(Recipe, values, "recipe")

"""A recipe: an `ml_collections` file, turned once into frozen dataclasses."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
import runpy
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from flax.traverse_util import flatten_dict

import lidarverse_configs
from lidarverse_data.errors import InputError, reading, require_seed
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Saved
from lidarverse_jax.objectives.optimizers import OptimizerConfig
from lidarverse_jax.sharding import Layout
from lidarverse_jax.training.batches import Reuse
from lidarverse_jax.training.sources import Streets
from lidarverse_jax.weights import settings
from lidarverse_jax.weights.loading import open_model

_NAMES_A_COMPONENT = re.compile(r"(stages\.[^.]+\.)?(objective|examples)\.name=")


@dataclasses.dataclass(frozen=True)
class Component:
    """A dataclass and its fields, or a function and its keyword-only arguments: `module:name` or `file.py:name`."""

    name: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def build(self, where: str, folder: str = ".") -> Any:
        file, _, name = self.name.rpartition(":")
        with reading(self.name, "a dataclass or a function, as module:name or file.py:name"):
            found = (
                runpy.run_path(str(Path(folder, file)))[name]
                if file.endswith(".py")
                else pkgutil.resolve_name(self.name)
            )
            if dataclasses.is_dataclass(found):
                return settings.from_json(found, self.settings, f"{where}.settings")
            hints, parameters = typing.get_type_hints(found), inspect.signature(found).parameters
        kinds = {key: hints.get(key, Any) for key, own in parameters.items() if own.kind == own.KEYWORD_ONLY}
        return functools.partial(found, **settings.fields_from_json(kinds, self.settings, f"{where}.settings"))


@dataclasses.dataclass(frozen=True)
class Stage:
    objective: Component
    examples: Component
    steps: int
    batch: int
    optimizer: OptimizerConfig = OptimizerConfig()
    accumulate: int = 1  # each device takes its share of the batch in so many turns; 0 is one example at a time
    saved: Saved | None = None  # what blocks keep for the backward pass, if not as the model says
    tokenizer_dtype: Literal["float32", "float16", "bfloat16"] | None = None  # within this stage alone
    dit_dtype: Literal["float32", "bfloat16"] | None = None  # likewise
    model: dict[str, Any] = dataclasses.field(default_factory=dict)  # changes to the model, from this stage on
    sensor_turns: tuple[int, ...] = ()  # which of the model's sensors each step takes, in a cycle; see `plans_of`
    streets: Streets = Streets()
    reuse: Reuse = Reuse()
    stored_examples: int = 0  # encode so many once, and train from those
    half_package: bool = False  # store all but the tokenizer in float16


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: ModelConfig
    stages: dict[str, Stage]
    order: tuple[str, ...]
    start: str = ""  # a model to start from. The file's `model` then holds only the changes to it
    cosmos: str = ""  # a Cosmos checkpoint for the DiT to start from
    data: str = ""  # a training set, or several as FOLDER=WEIGHT,...; else procedural streets
    captions: str = ""  # a JSON file with the caption of each of its drives, by FORMAT/NAME
    seed: int = 0
    mesh: Layout = Layout()
    checkpoint_every: int = 1000
    log_every: int = 1
    validate_every: int = 1000  # and at the end of each stage
    validation_batches: int = 1
    cpu_devices: int = 1  # without an accelerator, use this many CPU devices
    folder: str = "."  # that `file.py:name` is relative to: the recipe's own

    def __post_init__(self) -> None:
        if not self.order or len(set(self.order)) < len(self.order) or not set(self.order) <= self.stages.keys():
            raise InputError(f"order is {self.order}; expected stages among {sorted(self.stages)}, each once.")
        require_seed(self.seed)
        names = "checkpoint_every", "log_every", "validate_every", "cpu_devices", "validation_batches"
        counts = {name: getattr(self, name) for name in names}
        for name, stage in self.stages.items():
            if not name.replace("-", "_").isidentifier():
                raise InputError(f"A stage is named {name!r}; expected letters, digits, _ and -, as it names a folder.")
            own = {key: getattr(stage, key) for key in ("steps", "batch", "accumulate", "stored_examples")}
            counts |= {f"stages.{name}.{key}": x for key, x in (own | dataclasses.asdict(stage.reuse)).items()}
        for name, count in counts.items():
            if count < (least := int(not name.endswith(("accumulate", "stored_examples", "validation_batches")))):
                raise InputError(f"{name} is {count}; expected at least {least}.")


def _recipe_file(source: str) -> Path:
    shipped = {path.stem: path for path in Path(lidarverse_configs.__file__).parent.glob("[!_]*.py")}
    if source not in shipped and not Path(source).is_file():
        raise InputError(f"No recipe {source!r}; expected a Python file or one of {', '.join(sorted(shipped))}.")
    return shipped.get(source, Path(source))


def _value(text: str, old: Any) -> Any:
    try:
        return (
            text if isinstance(old, str) else ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        )
    except (ValueError, SyntaxError):
        return text  # a word; the setting's type decides whether it may be one


def recipe_values(source: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A shipped recipe by name, or a file with `get_config()`, changed by `KEY=VALUE` overrides. It needs no device."""
    with reading(source, "a Python file whose get_config() returns a ConfigDict"):
        values = runpy.run_path(str(_recipe_file(source)))["get_config"]().to_dict()
        stages = list(values["stages"])
    for override in sorted(overrides, key=lambda own: not _NAMES_A_COMPONENT.match(own)):
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"Got --set {override}; expected KEY=VALUE.")
        known, path = flatten_dict(values, sep="."), key.split(".")
        if path[0] in Stage.__annotations__ and path[0] not in Recipe.__annotations__:
            paths = [["stages", name, *path] for name in stages]  # a stage's key alone sets it for every stage
        elif path[0] == "stages" and ".".join(path[1:2]) not in stages:
            raise settings.unknown_key(key, known)
        elif path[0] not in Recipe.__annotations__:
            raise settings.unknown_key(key, [*known, *Stage.__annotations__, *Recipe.__annotations__])
        else:
            paths = [path]
        for each in paths:
            value = _value(text, old := known.get(".".join(each)))
            if _NAMES_A_COMPONENT.match(override) and value != old:  # the old one's settings are not the new one's
                values["stages"][each[1]][each[2]] = {}
            value = tuple(map(str.strip, value.split(","))) if key == "order" and isinstance(value, str) else value
            values = settings.merged(values, functools.reduce(lambda inner, name: {name: inner}, each[::-1], value))
    return {"folder": str(_recipe_file(source).resolve().parent)} | values


def resolve(values: dict[str, Any]) -> Recipe:
    if isinstance(start := values.get("start"), str) and start:
        values = settings.merged({"model": settings.to_json(open_model(start).config)}, values)
    return settings.from_json(Recipe, values, "recipe")


def load_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    return resolve(recipe_values(source, overrides))

"""A run's folder: what it was started with, and whether a recipe may go on with it."""

import json
import re
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.folders import PARTIAL, write_whole
from lidarverse_jax.training import hosts
from lidarverse_jax.training.checkpoints import Checkpoints
from lidarverse_jax.training.recipes import Recipe
from lidarverse_jax.weights import settings

FORMAT_VERSION = 1
OWN_SET = "training_set"  # the folder of a run that was given drives
_HARMLESS = re.compile(r"stages\.[^.]+\.(accumulate|saved)|model\.(dit\.saved|tokenizer\.remat)")
_TUNABLE = re.compile(r"seed|.*optimizer\.(learning_rate|warmup_steps|decay_share|betas|eps|weight_decay)")


def _binding(record: dict[str, Any], started: list[str]) -> dict[str, Any]:
    """What the steps so far depend on. The newest stage may grow, and later ones may change freely."""
    recipe = record["recipe"]
    kept = {"model": recipe["model"], "seed": recipe["seed"], "order": recipe["order"][: len(started)]}
    stages = {name: recipe["stages"].get(name, {}) for name in started}
    flat = flatten_dict(kept | {"stages": stages} | record["fingerprints"], sep=".")
    return {key: x for key, x in flat.items() if key != f"stages.{started[-1]}.steps" and not _HARMLESS.fullmatch(key)}


def _spelled_out(recipe: Recipe, names: list[str]) -> dict[str, Any]:
    """With today's defaults, so that neither naming one nor a release that adds one is a change."""
    values = settings.to_json(recipe)
    for name in names:
        examples = recipe.stages[name].examples.build(f"recipe.stages.{name}.examples", recipe.folder)
        values["stages"][name]["examples"]["settings"] = settings.to_json(examples)
    return values


def has_started(root: epath.Path, stage: str) -> bool:
    stored = root / "examples" / stage
    return (
        bool(Checkpoints(root / "checkpoints" / stage).steps()) or (root / "models" / stage).exists() or stored.exists()
    )


def require_own(root: epath.Path) -> None:
    if odd := re.search(r"[*?[]", str(root.resolve())):
        raise InputError(
            f"{root.resolve()} has {odd[0]} in its path, which Orbax reads as a pattern, so that checkpoints would be "
            "lost. Choose another folder."
        )
    found = {path.name for path in root.iterdir() if not path.name.startswith(PARTIAL)} if root.exists() else set()
    if "recipe.json" not in found and found - {OWN_SET}:
        raise InputError(
            f"{root} holds other files; expected an empty folder or a training run. Choose another folder."
        )


def claim(root: epath.Path, recipe: Recipe, fingerprints: dict[str, Any], *, retune: bool) -> None:
    """Start a run in an empty folder, or check that the run there is this one. Inputs count by content, not by path."""
    require_own(root)
    path, values = root / "recipe.json", _spelled_out(recipe, list(recipe.order))
    record = {"format_version": FORMAT_VERSION, "recipe": values, "fingerprints": fingerprints}
    if path.exists():
        with reading(path, "the recipe of the run to resume"):
            earlier = json.loads(path.read_text())
            require_version(root, earlier["format_version"], FORMAT_VERSION)
            started = [name for name in earlier["recipe"]["order"] if has_started(root, name)]
            stored = settings.from_json(Recipe, earlier["recipe"] | {"folder": recipe.folder}, "recipe")
            named = {name: stage.examples.name for name, stage in recipe.stages.items()}
            same = [name for name in started if stored.stages[name].examples.name == named.get(name)]
            earlier["recipe"] = _spelled_out(stored, same)  # the file's own names are never imported
            old, new = (_binding(earlier, started), _binding(record, started)) if started else ({}, {})
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key) and not (retune and _TUNABLE.fullmatch(key)):
                way = ", or pass --retune to go on with it" if _TUNABLE.fullmatch(key) else ""
                raise InputError(
                    f"{root} was trained with {key}={old.get(key)}, not {new.get(key)}. Choose another folder{way}."
                )
    hosts.wait_for_all("recipe checked")
    text = json.dumps(record, indent=1)
    if hosts.is_first() and not (path.exists() and path.read_text() == text):
        root.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.encode())
    hosts.wait_for_all("recipe written")

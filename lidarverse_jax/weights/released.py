"""The authors' four packages: a tokenizer and three stages of the DiT, each in a folder of its own."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.errors import InputError, reading
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_jax.memory.voxel_cache import CacheConfig
from lidarverse_jax.models.config import RELEASED_CONVENTIONS, ModelConfig, Sampler
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.weights.key_mapping import map_dit, map_tokenizer
from lidarverse_jax.weights.package import Tensor, check_fit, check_sha256
from lidarverse_jax.weights.torch_archive import read_torch_archive

MANIFEST = "pai_manifest.json"
TOKENIZER_FOLDER = "lidarverse-tokenizer-pai"
STAGE_FOLDERS = ("lidarverse-sfdmd-pai", "lidarverse-causal-pai", "lidarverse-bidir-pai")  # the default first
_CACHE_FIELDS = {
    "voxel_m": "voxel_m",
    "radius_m": "radius_m",
    "observation_unit": "unit",
    "static_min_observations": "min_observations",
    "include_latest": "include_latest",
    "candidate_ttl_updates": "candidate_updates",
    "free_space_clear": "clear_free_space",
    "free_space_margin_m": "margin_m",
    "free_space_misses_to_remove": "misses_to_remove",
}


def find_package(folder: Path) -> Path | None:
    """The folder itself if it is one of the authors' packages, else the most finished one within it."""
    candidates = folder, *(folder / name for name in (*STAGE_FOLDERS, TOKENIZER_FOLDER))
    return next((path for path in candidates if (path / "ema_model.pt").exists() or (path / "ckpt.pt").exists()), None)


def _description(folder: Path) -> dict[str, Any]:
    with reading(folder / "config.json", "the authors' config.json"):
        return dict(json.loads((folder / "config.json").read_bytes()))


def _verified(file: Path, recorded: str | None) -> Any:
    """The archive's contents, once it has matched the hashes in its config.json and in the manifest."""
    hashes, manifest = {recorded}, file.absolute().parent.parent / MANIFEST
    if manifest.exists():
        with reading(manifest, "the authors' manifest"):
            for package in json.loads(manifest.read_bytes())["packages"].values():
                if package["directory"] == file.absolute().parent.name:
                    hashes.add(package["files"].get(file.name, {}).get("sha256"))
    if hashes == {None}:
        raise InputError(
            f"No SHA-256 is recorded for {file}; expected one in config.json. Fetch the whole package again."
        )
    for expected in filter(None, hashes):
        check_sha256(file, str(expected))
    return read_torch_archive(file)


def _sensor(description: dict[str, Any]) -> Sensor:
    """The Pandar128. A grid of fewer rows takes evenly spaced beams of it."""
    full = load_sensor("pai_pandar128")
    rows, columns = description.get("resolution", full.shape)
    return dataclasses.replace(
        full,
        name=full.name if rows == full.rows else f"{full.name}_{rows}_beams",
        elevation_deg=tuple(full.elevation_deg[i] for i in np.linspace(0, full.rows - 1, rows).round().astype(int)),
        columns=columns,
        min_range_m=float(description.get("min_range_m", full.min_range_m)),
        max_range_m=float(description.get("max_range_m", full.max_range_m)),
    )


def _sampler(description: dict[str, Any]) -> Sampler:
    shift = float(description.get("shift", 5))
    by_stage = {
        # The teacher's published guidance of 3 compares two equal branches, so 1 gives the same samples.
        "stage1": Sampler(35, shift, visibility="bidirectional", frames=description.get("max_frames", 21)),
        "stage2": Sampler(35, shift, frames=description.get("window_frames", 21)),
        "stage3": Sampler(
            description.get("num_steps", 4),
            shift,
            description.get("sde_eta", 1.0),
            frames=description.get("kv_cache_frames", 9),
            ladder_steps=description.get("num_steps", 4),
        ),
    }
    return by_stage[description["stage"]]


def _read_tokenizer(folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    description = _description(folder)
    theirs = _verified(folder / "ckpt.pt", description.get("sha256"))
    statistics = _verified(folder / "latent_stats.pt", description.get("latent_stats_sha256"))
    with reading(folder, "the authors' tokenizer package"):
        mean, std = (statistics["mean"], statistics["std"]) if isinstance(statistics, dict) else statistics
        tokenizer, tensors = map_tokenizer({**theirs, "latent_mean": mean, "latent_std": std}, description)
        return ModelConfig(_sensor(description), tokenizer, None, RELEASED_CONVENTIONS), tensors


def read_released(folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    """One package as our configuration and lazy tensors. A DiT takes the tokenizer that lies beside it."""
    if (folder / "ckpt.pt").exists():
        config, tensors = _read_tokenizer(folder)
    else:
        beside = folder.absolute().parent / TOKENIZER_FOLDER
        if not beside.is_dir():
            raise InputError(f"{folder} holds a DiT without its tokenizer; expected {beside}. Fetch that folder too.")
        config, tensors = _read_tokenizer(beside)
        description = _description(folder)
        archive = _verified(folder / "ema_model.pt", description.get("sha256"))
        with reading(folder, "one of the authors' DiT packages"):
            dit, dit_tensors = map_dit(archive["model"], description)
            cache = {_CACHE_FIELDS[k]: v for k, v in description.get("spatial_cache", {}).items() if k in _CACHE_FIELDS}
            config = dataclasses.replace(
                config,
                sensor=_sensor(description),
                dit=dit,
                cache=CacheConfig(**{"voxel_m": 0.10 if description["stage"] == "stage3" else 0.15, **cache}),
                sampler=_sampler(description),
                sensor_id=description.get("sensor_dataset_id", 0),
                encoder_frames=description.get("condition_vae_cache_frames", config.encoder_frames),
            )
        tensors |= dit_tensors
    with reading(folder, "an architecture that can be built"):
        check_fit(network_shapes(config), tensors, folder)
    return config, tensors

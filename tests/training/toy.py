"""A recipe as a user would write one, with examples and an objective of its own, and parts for other tests."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from lidarverse_data.poses import Sweep
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.objective import Objective, Update
from lidarverse_jax.rendering.layout import BoxSlots, Segments
from lidarverse_jax.training.sources import Clip
from lidarverse_jax.weights import settings

MODEL = {
    "sensor": {"name": "toy", "elevation_deg": tuple(6.0 - 2 * row for row in range(16)), "columns": 32},
    "tokenizer": {
        "width": 4,
        "spatial_depths": (0, 1, 0),
        "temporal_depths": (0, 0, 1),
        "heads": (1, 1, 1),
        "window": (3, 5),
        "latent_channels": 4,
    },
    "dit": {
        "width": 32,
        "depth": 2,
        "heads": 2,
        "modulation_rank": 8,
        "latent_channels": 4,
        "text_width": 0,
        "dtype": "float32",
    },
    "cache": {"voxel_m": 0.5, "min_observations": 1, "clear_free_space": False},
}
CONFIG = settings.from_json(ModelConfig, MODEL, "model")


@dataclasses.dataclass(frozen=True)
class Stripes:
    """Latent clips with an easy pattern, which compile far faster than streets."""

    frames: int = 5

    def __call__(self, config, tokenizer, clip, key, batch_key):
        clean = jnp.broadcast_to(jax.random.normal(key, config.latent_shape[-1:]), (self.frames, *config.latent_shape))
        return LatentClips(clean, Conditions(0 * clean, 0 * clean, jnp.arange(self.frames) < 1, jnp.int32(0)))


def pull(config, optimizer, *, poison: float = 0.0):
    """Pulls one matrix toward the examples. An example whose first number is below `-poison` has no finite loss."""

    def loss(networks, clips, key):
        kernel, first = networks["dit"]["params"]["head"]["kernel"], clips.clean.ravel()[0]
        error = jnp.square(kernel - first - jax.random.normal(key)).mean()
        return error * jnp.sqrt(first + poison) if poison else error, {}

    return Objective((Update(loss, "dit", optimizer),))


def get_config():
    def stage(objective, steps):
        optimizer = {"learning_rate": 3e-3, "ema": "power"}
        parts = {"objective": {"name": objective}, "examples": {"name": "toy.py:Stripes"}}
        return parts | {"steps": steps, "batch": 4, "optimizer": optimizer}

    stages = {"one": stage("toy.py:pull", 4), "two": stage("lidarverse_jax.objectives.flow:Flow", 40)}
    rest = {"checkpoint_every": 2, "validation_batches": 0}
    return ConfigDict({"model": MODEL, "stages": stages, "order": ("one", "two")} | rest)


def random_networks(config=CONFIG, seed=0):
    """With no zeros, so that every weight matters."""
    random = np.random.default_rng(seed)

    def fill(path, leaf):
        if path[-1].key == "kernel":
            return random.standard_normal(leaf.shape, np.float32) / np.float32(2 * leaf.shape[-2]) ** 0.5
        return np.float32(path[-1].key != "latent_mean") + 0.1 * random.standard_normal(leaf.shape, np.float32)

    return jax.tree.map_with_path(fill, network_shapes(config))


def room(frames, seed=0):
    """A clip from a sensor that creeps along a line, with one box ahead of it."""
    random, poses = np.random.default_rng(seed), np.tile(np.eye(4, dtype=np.float32), (frames, 1, 1))
    box, still = poses[:, None].copy(), poses.copy()
    poses[:, 0, 3], box[..., 0, 3] = 0.3 * np.arange(frames), 9
    range_m = np.broadcast_to(random.uniform(5, 30, CONFIG.sensor.shape).astype(np.float32), (frames, 16, 32))
    flags = np.ones((frames, 1), bool)
    boxes = BoxSlots(box, np.full((frames, 1, 3), 3, np.float32), np.zeros((frames, 1), np.int32), flags, flags)
    lines = Segments(np.float32([[[-20, 3, -2], [20, 3, -2]]]), flags[0])
    return Clip(Scans(range_m, Sweep(poses, still), boxes, flags[:, 0]), lines)


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(line["step"], line["loss"]) for line in logged(folder)]

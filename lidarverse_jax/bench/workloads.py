"""The models and the drive that the rollout is timed on."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_jax.models.config import RELEASED_CONVENTIONS, ModelConfig, Sampler
from lidarverse_jax.models.flops import dit_flops
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.streets.drives import procedural_drive
from lidarverse_jax.weights.loading import load
from lidarverse_jax.weights.package import Model

STUDENT = "random-2b"
_STREET = 8  # busy, and driven at about 11 m/s


def numbers(text: str, example: str) -> tuple[Any, ...]:
    """Sizes that are written as the example is."""
    parts = [part.strip() for part in text.lower().split("x")]
    if len(parts) != example.count("x") + 1 or not all(p.isdecimal() and len(p) < 7 and int(p) for p in parts):
        raise InputError(f"Got {text!r}; expected sizes from 1 to 999999, as {example}.")
    return tuple(map(int, parts))


def _regridded(sensor: Sensor, scans: str | None) -> Sensor:
    """A sensor with the same fan and `ROWSxCOLUMNS` rays."""
    if scans is None or scans.lower() == f"{sensor.rows}x{sensor.columns}":
        return sensor
    rows, columns = numbers(scans, "64x1024")
    beams = np.interp(np.linspace(0, sensor.rows - 1, rows), np.arange(sensor.rows), sensor.elevation_deg)
    return Sensor(f"{sensor.name}_{scans}", tuple(beams.tolist()), columns, max_range_m=sensor.max_range_m)


def student_config(scans: str | None = None) -> ModelConfig:
    """The released student: 2B parameters, 1x2 patches, 4 steps and 9 K/V frames."""
    sensor = _regridded(load_sensor("pai_pandar128"), scans)
    return ModelConfig(sensor, conventions=RELEASED_CONVENTIONS, sampler=Sampler(ladder_steps=4))


def random_model(config: ModelConfig) -> Model:
    """Random weights, since zeros would let a GPU run cooler and faster. The layers of a stack share theirs."""
    random = np.random.default_rng(0)

    def fill(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        names = [part.key for part in path]
        shape = leaf.shape[1:] if "blocks" in names else leaf.shape
        if names[-1] == "kernel":
            return np.broadcast_to(random.standard_normal(shape, np.float32) / math.sqrt(shape[0]), leaf.shape)
        return np.full(leaf.shape, names[-1] not in ("bias", "latent_mean"), np.float32)

    # Its scans are noise, which would clear the cache of real geometry. So the test runs, and removes nothing.
    cache = dataclasses.replace(config.cache, misses_to_remove=2**30)
    return Model(
        STUDENT, dataclasses.replace(config, cache=cache), jax.tree.map_with_path(fill, network_shapes(config))
    )


def model_for(name: str, scans: str | None) -> Model:
    """`random-2b`, or any model that loads. No weight depends on the grid, so each runs at any size of scan."""
    if name == STUDENT:
        return random_model(student_config(scans))
    model = load(name)
    if model.config is None or model.config.sampler.visibility != "causal":
        raise InputError(f"{name} makes no stream of blocks; expected a causal model such as mini or {STUDENT}.")
    sensor = _regridded(model.config.sensor, scans)
    config = dataclasses.replace(model.config.grid_for(sensor), sensor=sensor)
    return dataclasses.replace(model, config=config)


def street(sensor: Sensor | str, frames: int) -> Drive:
    return procedural_drive(_STREET, frames, sensor, natural=False)


def dit_flops_per_block(config: ModelConfig) -> float:
    """Of the matrix products and attention that a steady block needs, at two for each multiply-add."""
    dit, sampler, (rows, columns, _) = config.dit, config.sampler, config.latent_shape
    assert dit is not None
    call = dit_flops(config, BLOCK_FRAMES, BLOCK_FRAMES * (sampler.frames + BLOCK_FRAMES))
    last_keys_and_values = BLOCK_FRAMES * rows * columns / math.prod(dit.patch) * 4 * dit.width**2
    return (sampler.steps * (1 if sampler.guidance == 1 else 2) + 1 - 1 / dit.depth) * call + last_keys_and_values

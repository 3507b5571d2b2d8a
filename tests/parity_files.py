"""Reference vectors, from $LIDARVERSE_PARITY or the project's own copy."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from lidarverse_jax.weights.package import Tensor

ROOT = Path(os.environ.get("LIDARVERSE_PARITY") or Path(__file__).parent / "parity" / "vectors")


def vectors(part):
    return dict(np.load(ROOT / part / "io.npz"))


def description(part):
    return json.loads((ROOT / part / "config.json").read_text())


def lazy(arrays):
    return {key: Tensor(value.shape, lambda value=value: value) for key, value in arrays.items()}


def weights(part):
    return load_file(ROOT / part / "weights.safetensors")


def full_size_keys(part):
    shapes = json.loads((ROOT / part / "keys_full.json").read_text())
    return {key: Tensor(tuple(shape), None) for key, shape in shapes.items()}


def channels_last(array):
    return np.moveaxis(array, 1, -1)

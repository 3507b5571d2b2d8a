"""A stage's first networks: stored tensors where there are any, fresh ones elsewhere, each straight into its shards."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from lidarverse_data.errors import InputError, reading
from lidarverse_jax import sharding
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.initial import Networks, initial_networks, network_shapes
from lidarverse_jax.training import hosts
from lidarverse_jax.weights import package
from lidarverse_jax.weights.key_mapping import map_cosmos
from lidarverse_jax.weights.package import STACKED, Tensor
from lidarverse_jax.weights.torch_archive import read_torch_archive

_OF_A_CONTROL = re.compile(r"/(cross|ego|intensity)_")  # what they add starts at zero
_SENSORS = "dit/params/sensor_embedding"


def fitting(config: ModelConfig, tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """A model's tensors for the networks that it has. Only a control's may be added or left out, and sensors added."""
    kinds, plain = {name.partition("/")[0] for name in tensors}, lambda name: not _OF_A_CONTROL.search(name)
    shapes = {kind: own for kind, own in network_shapes(config).items() if kind in kinds}
    wanted = package.stored_shapes(shapes)
    found = {name: x for name, x in tensors.items() if name in wanted or (plain(name) and name.split("/")[0] in shapes)}
    if (table := found.get(_SENSORS)) and (more := wanted[_SENSORS][0] - table.shape[0]) > 0:
        found[_SENSORS] = Tensor(
            (more + table.shape[0], table.shape[1]), lambda: np.pad(table.read(), [(0, more), (0, 0)])
        )
    package.check_shapes({name: x for name, x in wanted.items() if plain(name) or name in found}, found, source)
    return found


def cosmos_tensors(config: ModelConfig, path: str) -> dict[str, Tensor]:
    """The blocks and the time embedding of a Cosmos-Predict2 checkpoint, where they have our shapes."""
    with reading(path, "a Cosmos checkpoint from torch.save"):
        theirs = map_cosmos(read_torch_archive(Path(path)))
    wanted = package.stored_shapes(network_shapes(config))
    found = {name: tensor for name, tensor in theirs.items() if wanted.get(name) == tensor.shape}
    blocks = [name for name in wanted if name.startswith(STACKED)]
    if not any(name in found and "/kernel/" in name for name in blocks):
        raise InputError(f"No block of {path} has the shapes of the recipe's DiT; expected a model of its width.")
    if fresh := [name for name in blocks if name not in found]:
        hosts.note(f"{path} lacks {len(fresh)} of the blocks' tensors, such as {fresh[0]}. They start fresh.")
    return found


def first_networks(config: ModelConfig, tensors: Mapping[str, Tensor], key: jax.Array, mesh: Mesh) -> Networks:
    shapes = network_shapes(config)
    where = sharding.by_weight(mesh, shapes)
    leaves = flatten_dict(sharding.placed(shapes, where), sep="/")
    if not package.stored_shapes(shapes).keys() <= tensors.keys():
        leaves = flatten_dict(jax.jit(functools.partial(initial_networks, config), out_shardings=where)(key), sep="/")
    for name, leaf in leaves.items():
        parts = list(package.layers_of(name, leaf.shape))
        if any(part in tensors for part in parts):
            value = np.zeros(leaf.shape, leaf.dtype)
            if not all(part in tensors for part in parts):
                value[...] = sharding.to_host(mesh, leaf)
            for number, part in enumerate(parts):
                if part in tensors:
                    value[... if part == name else number] = tensors[part].read()
            leaves[name] = jax.make_array_from_callback(leaf.shape, leaf.sharding, value.__getitem__)
    return unflatten_dict(leaves, sep="/")

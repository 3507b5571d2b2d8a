"""Meshes and the rules for placing arrays on them. Models never see devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA = "data"


def data_mesh(batch: int) -> Mesh:
    """As many devices as share the batch evenly."""
    return Mesh(np.array(jax.devices()[: math.gcd(batch, jax.device_count())]), (DATA,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA))


def map_examples(mesh: Mesh, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`function(shared, example)` over a batch, with each device taking its own examples one after another."""

    def local(shared: Any, examples: Any) -> Any:
        return jax.lax.map(lambda example: function(shared, example), examples)

    whole, split = PartitionSpec(), PartitionSpec(DATA)
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False))

"""Meshes and the rules for placing arrays on them. Models never see devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA = "data"


def data_mesh(batch: int, devices: Sequence[Any] | None = None) -> Mesh:
    """As many of the devices as share the batch evenly."""
    devices = devices or jax.devices()
    count = max(n for n in range(1, len(devices) + 1) if batch % n == 0)
    return Mesh(np.array(devices[:count]), (DATA,))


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


def vmap_examples(mesh: Mesh, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(shared, *example)` over a batch, with each device taking its own examples at once."""

    def local(shared: Any, examples: tuple[Any, ...]) -> Any:
        if len(jax.tree.leaves(examples)[0]) == 1:  # spares the gathers and scatters that batching makes of slices
            return jax.tree.map(lambda x: x[None], function(shared, *jax.tree.map(lambda x: x[0], examples)))
        return jax.vmap(lambda example: function(shared, *example))(examples)

    whole, split = PartitionSpec(), PartitionSpec(DATA)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)
    return lambda shared, *examples: mapped(shared, examples)


def stack_examples(mesh: Mesh, examples: Sequence[Any]) -> Any:
    """Pytrees as one batch that is split over the devices. No device ever holds another's share of it."""
    share = len(examples) // mesh.size

    def stack(*leaves: jax.Array) -> jax.Array:
        own = [leaves[number * share : (number + 1) * share] for number in range(mesh.size)]
        shards = [jnp.stack(jax.device_put(part, device)) for part, device in zip(own, mesh.devices.flat, strict=True)]
        return jax.make_array_from_single_device_arrays((len(leaves), *leaves[0].shape), by_example(mesh), shards)

    return jax.tree.map(stack, *examples)


def example_of(batch: Any, index: int) -> Any:
    """A copy of one example of a split batch, free of its devices."""

    def pick(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(pick(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        shard = next(s for s in leaf.addressable_shards if index in range(len(leaf))[s.index[0]])
        return jnp.asarray(np.array(shard.data[index - (shard.index[0].start or 0)]))

    return jax.tree.map(pick, batch)

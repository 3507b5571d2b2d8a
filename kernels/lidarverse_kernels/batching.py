"""Teaches `vmap` and the partitioner that a kernel treats each example of its batch alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning

from lidarverse_kernels import devices

Kernel = Callable[..., tuple[jax.Array, ...]]


def _partitioned(kernel: Kernel, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Each device runs the kernel on its own examples. Without this, XLA would gather them all on every device."""
    results = jax.eval_shape(kernel, *arrays)

    def partition(mesh: Any, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        by_example = jax.NamedSharding(mesh, jax.P(*inputs[0].sharding.spec[:1]))
        return mesh, kernel, (by_example,) * len(results), (by_example,) * len(arrays)

    axes = [[f"x{number}_{axis}" for axis in range(1, x.ndim)] for number, x in enumerate((*arrays, *results))]
    terms = [" ".join(["batch", *own]) for own in axes]
    split = custom_partitioning(lambda *arrays: kernel(*arrays))
    split.def_partition(
        partition,
        sharding_rule=f"{', '.join(terms[: len(arrays)])} -> {', '.join(terms[len(arrays) :])}",
        need_replication_factors=tuple(name for own in axes for name in own),
    )
    return split(*arrays)


def batchwise(kernel: Kernel) -> Kernel:
    """For a kernel whose inputs and outputs all have the batch as their first axis."""

    @jax.custom_batching.custom_vmap
    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        # The interpreter works through callbacks, which cannot be partitioned.
        local = devices.platform() == "cpu" or jax.sharding.get_abstract_mesh().are_all_axes_manual
        return kernel(*arrays) if local else _partitioned(kernel, arrays)

    @run.def_vmap
    def _fold(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        whole = (x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in zip(arrays, batched, strict=True))
        results = run(*(jax.lax.collapse(x, 0, 2) for x in whole))
        return tuple(x.reshape(size, -1, *x.shape[1:]) for x in results), (True,) * len(results)

    return run

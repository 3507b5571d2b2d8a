"""Small things done to whole trees of arrays."""

from typing import Any

import jax
import jax.numpy as jnp


def named(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


@jax.jit
def inspect(tree: Any) -> tuple[jax.Array, jax.Array]:
    """Whether all is finite, and the sum of each array's bits, which is the same however it is sharded."""
    leaves = jax.tree.leaves(tree)
    bits = (jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in leaves)
    return jnp.array([jnp.isfinite(x).all() for x in leaves]).all(), jnp.array([x.sum(dtype=jnp.uint32) for x in bits])

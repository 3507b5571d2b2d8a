"""Batches as a pure function of the step, so that a resumed run sees the data of an unbroken one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from lidarverse_jax import sharding


@dataclasses.dataclass(frozen=True)
class Reuse:
    """An example can cost more to make than to learn from, so a pool of them serves several shuffled passes."""

    pool_batches: int = 1
    passes: int = 1


def batch_source(
    example: Callable[[Any, jax.Array], Any], shared: Any, batch: int, reuse: Reuse, mesh: Mesh, key: jax.Array
) -> Callable[[int], Any]:
    """Batches of `example(shared, key)`."""
    make = sharding.map_examples(mesh, example)
    seed = jax.random.key_data(key).tolist()

    @functools.lru_cache(maxsize=1)
    def pool(number: int) -> list[Any]:
        keys = jax.random.split(jax.random.fold_in(key, number), (reuse.pool_batches, batch))
        batches = [jax.device_get(make(shared, batch_keys)) for batch_keys in keys]
        return [jax.tree.map(lambda x, i=i: x[i], made) for made in batches for i in range(batch)]

    def at(step: int) -> Any:
        epoch, position = divmod(step, reuse.pool_batches)
        examples = pool(epoch // reuse.passes)
        chosen = np.random.default_rng([*seed, epoch]).permutation(len(examples)).reshape(-1, batch)[position]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *(examples[i] for i in chosen))
        return jax.device_put(stacked, sharding.by_example(mesh))

    return at

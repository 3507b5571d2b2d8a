"""Batches as a pure function of the step. So the step is all that a checkpoint needs of the input, on any mesh."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from lidarverse_jax import compiling, sharding
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.training.sources import Streets, lead_frames, street_clip

Batches = Callable[[int], Iterator[Any]]  # the batches from this one on


@dataclasses.dataclass(frozen=True)
class Reuse:
    """An example can cost more to make than to learn from, so a pool of them serves several shuffled passes."""

    pool_batches: int = 1
    passes: int = 1


def example_maker(
    config: ModelConfig, examples: Any, mesh: Mesh, batch: int, mix: Streets, turns: int
) -> jax.stages.Wrapped:
    """`(tokenizer, clips or None for streets, key, the batch's number) -> examples`.

    An accelerator makes its share in so many turns. A CPU makes one at a time, and so can skip what each lacks.
    """
    on_cpu = getattr(mesh.abstract_mesh.abstract_device, "platform", None) == "cpu"

    def make(tokenizer: Any, clips: Any, key: jax.Array, number: jax.Array) -> Any:
        key, batch_key = jax.random.split(jax.random.fold_in(key, number))

        def one(tokenizer: Any, clip: Any, key: jax.Array) -> Any:
            key, street_key = jax.random.split(key)
            apart = (getattr(examples, name, 0) for name in ("spacing", "consecutive"))
            clip = clip or street_clip(config, examples.frames, street_key, mix, lead_frames(examples), *apart)
            return examples(config, tokenizer, clip, key, batch_key)

        each = sharding.map_examples(mesh, one, None if on_cpu else turns)
        return each(tokenizer, clips, jax.random.split(key, batch))

    return compiling.jit(make)


def seed_of(key: jax.Array) -> int:
    return int(jax.random.key_data(key)[-1]) >> 1


def read(sources: Sequence[tuple[Any, float]], mesh: Mesh, batch: int, key: jax.Array) -> Batches:
    """Shuffled passes over weighted sources. Each host reads only its own devices' rows."""
    from lidarverse_data.shuffling import shuffled_rows

    rows = functools.partial(shuffled_rows, sources, batch, sharding.own_rows(mesh, batch), seed_of(key))
    return functools.partial(rows, join=functools.partial(sharding.from_own_rows, mesh, batch))


def made(
    make: Callable[..., Any], tokenizer: Any, clips: Batches | None, key: jax.Array, streets: float = 0
) -> Batches:
    """That share of the batches, evenly spread, comes from streets instead of the clips."""

    def read_before(number: int) -> int:
        return math.ceil(number * (1 - streets)) if clips else 0

    def batches(first: int) -> Iterator[Any]:
        recorded = clips(read_before(first)) if clips else iter(())
        for number in itertools.count(first):
            given = next(recorded) if read_before(number + 1) > read_before(number) else None
            yield make(tokenizer, given, key, np.int32(number))

    return batches


def reused(fresh: Batches, reuse: Reuse, mesh: Mesh, batch: int, key: jax.Array) -> Batches:
    """An example keeps its row of the batch, and so stays on its device."""
    if reuse == Reuse():
        return fresh
    size, by_row = reuse.pool_batches, functools.partial(jax.jit, out_shardings=sharding.by_example(mesh))
    empty = by_row(functools.partial(jax.tree.map, lambda x: jnp.zeros((batch, size, *x.shape[1:]), x.dtype)))
    put = by_row(lambda pool, i, new: jax.tree.map(lambda p, x: p.at[:, i].set(x), pool, new), donate_argnums=0)
    pick = by_row(lambda pool, index: jax.tree.map(lambda p: jax.vmap(lambda row, i: row[i])(p, index), pool))

    def batches(first: int) -> Iterator[Any]:
        source, pool = fresh(first // (size * reuse.passes) * size), None
        for step in itertools.count(first):
            epoch, position = divmod(step, size)
            if step == first or step % (size * reuse.passes) == 0:
                for number, new in enumerate(itertools.islice(source, size)):
                    pool = jax.block_until_ready(put(empty(new) if pool is None else pool, number, new))
            if step == first or position == 0:
                order = np.random.default_rng([seed_of(key), epoch]).random((size, batch)).argsort(axis=0)
            yield pick(pool, order[position])

    return batches

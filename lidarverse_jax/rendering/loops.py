"""Loops over fixed-size arrays whose cost follows the items in use, also under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")


@jax.custom_batching.custom_vmap
def batch_max(x: Array) -> Array:
    """`x`, or under `vmap` its largest value in the batch.

    A loop whose length differs across a batch copies its whole state on every turn. With this as its length it does
    not, but its body must then do nothing on the spare turns.
    """
    return x


@batch_max.def_vmap
def _batch_max_rule(axis_size: int, in_batched: list[bool], x: Array) -> tuple[Array, bool]:
    return batch_max(x.max(axis=0) if in_batched[0] else x), False


def for_each(
    wanted: Bool[Array, " n"], body: Callable[[Int[Array, ""], Bool[Array, ""], Carry], Carry], carry: Carry
) -> Carry:
    """Fold `body(index, live, carry)` over the wanted indices in order. It must change nothing unless `live`."""
    if len(wanted) == 0:
        return carry
    (order,), count = jnp.nonzero(wanted, size=len(wanted)), wanted.sum()
    return jax.lax.fori_loop(0, batch_max(count), lambda turn, c: body(order[turn], turn < count, c), carry)


def append_positions(size: Int[Array, ""], new: Bool[Array, " n"], capacity: int) -> Int[Array, " n"]:
    """Where new items go in a buffer that holds `size`. The others, and those that do not fit, get `capacity`."""
    return jnp.where(new, jnp.minimum(size + jnp.cumsum(new) - 1, capacity), capacity)

"""Work whose amount depends on the data, in the form that suits the device.

A CPU loops over just the items in use. An accelerator would wait for the host at every turn of such a loop, so there
the same body runs once over all items, masked, or a fixed number of times. The results are the same.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from lidarverse_kernels import devices


def _branches_are_cheap() -> bool:
    return devices.platform() == "cpu"


@jax.custom_batching.custom_vmap
def _batch_max(x: Array) -> Array:
    """`x`, or under `vmap` its largest value in the batch.

    A loop whose length differs across a batch copies its whole state on every turn. With this as its length it does
    not, but its body must then do nothing on the spare turns.
    """
    return x


@_batch_max.def_vmap
def _batch_max_rule(axis_size: int, in_batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _batch_max(x.max(axis=0) if in_batched[0] else x), False


class Turn(NamedTuple):
    """The neighbouring items that one turn of `for_each` works on: one, or all."""

    first: Int[Array, ""] | int
    live: Bool[Array, " items"]

    @property
    def numbers(self) -> Int[Array, " items"]:
        return self.first + jnp.arange(len(self.live))

    def take(self, array: Array, axis: int = 0) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.first, len(self.live), axis)


def _where(chosen: Bool[Array, " n"], new: Array, old: Array) -> Array:
    return old if new is old else jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def edit_each[Items, Carry](
    wanted: Bool[Array, " n"], body: Callable[[Turn, Items, Carry], tuple[Items, Carry]], items: Items, carry: Carry
) -> tuple[Items, Carry]:
    """Replace the wanted items, in order, by what `body` makes of a turn's part of them.

    `items` is a pytree of arrays of length `n`. Those that are not `turn.live` must not change the carry.
    """

    def edit(turn: Turn, part: Items, carry: Carry) -> tuple[Items, Carry]:
        edited, carry = body(turn, part, carry)
        return jax.tree.map(functools.partial(_where, turn.live), edited, part), carry

    if len(wanted) == 0:
        return items, carry
    if not _branches_are_cheap():
        return edit(Turn(0, wanted), items, carry)
    (order,), count = jnp.nonzero(wanted, size=len(wanted) + 1), wanted.sum()

    def turn(number: Array | int) -> Turn:
        return Turn(order[number], (number < count)[None])

    def advance(number: Array, state: tuple[Items, Items, Carry]) -> tuple[Items, Items, Carry]:
        # Each turn is handed its part. If it read the arrays that it writes, XLA would copy them whole.
        items, part, carry = state
        edited, carry = edit(turn(number), part, carry)

        def put(whole: Array, new: Array, old: Array) -> Array:
            return whole if new is old else jax.lax.dynamic_update_slice_in_dim(whole, new, order[number], 0)

        items = jax.tree.map(put, items, edited, part)
        return items, jax.tree.map(turn(number + 1).take, items), carry

    items, _, carry = jax.lax.fori_loop(
        0, _batch_max(count), advance, (items, jax.tree.map(turn(0).take, items), carry)
    )
    return items, carry


def for_each[Carry](wanted: Bool[Array, " n"], body: Callable[[Turn, Carry], Carry], carry: Carry) -> Carry:
    """Fold `body` over the wanted items in order. It must change nothing for those that are not `turn.live`."""
    return edit_each(wanted, lambda turn, _, c: (None, body(turn, c)), None, carry)[1]


def while_pending[Carry](
    pending: Callable[[Carry], Array], body: Callable[[Int[Array, ""], Carry], Carry], carry: Carry, *, at_most: int
) -> Carry:
    """Fold `body(round, carry)` while anything is pending. It must change nothing once nothing is."""
    if not _branches_are_cheap():
        return jax.lax.fori_loop(0, at_most, body, carry)
    return jax.lax.while_loop(
        lambda c: (c[0] < at_most) & _batch_max(pending(c[1])),
        lambda c: (c[0] + 1, body(*c)),
        (jnp.int32(0), carry),
    )[1]


def if_needed[Carry](needed: Bool[Array, ""], work: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`work(carry)`, which may be skipped unless it is needed."""
    return jax.lax.cond(_batch_max(needed), work, lambda c: c, carry) if _branches_are_cheap() else work(carry)


def append_positions(size: Int[Array, ""] | int, new: Bool[Array, " n"], capacity: int) -> Int[Array, " n"]:
    """Where new items go in a buffer that holds `size`. The others, and those that do not fit, get `capacity`."""
    return jnp.where(new, jnp.minimum(size + jnp.cumsum(new) - 1, capacity), capacity)


def take(values: Array, index: Int[Array, "*n"]) -> Array:
    """`values[index]` with indices clamped, which spares the arithmetic for negative ones."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)

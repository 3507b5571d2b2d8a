"""Neighbourhood attention for Hopper GPUs, in Pallas: a forward pass, and two backward passes with no atomics.

Logits are kept in units of log 2, so that the exponential is the hardware's own.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lidarverse_kernels.batching import batchwise
from lidarverse_kernels.mosaic_plan import TOKENS, Plan
from lidarverse_kernels.mosaic_walk import PER_NEIGHBOUR, PER_TOKEN, Ref, Tile, walk
from lidarverse_kernels.selection import hopper_lacks

Arrays = tuple[jax.Array, ...]

# The rows of a tile; the tiles in a block of queries; and those in a block of keys, which need more registers.
Tiling = tuple[int, int, int]
TILINGS: tuple[Tiling, ...] = (4, 2, 1), (4, 1, 2), (4, 4, 3), (2, 1, 1), (2, 2, 2), (8, 4, 3)  # the default first
_FAR = 1e30  # finite, so that it can be subtracted from itself


def _accumulator(width: int) -> Any:
    return plgpu.ACC((TOKENS, width), jnp.float32)


def _across(x: jax.Array, width: int) -> jax.Array:
    """A number for each token, repeated along its row."""
    return jax.lax.broadcast_in_dim(x, (TOKENS, width), (0,))


def _sees(plan: Plan, query_row: jax.Array, key_row: jax.Array) -> jax.Array:
    below = key_row - plan.first_key_row(query_row)
    return (below >= 0) & (below < plan.window[0])


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _own_statistic(ref: Ref, tile: Tile) -> Ref:
    return ref.at[tile.image, tile.head, tile.band, tile.number]


def _forward(plan: Plan, scale: float, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """The output, and each query's log-sum-exp."""
    dim, to_logit = plan.shape[4], scale * math.log2(math.e)

    def attention_forward(tile: Tile, normaliser_ref: Ref) -> Arrays:
        def visit(row: jax.Array, keys_values: list[Ref], carry: Arrays) -> Arrays:
            (peak, total, out), seen = carry, _sees(plan, tile.row, row)
            scores = tile.scores(0, keys_values, masked=True)
            new_peak = jnp.where(seen, jnp.maximum(peak, scores.max(axis=1) * to_logit), peak)
            weights = jnp.exp2(scores * to_logit - _across(jnp.where(seen, new_peak, _FAR), plan.span))

            def weighted(accumulator: Ref) -> jax.Array:
                tile.add_weighted(accumulator, weights, keys_values[1])
                return accumulator[...]

            fade, more = jnp.exp2(peak - new_peak), weights.sum(axis=1)
            return new_peak, total * fade + more, out * _across(fade, dim) + pl.run_scoped(weighted, _accumulator(dim))

        peak, total = (plgpu.layout_cast(jnp.full(TOKENS, value, jnp.float32), PER_TOKEN) for value in (-_FAR, 0))
        out = plgpu.layout_cast(jnp.zeros((TOKENS, dim), jnp.float32), plgpu.Layout.WGMMA)
        peak, total, out = tile.fold(visit, (peak, total, out))
        _own_statistic(normaliser_ref, tile)[...] = peak + jnp.log2(total)
        return (out * _across(1 / total, dim),)

    return walk(plan, attention_forward, [q], [k, v], plan.key_rows, 1, written=[plan.tiled_statistic])


def _as_tiles(plan: Plan, x: jax.Array) -> jax.Array:
    """From (batch, heads, rows, columns) to `plan.tiled_statistic`."""
    batch, heads, bands, tiles, _ = plan.tiled_statistic.shape
    spare = bands * plan.tile_rows - x.shape[2], tiles * plan.tile_columns - x.shape[3]
    x = jnp.pad(x, [(0, 0), (0, 0), (0, spare[0]), (0, spare[1])])
    return x.reshape(batch, heads, bands, plan.tile_rows, tiles, -1).swapaxes(3, 4).reshape(plan.tiled_statistic.shape)


def _as_grid(plan: Plan, x: jax.Array) -> jax.Array:
    batch, heads, bands, tiles, _ = x.shape
    x = x.reshape(batch, heads, bands, tiles, plan.tile_rows, -1).swapaxes(3, 4)
    return x.reshape(batch, heads, bands * plan.tile_rows, -1)[:, :, : plan.shape[1], : plan.shape[2]]


def _backward(plan: Plan, key_plan: Plan, scale: float, *given: jax.Array) -> list[jax.Array]:
    """Each pass recomputes the weights. One stays on the queries for dq, the other on the keys for dk and dv."""
    (q, k, v, out, normaliser, cotangent), dim, to_logit = given, plan.shape[4], scale * math.log2(math.e)
    # The gradient of a logit is its weight times how far its value's score lies above this mean.
    mean = jnp.moveaxis((out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1), 3, 1)

    def attention_queries(tile: Tile, *refs: Ref) -> Arrays:
        normaliser, mean = (_load(_own_statistic(ref, tile), PER_TOKEN) for ref in refs)

        def accumulate(dq: Ref) -> Arrays:
            def visit(row: jax.Array, keys_values: list[Ref], _: None) -> None:
                shift = _across(jnp.where(_sees(plan, tile.row, row), normaliser, _FAR), plan.span)
                weights = jnp.exp2(tile.scores(0, keys_values, masked=True) * to_logit - shift)
                gains = tile.scores(1, keys_values, masked=False) - _across(mean, plan.span)
                tile.add_weighted(dq, weights * gains, keys_values[0])
                plgpu.wgmma_wait(0)

            tile.fold(visit, None)
            return (dq[...] * scale,)

        return pl.run_scoped(accumulate, _accumulator(dim))

    def attention_keys(tile: Tile, normaliser_ref: Ref, mean_ref: Ref) -> Arrays:
        def down(ref: Ref, row: jax.Array) -> jax.Array:
            part = ref.at[tile.image, tile.head, row, pl.ds(tile.number * plan.tile_columns, plan.span)]
            return jax.lax.broadcast_in_dim(_load(part, PER_NEIGHBOUR), (TOKENS, plan.span), (1,))

        def accumulate(dk: Ref, dv: Ref) -> Arrays:
            def visit(row: jax.Array, streamed: list[Ref], _: None) -> None:
                (queries, cotangents), normaliser = streamed, down(normaliser_ref, row)
                hidden = _across(jnp.where(_sees(plan, row, tile.row), 0.0, _FAR), plan.span)
                weights = jnp.exp2(tile.scores(0, streamed, masked=True) * to_logit - normaliser - hidden)
                mean = down(mean_ref, row)
                gains = tile.scores(1, streamed, masked=False) - mean
                tile.add_weighted(dk, weights * gains, queries)
                tile.add_weighted(dv, weights, cotangents)
                plgpu.wgmma_wait(0)

            tile.fold(visit, None)
            return dk[...] * scale, dv[...]

        return pl.run_scoped(accumulate, _accumulator(dim), _accumulator(dim))

    def wrapped(x: jax.Array) -> jax.Array:
        beyond = (key_plan.blocks * key_plan.groups - 1) * plan.tile_columns + plan.span - plan.halo - plan.shape[2]
        return jnp.pad(x, [(0, 0)] * 3 + [(plan.halo, beyond)], "wrap")

    by_tile, by_row = [normaliser, _as_tiles(plan, mean)], [wrapped(_as_grid(plan, normaliser)), wrapped(mean)]
    return [
        *walk(plan, attention_queries, [q, cotangent], [k, v], plan.key_rows, 1, by_tile),
        *walk(key_plan, attention_keys, [k, v], [q, cotangent], plan.query_rows, 2, by_row),
    ]


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float, tiling: Tiling = TILINGS[0]
) -> jax.Array:
    """All arrays are (batch, rows, columns, heads, head_dim)."""
    if lacking := hopper_lacks(q.shape, q.dtype, window):
        raise ValueError(
            f"mosaic_gpu needs {' and '.join(lacking)}; got {q.dtype}{list(q.shape)} and {window}. Use xla."
        )
    if scale < 1e-5:  # the mask is scaled with the scores, and must stay hugely negative
        q, scale = q * scale, 1.0

    def plan(x: jax.Array, groups: int) -> Plan:
        return Plan(x.shape, window, tiling[0], groups)

    forward = batchwise(lambda *x: tuple(_forward(plan(x[0], tiling[1]), scale, *x)))
    backward = batchwise(lambda *x: tuple(_backward(plan(x[0], tiling[1]), plan(x[0], tiling[2]), scale, *x)))

    def with_residuals(*qkv: jax.Array) -> tuple[jax.Array, Arrays]:
        out, normaliser = forward(*qkv)
        return out, (*qkv, out, normaliser)

    attention = jax.custom_vjp(lambda *qkv: forward(*qkv)[0])
    attention.defvjp(with_residuals, lambda residuals, cotangent: backward(*residuals, cotangent))
    return attention(q, k, v)

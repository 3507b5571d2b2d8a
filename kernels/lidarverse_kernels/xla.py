"""Neighbourhood attention in plain XLA. A tile of queries shares one halo of keys, under a constant mask.

It loops over groups of tiles, which bounds its memory. It never loops over the batch, which may be sharded.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_kernels import devices
from lidarverse_kernels.window import tile_columns, tile_rows

Arrays = tuple[jax.Array, ...]
Tiling = tuple[int, int]  # the rows and columns of a tile

TILINGS: tuple[Tiling, ...] = (2, 16), (2, 8), (2, 32), (4, 16)
_CPU_SCORES, _ACCELERATOR_SCORES = 2**20, 2**26  # in one turn of the loop: a CPU's stay in its cache


class _Tiles(NamedTuple):
    """Each field starts with (turns, tiles of a turn). Tokens are numbered row by row."""

    queries: jax.Array  # past the last token where a tile hangs over the grid's edge
    keys: jax.Array
    mask: jax.Array  # which of the distinct masks is the tile's


def _tiles(shape: tuple[int, ...], window: tuple[int, int], tiling: Tiling) -> tuple[_Tiles, np.ndarray]:
    """Also returns the distinct masks, as biases. Only the bands at the top and bottom have their own."""
    (batch, rows, columns, heads, _), (high, wide), halo = shape, tiling, window[1] // 2
    span = min(high + window[0] - 1, rows)
    first_row, row_visible = tile_rows(rows, window[0], high, span)
    patterns, pattern = np.unique(row_visible, axis=0, return_inverse=True)
    visible = patterns[:, :, None, :, None] & tile_columns(window[1], wide, halo)[:, None]
    bias = np.where(visible, 0, -np.inf).astype(np.float32).reshape(len(patterns), high * wide, -1)

    across = -(-columns // wide)
    count, budget = len(first_row) * across, _CPU_SCORES if devices.platform() == "cpu" else _ACCELERATOR_SCORES
    turns = -(-count // max(budget // (batch * heads * bias[0].size), 1))
    band, tile = jnp.divmod(jnp.arange(turns * -(-count // turns)).reshape(turns, -1, 1, 1), across)
    row, column = band * high + np.arange(high)[:, None], tile * wide + np.arange(wide)
    queries = jnp.where((row < rows) & (column < columns), row * columns + column, rows * columns)
    # A grid narrower than the halo repeats columns here, so a key that is reached twice counts twice.
    key_row = jnp.take(first_row, band, mode="clip") + np.arange(span)[:, None]
    keys = key_row * columns + (tile * wide + np.arange(-halo, wide + halo)) % columns
    mask = jnp.take(pattern.ravel(), band[..., 0, 0], mode="clip")
    return _Tiles(jax.lax.collapse(queries, 2), jax.lax.collapse(keys, 2), mask), bias


def _read(x: jax.Array, tokens: jax.Array) -> jax.Array:
    """From (batch, tokens, heads, d) to (batch, tiles, heads, a tile's tokens, d)."""
    return x.at[:, tokens].get(mode="clip", wrap_negative_indices=False).swapaxes(2, 3)


def _add(x: jax.Array, tokens: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[:, tokens].add(values.swapaxes(2, 3).astype(x.dtype), mode="drop", wrap_negative_indices=False)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float, tiling: Tiling | None = None
) -> jax.Array:
    """All arrays are (batch, rows, columns, heads, head_dim)."""
    shape, tiling = q.shape, tiling or TILINGS[window[1] <= 16]

    def gathered(tile: _Tiles, q: jax.Array, k: jax.Array, v: jax.Array) -> Arrays:
        return _read(q, tile.queries), _read(k, tile.keys), _read(v, tile.keys)

    def within_tiles(bias: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        logits = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scale * logits + bias[:, None]).astype(v.dtype)
        return weights @ v

    def forward(*qkv: jax.Array) -> jax.Array:
        tiles, biases = _tiles(shape, window, tiling)

        def turn(out: jax.Array, tile: _Tiles) -> tuple[jax.Array, None]:
            return _add(out, tile.queries, within_tiles(jnp.asarray(biases)[tile.mask], *gathered(tile, *qkv))), None

        return jax.lax.scan(turn, jnp.zeros_like(qkv[0]), tiles)[0]

    # Spelt out, since automatic differentiation would fill a whole grid of zeros on every turn.
    def backward(qkv: Arrays, cotangent: jax.Array) -> Arrays:
        tiles, biases = _tiles(shape, window, tiling)

        def turn(totals: Arrays, tile: _Tiles) -> tuple[Arrays, None]:
            _, pull_back = jax.vjp(lambda *x: within_tiles(jnp.asarray(biases)[tile.mask], *x), *gathered(tile, *qkv))
            inside = (tile.queries < cotangent.shape[1])[:, None, :, None]
            parts = pull_back(jnp.where(inside, _read(cotangent, tile.queries), 0))
            return tuple(map(_add, totals, (tile.queries, tile.keys, tile.keys), parts)), None

        totals, _ = jax.lax.scan(turn, tuple(jnp.zeros_like(x, jnp.float32) for x in qkv), tiles)
        return tuple(total.astype(cotangent.dtype) for total in totals)

    attention = jax.custom_vjp(forward)
    attention.defvjp(lambda *qkv: (forward(*qkv), qkv), backward)
    return attention(*(jax.lax.collapse(x, 1, 3) for x in (q, k, v))).reshape(shape)

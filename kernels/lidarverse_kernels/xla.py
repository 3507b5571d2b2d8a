"""Neighbourhood attention in plain XLA. A tile of queries shares one halo of keys, under a constant mask."""

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_kernels.window import tile_columns, tile_rows

_MAX_SCORES = 2**22  # images are mapped over in groups of about this many scores, which bounds memory


def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float) -> jax.Array:
    """All arrays are (batch, rows, columns, heads, head_dim)."""
    batch, rows, columns, heads, dim = q.shape
    tile_h, tile_w = 2, (16 if window[1] > 16 else 8)
    span_h, halo = min(tile_h + window[0] - 1, rows), window[1] // 2
    first_row, row_visible = tile_rows(rows, window[0], tile_h, span_h)
    bands, tiles = len(first_row), -(-columns // tile_w)
    key_rows = first_row[:, None] + np.arange(span_h)
    # A grid narrower than the halo repeats columns here, so a key that is reached twice counts twice.
    key_columns = (tile_w * np.arange(tiles)[:, None] + np.arange(-halo, tile_w + halo)) % columns
    key_index = (key_rows[:, None, :, None] * columns + key_columns[:, None]).reshape(bands, tiles, -1)
    visible = row_visible[:, :, None, :, None] & tile_columns(window[1], tile_w, halo)[:, None]
    bias = np.where(visible, 0, -np.inf).astype(np.float32).reshape(bands, 1, tile_h * tile_w, -1)

    def one_image(qkv: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        queries = jnp.pad(qkv[0], ((0, bands * tile_h - rows), (0, tiles * tile_w - columns), (0, 0), (0, 0)))
        queries = queries.reshape(bands, tile_h, tiles, tile_w, heads, dim).transpose(4, 0, 2, 1, 3, 5)
        queries = queries.reshape(heads, bands, tiles, tile_h * tile_w, dim)
        keys, values = (x.reshape(-1, heads, dim).swapaxes(0, 1)[:, key_index] for x in qkv[1:])
        logits = jnp.einsum("nijqd,nijkd->nijqk", queries, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scale * logits + bias).astype(values.dtype)
        out = jnp.einsum("nijqk,nijkd->nijqd", weights, values).reshape(heads, bands, tiles, tile_h, tile_w, dim)
        return out.transpose(1, 3, 2, 4, 0, 5).reshape(bands * tile_h, tiles * tile_w, heads, dim)[:rows, :columns]

    group = max(1, _MAX_SCORES // (heads * tiles * bias.size))
    if batch <= group:
        return jax.vmap(one_image)((q, k, v))
    return jax.lax.map(jax.checkpoint(one_image), (q, k, v), batch_size=group)

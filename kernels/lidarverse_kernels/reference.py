"""The definition of circular neighbourhood attention. It gathers every query's keys, so keep its inputs small."""

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_kernels.window import first_key_row


def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float) -> jax.Array:
    """All arrays are (batch, rows, columns, heads, head_dim)."""
    _, rows, columns, _, _ = q.shape
    key_rows = first_key_row(np.arange(rows), rows, window[0])[:, None] + np.arange(window[0])
    key_columns = (np.arange(columns)[:, None] + np.arange(window[1]) - window[1] // 2) % columns
    keys, values = (x.astype(jnp.float32)[:, key_rows[:, None, :, None], key_columns[:, None]] for x in (k, v))
    logits = scale * jnp.einsum("bijnd,bijrcnd->bijnrc", q.astype(jnp.float32), keys, precision="highest")
    weights = jax.nn.softmax(logits, axis=(-2, -1))
    return jnp.einsum("bijnrc,bijrcnd->bijnd", weights, values, precision="highest").astype(q.dtype)

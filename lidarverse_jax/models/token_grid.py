"""What a small DiT takes from the grid of its tokens: where each one looks, and which ones attend to each other."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Groups = Int[Array | np.ndarray, "heads groups members"]

_HARMONICS, _ROW_WAVES = (1, 2, 3, 4, 6, 8), 5


def direction_features(rows: int, columns: int) -> Float[np.ndarray, "tokens features"]:
    """Rotary positions are relative, and a street's shape depends on where the front and the horizon are."""
    around = np.outer((np.arange(columns) + 0.5) / columns * 2 * np.pi, _HARMONICS)
    down = np.cos(np.outer((np.arange(rows) + 0.5) / rows * np.pi, range(_ROW_WAVES)))
    return np.kron(down, np.c_[np.ones(columns), np.cos(around), np.sin(around)]).astype(np.float32)


def attention_groups(heads: int, count: int, rows: int, columns: int) -> Groups:
    """The heads take turns: sectors, sectors between those, bands of rows, and columns spread around the scan."""
    tokens = np.arange(rows * columns).reshape(rows, columns)
    spread = einops.rearrange(tokens, "rows (steps count) -> count rows steps", count=count)
    orders = tokens.T, np.roll(tokens, columns // count // 2, axis=1).T, tokens, spread
    return np.array([orders[head % len(orders)].reshape(count, -1) for head in range(heads)], np.int32)


@jax.custom_vjp
def _reordered(x: Float[Array, "b heads t n d"], order: Int[Array, "heads n"]) -> Float[Array, "b heads t n d"]:
    return jnp.take_along_axis(x, order[None, :, None, :, None], axis=3, mode="promise_in_bounds")


# The gradient is the reverse order. Left to itself it would be a scatter that adds.
_reordered.defvjp(
    lambda x, order: (_reordered(x, order), order), lambda order, g: (_reordered(g, order.argsort()), None)
)


def grouped(x: Float[Array, "b heads t n d"], groups: Groups) -> Float[Array, "b heads_groups t members d"]:
    """Each group becomes a head, so whatever attends over frames, or stores keys, needs to know nothing of groups."""
    ordered = _reordered(x, jnp.reshape(groups, (len(groups), -1)))
    return einops.rearrange(ordered, "b heads t (g m) d -> b (heads g) t m d", g=groups.shape[1])


def ungrouped(x: Float[Array, "b heads_groups t members d"], groups: Groups) -> Float[Array, "b heads t n d"]:
    ordered = einops.rearrange(x, "b (heads g) t m d -> b heads t (g m) d", g=groups.shape[1])
    return _reordered(ordered, jnp.argsort(jnp.reshape(groups, (len(groups), -1))))

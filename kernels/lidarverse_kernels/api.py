"""The one entry point to neighbourhood attention."""

import functools
from typing import get_args

import jax

from lidarverse_kernels.selection import Implementation, best, implementation_of

IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)


def neighborhood_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: tuple[int, int] = (5, 35),
    scale: float | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attend to a window around each query of a panoramic grid.

    At the top and bottom the window slides inward. Columns wrap, and a column that is reached twice counts twice.

    Args:
        q, k, v: arrays of one shape, (batch, rows, columns, heads, head_dim), and one type.
        window: odd numbers of rows and columns.
        scale: the factor on the logits; `None` is `head_dim ** -0.5`.
        implementation: a named one runs or raises. `None` is `"mosaic_gpu"` on Hopper where it fits, else `"xla"`.
    """
    if q.ndim != 5 or not (q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype):
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v))
        raise ValueError(f"q, k and v are {found}; expected one type and shape (batch, rows, columns, heads, head_dim)")
    if len(window) != 2 or any(side < 1 or side % 2 == 0 for side in window):
        raise ValueError(f"window is {window}; expected two odd positive numbers")
    if q.shape[1] < window[0]:
        raise ValueError(f"the grid has {q.shape[1]} rows; a window of {window[0]} rows needs at least as many")
    if implementation not in (*IMPLEMENTATIONS, None):
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {IMPLEMENTATIONS}")
    sides, factor = (window[0], window[1]), q.shape[-1] ** -0.5 if scale is None else float(scale)
    attend = functools.partial(
        implementation_of(implementation or best(q.shape, q.dtype, sides)).attend, window=sides, scale=factor
    )
    if any((where := jax.typeof(q).sharding).spec):  # on a mesh with explicit axes, examples and heads stay apart
        kept = jax.NamedSharding(where.mesh, jax.P(where.spec[0], None, None, where.spec[3]))
        apart = jax.shard_map(attend, mesh=kept.mesh, in_specs=kept.spec, out_specs=kept.spec, check_vma=False)
        return jax.jit(lambda *qkv: apart(*jax.sharding.reshard(qkv, kept)))(q, k, v)
    return attend(q, k, v)

"""Neighbourhood attention for Hopper GPUs, in Pallas. The forward pass is a kernel; gradients come from `xla`.

One warpgroup takes a tile of 4x16 queries. Its keys are strips of 8 columns, which TMA fetches whole and which wrap
at the seam by their index alone. It walks over them with an online softmax.
"""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lidarverse_kernels import xla

Ref: TypeAlias = Any  # Pallas has no one public type for its references

_TILE_ROWS, _TILE_COLUMNS, _STRIP_COLUMNS = 4, 16, 8
_QUERIES = _TILE_ROWS * _TILE_COLUMNS  # the height of one wgmma
_STRIP_ROWS = 8  # a tile's four rows see at most this many
_KEYS = _STRIP_ROWS * _STRIP_COLUMNS
_HIDDEN = -1e30  # finite, so that a strip which a query cannot see gives no NaN; the next visible key erases it


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float) -> jax.Array:
    batch, rows, columns, heads, dim = q.shape
    bands, tiles, key_rows = pl.cdiv(rows, _TILE_ROWS), pl.cdiv(columns, _TILE_COLUMNS), max(rows, _STRIP_ROWS)
    halo = 4 * pl.cdiv(window[1] // 2, 4)
    strips, ring = (_TILE_COLUMNS + 2 * halo) // _STRIP_COLUMNS, columns // _STRIP_COLUMNS

    def in_strips(x: jax.Array) -> jax.Array:
        """Rolled by the halo, so that every tile's keys start on a strip."""
        x = jnp.pad(jnp.roll(x, halo, axis=2), ((0, 0), (0, key_rows - rows), (0, 0), (0, 0), (0, 0)))
        x = x.reshape(batch, key_rows, ring, _STRIP_COLUMNS, heads, dim).transpose(0, 4, 2, 1, 3, 5)
        return x.reshape(batch * heads, ring, key_rows * _STRIP_COLUMNS, dim)

    def kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, *scratch: Ref) -> None:
        q_smem, k_smem, v_smem, p_smem, out_smem, q_ready, strip_ready = scratch
        image, band, tile = (jax.lax.axis_index(name) for name in ("image", "band", "tile"))
        top = jnp.clip(band * _TILE_ROWS - window[0] // 2, 0, key_rows - _STRIP_ROWS)
        plgpu.copy_gmem_to_smem(q_ref.at[image, band, tile], q_smem, q_ready)
        for strip in range(strips):
            source = image, jax.lax.rem(2 * tile + strip, ring), pl.ds(pl.multiple_of(top * _STRIP_COLUMNS, 8), _KEYS)
            plgpu.copy_gmem_to_smem(k_ref.at[source], k_smem.at[strip], strip_ready.at[strip])
            plgpu.copy_gmem_to_smem(v_ref.at[source], v_smem.at[strip], strip_ready.at[strip])

        index_along = functools.partial(plgpu.broadcasted_iota, jnp.int32, (_QUERIES, _KEYS), layout=plgpu.Layout.WGMMA)
        query, key = index_along(0), index_along(1)
        first_row = jnp.clip(band * _TILE_ROWS + (query >> 4) - window[0] // 2, 0, rows - window[0])
        below = top + (key >> 3) - first_row
        # A key's column less its query's, in the first strip. Rows out of sight are moved out of the window.
        across = jnp.where((below >= 0) & (below < window[0]), (key & 7) - (query & 15) - halo, 1 << 20)

        def product(a_smem: Ref, b_smem: Ref, width: int) -> jax.Array:
            def multiply(accumulator: Ref) -> jax.Array:
                plgpu.wgmma(accumulator, a_smem, b_smem)
                return accumulator[...]

            return pl.run_scoped(multiply, plgpu.ACC((_QUERIES, width), jnp.float32))

        def per_query(x: jax.Array, width: int) -> jax.Array:
            return jax.lax.broadcast_in_dim(x, (_QUERIES, width), (0,))

        def visit(strip: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, out = carry
            plgpu.barrier_wait(strip_ready.at[strip])
            logits = product(q_smem, k_smem.at[strip].transpose((1, 0)), _KEYS) * (scale * math.log2(math.e))
            logits = jnp.where(jnp.abs(across + strip * _STRIP_COLUMNS) <= window[1] // 2, logits, _HIDDEN)
            new_peak = jnp.maximum(peak, logits.max(axis=1))
            weights, fade = jnp.exp2(logits - per_query(new_peak, _KEYS)), jnp.exp2(peak - new_peak)
            p_smem[...] = weights.astype(q.dtype)
            plgpu.commit_smem()
            out = out * per_query(fade, dim) + product(p_smem, v_smem.at[strip], dim)
            return new_peak, total * fade + weights.sum(axis=1), out

        plgpu.barrier_wait(q_ready)
        start = (
            plgpu.layout_cast(jnp.full(_QUERIES, _HIDDEN, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
            plgpu.layout_cast(jnp.zeros(_QUERIES, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
            plgpu.layout_cast(jnp.zeros((_QUERIES, dim), jnp.float32), plgpu.Layout.WGMMA),
        )
        _, total, out = jax.lax.fori_loop(0, strips, visit, start)
        out_smem[...] = (out / per_query(total, dim)).astype(q.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_ref.at[image, band, tile])
        plgpu.wait_smem_to_gmem(0)

    tiled = jnp.pad(q, ((0, 0), (0, -rows % _TILE_ROWS), (0, -columns % _TILE_COLUMNS), (0, 0), (0, 0)))
    tiled = tiled.reshape(batch, bands, _TILE_ROWS, tiles, _TILE_COLUMNS, heads, dim).transpose(0, 5, 1, 3, 2, 4, 6)
    tiled = tiled.reshape(batch * heads, bands, tiles, _QUERIES, dim)
    swizzled = plgpu.TilingTransform((8, dim)), plgpu.SwizzleTransform(2 * dim)
    buffers = (_QUERIES, dim), (strips, _KEYS, dim), (strips, _KEYS, dim), (_QUERIES, _KEYS), (_QUERIES, dim)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(tiled.shape, q.dtype),
        scratch_types=[
            *(plgpu.SMEM(shape, q.dtype, transforms=swizzled) for shape in buffers),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=strips),
        ],
        grid=(batch * heads, bands, tiles),
        grid_names=("image", "band", "tile"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(tiled, in_strips(k), in_strips(v))
    out = out.reshape(batch, heads, bands, tiles, _TILE_ROWS, _TILE_COLUMNS, dim).transpose(0, 2, 4, 3, 5, 1, 6)
    return out.reshape(batch, bands * _TILE_ROWS, tiles * _TILE_COLUMNS, heads, dim)[:, :rows, :columns]


def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: tuple[int, int], scale: float) -> jax.Array:
    """All arrays are (batch, rows, columns, heads, head_dim)."""
    needs = {
        "bfloat16 or float16": q.dtype in (jnp.bfloat16, jnp.float16),
        "a head size of 16, 32 or 64": q.shape[-1] in (16, 32, 64),
        "columns in multiples of 8": q.shape[2] % _STRIP_COLUMNS == 0,
        "a window of at most 5x81": window[0] <= _STRIP_ROWS - _TILE_ROWS + 1 and window[1] <= 81,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(f"mosaic_gpu needs {' and '.join(unmet)}; got {q.dtype}{list(q.shape)} and {window}. Use xla.")
    forward, plain = (functools.partial(f, window=window, scale=scale) for f in (_forward, xla.attend))
    attention = jax.custom_vjp(lambda *qkv: forward(*qkv))
    attention.defvjp(lambda *qkv: (forward(*qkv), qkv), lambda qkv, cotangent: jax.vjp(plain, *qkv)[1](cotangent))
    return attention(q, k, v)

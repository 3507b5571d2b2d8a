"""What the three Hopper passes share: tiles of 64 tokens stay put while rows of their neighbours stream past.

A warpgroup owns one tile. The warpgroups of a block lie side by side and share each streamed row, which TMA fetches
from the arrays as they are. Every row has the same column mask, which the tensor cores add to the scores.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lidarverse_kernels import devices
from lidarverse_kernels.mosaic_plan import ALIGNMENT, TOKENS, Plan

type Ref = Any  # Pallas has no one public type for its references

PER_TOKEN, PER_NEIGHBOUR = plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)
_SLOTS = 4  # streamed rows in flight


class Tile(NamedTuple):
    """One warpgroup's view, from within the kernel."""

    own: Sequence[Ref]  # (TOKENS, head_dim) in shared memory
    image: jax.Array
    head: jax.Array
    band: jax.Array
    number: jax.Array  # along the band
    row: jax.Array  # of each token
    mask: Sequence[Ref]
    staging: Ref | None
    fold: Callable[..., Any]  # fold(visit, carry) calls visit(row, streamed references, carry) for each row

    def scores(self, which: int, streamed: Sequence[Ref], *, masked: bool) -> jax.Array:
        """Every token of one of the tile's arrays, times every token of the matching streamed row."""

        def multiply(accumulator: Ref) -> jax.Array:
            for left, right in [(self.own[which], streamed[which])] + [self.mask] * masked:
                plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(multiply, plgpu.ACC((TOKENS, streamed[which].shape[0]), jnp.float32))

    def add_weighted(self, accumulator: Ref, weights: jax.Array, streamed: Ref) -> None:
        """Starts the product. It must be waited for before the visit ends."""
        left = weights.astype(streamed.dtype)
        if self.staging is not None:
            plgpu.wgmma_wait(0)
            self.staging[...], left = left, self.staging
            plgpu.commit_smem()
        plgpu.wgmma(accumulator, left, streamed)


class _Rows(NamedTuple):
    """A ring of streamed rows. Each streamed array is fetched by one of the warpgroups."""

    plan: Plan
    sources: Sequence[Callable[..., Ref]]  # (row, column, width) -> that part of an array
    ring: Sequence[Ref]
    ready: Ref
    free: Ref
    block: jax.Array
    group: jax.Array
    start: jax.Array
    stop: jax.Array

    def _fetch(self, turn: jax.Array) -> None:
        plan, slot = self.plan, jax.lax.rem(turn, _SLOTS)
        columns, first = plan.shape[2], self.block * plan.groups * plan.tile_columns - plan.halo
        inside = (first >= 0) & (first + plan.block_span <= columns)

        def copy(number: int, pieces: list[tuple[int, int]]) -> None:
            for offset, width in pieces:
                source = self.sources[number](self.start + turn, first + plan.halo * columns + offset, width)
                plgpu.copy_gmem_to_smem(source, self.ring[number].at[slot, pl.ds(offset, width)], self.ready.at[slot])
            for _ in plan.pieces[len(pieces) :]:
                plgpu.barrier_arrive(self.ready.at[slot])

        for number in range(len(self.ring)):
            mine = self.group == number % plan.groups
            pl.when(mine & ~inside)(functools.partial(copy, number, plan.pieces))
            if plan.block_span <= columns:  # away from the seam, one copy does
                pl.when(mine & inside)(functools.partial(copy, number, [(0, plan.block_span)]))

    def begin(self) -> None:
        pl.loop(0, jnp.minimum(self.stop - self.start, _SLOTS))(self._fetch)

    def fold(self, visit: Callable[..., Any], carry: Any) -> Any:
        count, mine = self.stop - self.start, pl.ds(self.group * self.plan.tile_columns, self.plan.span)

        def advance(turn: jax.Array, carry: Any) -> Any:
            slot = jax.lax.rem(turn, _SLOTS)
            plgpu.barrier_wait(self.ready.at[slot])
            carry = visit(self.start + turn, [buffer.at[slot, mine] for buffer in self.ring], carry)
            pl.when(turn + _SLOTS < count)(lambda: plgpu.barrier_arrive(self.free.at[slot]))

            @pl.when((turn > 0) & (turn - 1 + _SLOTS < count))
            def _refill() -> None:  # a turn late, so that the other warpgroups are seldom waited for
                plgpu.barrier_wait(self.free.at[jax.lax.rem(turn - 1, _SLOTS)])
                self._fetch(turn - 1 + _SLOTS)

            return carry

        return jax.lax.fori_loop(0, count, advance, carry)


def walk(
    plan: Plan,
    compute: Callable[..., Sequence[jax.Array]],
    own: Sequence[jax.Array],
    streamed: Sequence[jax.Array],
    rows_seen: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]],
    results: int,
    read: Sequence[jax.Array] = (),
    written: Sequence[jax.ShapeDtypeStruct] = (),
) -> list[jax.Array]:
    """Run `compute(tile, *references to read and written)` for every tile. It returns `results` arrays like its own.

    Returns those as whole grids, followed by the written arrays.
    """
    (batch, rows, columns, heads, dim), dtype = plan.shape, own[0].dtype
    factors = [factor.astype(dtype) for factor in plan.column_mask()]
    ragged = rows % plan.tile_rows or columns % (plan.groups * plan.tile_columns)
    part = ALIGNMENT if columns % plan.tile_columns else plan.tile_columns  # of a tile, in one copy

    def kernel(*refs: Ref, tiles: Ref, ring: Ref, mask: Ref, staging: Ref, barriers: Ref) -> None:
        ends = itertools.accumulate(map(len, (own, streamed, factors, read, range(results), written)), initial=0)
        own_refs, streamed_refs, factor_refs, read_refs, result_refs, written_refs = (
            refs[start:stop] for start, stop in itertools.pairwise(ends)
        )
        image, band, block, head, group = map(jax.lax.axis_index, ("image", "band", "block", "head", "group"))
        number, top, mine = block * plan.groups + group, band * plan.tile_rows, [x.at[group] for x in tiles]
        mask_ready, tile_ready, *row_barriers = barriers

        def at(ref: Ref, row: jax.Array, column: jax.Array, width: int) -> Ref:
            wrapped = ALIGNMENT * jax.lax.rem(jax.lax.div(column, ALIGNMENT), columns // ALIGNMENT)
            return ref.at[image, row, pl.ds(wrapped, width), pl.ds(head * dim, dim)]

        # A tile that hangs over the grid's edge reads other tokens there, and does not write them.
        parts = [
            (top + row, number * plan.tile_columns + column, pl.ds(row * plan.tile_columns + column, part))
            for row, column in itertools.product(range(plan.tile_rows), range(0, plan.tile_columns, part))
        ]
        for (source, buffer), (row, column, tokens) in itertools.product(zip(own_refs, mine, strict=True), parts):
            piece = at(source, jnp.minimum(row, rows - 1), column, part)
            plgpu.copy_gmem_to_smem(piece, buffer.at[tokens], tile_ready.at[group])
        for pair in zip(factor_refs, mask, strict=True):
            pl.when(group == 0)(functools.partial(plgpu.copy_gmem_to_smem, *pair, mask_ready))
        sources = [functools.partial(at, ref) for ref in streamed_refs]
        seen = rows_seen(top, jnp.minimum(top + plan.tile_rows, rows) - 1)
        stream = _Rows._make((plan, sources, ring, *row_barriers, block, group, *seen))
        stream.begin()

        token = plgpu.broadcasted_iota(jnp.int32, (TOKENS,), 0, layout=PER_TOKEN)
        row_of, spare = top + (token >> (plan.tile_columns.bit_length() - 1)), staging[0].at[group] if staging else None
        plgpu.barrier_wait(tile_ready.at[group])
        plgpu.barrier_wait(mask_ready)
        made = compute(
            Tile(mine, image, head, band, number, row_of, mask, spare, stream.fold), *read_refs, *written_refs
        )

        for buffer, result in zip(mine, made, strict=False):
            buffer[...] = result.astype(dtype)
        plgpu.commit_smem()
        for (buffer, target), (row, column, tokens) in itertools.product(zip(mine, result_refs, strict=False), parts):
            store = functools.partial(plgpu.copy_smem_to_gmem, buffer.at[tokens], at(target, row, column, part))
            pl.when((row < rows) & (column < columns) if ragged else True)(store)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def shared(*shape: int, width: int = dim) -> Any:
        tiling = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract]
        return plgpu.SMEM(shape, dtype, transforms=tiling)

    flat = jax.ShapeDtypeStruct((batch, rows, columns, heads * dim), dtype)
    out = plgpu.kernel(
        kernel,
        out_type=[flat] * results + list(written),
        scratch_types={
            "tiles": [shared(plan.groups, TOKENS, dim)] * len(own),
            "ring": [shared(_SLOTS, plan.block_span, dim)] * len(streamed),
            "mask": [shared(*factor.shape, width=factor.shape[1]) for factor in factors],
            # The interpreter takes wgmma's left operand only from shared memory. A GPU takes it from registers.
            "staging": [shared(plan.groups, TOKENS, plan.span)] * (devices.platform() == "cpu"),
            "barriers": [
                plgpu.Barrier(num_arrivals=len(factors)),
                plgpu.Barrier(num_arrivals=len(own) * TOKENS // part, num_barriers=plan.groups),
                plgpu.Barrier(num_arrivals=len(streamed) * len(plan.pieces), num_barriers=_SLOTS),
                plgpu.Barrier(num_arrivals=plan.groups, num_barriers=_SLOTS),
            ],
        },
        # Blocks that start together take the heads of one place, whose tokens share cache lines.
        grid=(batch, plan.bands, plan.blocks, heads),
        grid_names=("image", "band", "block", "head"),
        num_threads=plan.groups,
        thread_name="group",
        kernel_name=compute.__name__,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*(x.reshape(flat.shape) for x in (*own, *streamed)), *factors, *read)
    return [x.reshape(plan.shape) for x in out[:results]] + list(out[results:])

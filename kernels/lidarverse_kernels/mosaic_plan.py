"""How the Hopper kernels cut a grid into tiles, and who sees whom in those terms."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TOKENS = 64  # in a tile: the height of one wgmma
ALIGNMENT = 8  # TMA's offsets into swizzled tiles come in multiples of this
_ROOT_OF_MASK = 2.0**15  # float16 holds it, and its square hides any logit


@dataclasses.dataclass(frozen=True)
class Plan:
    shape: tuple[int, ...]  # (batch, rows, columns, heads, head_dim)
    window: tuple[int, int]
    tile_rows: int
    groups: int  # warpgroups in a block

    @property
    def tile_columns(self) -> int:
        return TOKENS // self.tile_rows

    @property
    def halo(self) -> int:
        return ALIGNMENT * pl.cdiv(self.window[1] // 2, ALIGNMENT)

    @property
    def span(self) -> int:
        """The columns of a row that one tile visits. wgmma sums over whole multiples of the head size."""
        return self.shape[4] * pl.cdiv(self.tile_columns + 2 * self.halo, self.shape[4])

    @property
    def block_span(self) -> int:
        return self.span + (self.groups - 1) * self.tile_columns

    @property
    def bands(self) -> int:
        return pl.cdiv(self.shape[1], self.tile_rows)

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.shape[2], self.groups * self.tile_columns)

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """A streamed row, cut wherever some block meets the seam: each piece's offset and width."""
        columns, step = self.shape[2], self.groups * self.tile_columns
        first_seams = ((self.halo - step * block) % columns for block in range(self.blocks))
        seams = {at for first in first_seams for at in range(first, self.block_span, columns)}
        return [(start, stop - start) for start, stop in itertools.pairwise(sorted({0, self.block_span} | seams))]

    @property
    def tiled_statistic(self) -> jax.ShapeDtypeStruct:
        """One number for each token and head, in the order in which the tiles hold them."""
        batch, _, _, heads, _ = self.shape
        return jax.ShapeDtypeStruct((batch, heads, self.bands, self.blocks * self.groups, TOKENS), jnp.float32)

    def column_mask(self) -> tuple[jax.Array, jax.Array]:
        """Two factors, (TOKENS, n) and (span, n), whose product is 0 within the window and hugely negative outside."""
        column = jnp.arange(max(self.tile_columns, 16))
        outside = jnp.abs(jnp.arange(self.span)[:, None] - self.halo - column) > self.window[1] // 2
        return _ROOT_OF_MASK * (jnp.arange(TOKENS)[:, None] % self.tile_columns == column), -_ROOT_OF_MASK * outside

    def first_key_row(self, query_row: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.maximum(query_row - self.window[0] // 2, 0), self.shape[1] - self.window[0])

    def key_rows(self, top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The start and stop of the key rows that query rows `top` to `bottom` see."""
        return self.first_key_row(top), self.first_key_row(bottom) + self.window[0]

    def query_rows(self, top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The reverse. Near the grid's edge it is longer, since the windows there slide inward."""
        rows, (height, _) = self.shape[1], self.window
        return jnp.where(top < height, 0, top - height // 2), jnp.where(
            bottom >= rows - height, rows, bottom + height // 2 + 1
        )

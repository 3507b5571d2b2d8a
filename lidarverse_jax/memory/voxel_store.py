"""Where confirmed voxels lie: in chunks that each come from one place, and are reused when they fall far behind.

There is no index over the voxels. Whoever needs them visits the chunks whose bounds are near, so freeing a chunk or
moving the origin leaves nothing to repair.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.poses import Components
from lidarverse_jax.rendering.loops import Turn, append_positions, edit_each, if_needed, take
from lidarverse_jax.rendering.points import CHUNK

Bounds = Float[Array, "*#n 4"]  # on the ground plane: the least x, y, -x and -y


class Voxels(NamedTuple):
    point_m: Components
    observations: Int[Array, "*n"]  # 0 for an unused or removed voxel
    misses: Int[Array, "*n"]
    source_frame: Int[Array, "*n"]
    shade: Int[Array, "*n"] | None = None


def relative_to(point_m: Components, origin_m: Float[Array, " 3"]) -> Components:
    return point_m[0] - origin_m[0], point_m[1] - origin_m[1], point_m[2] - origin_m[2]


def as_bounds(point_m: Float[Array, "*n 3"]) -> Bounds:
    return jnp.concatenate([point_m[..., :2], -point_m[..., :2]], axis=-1)


def bounds_of(point_m: Components, valid: Bool[Array, "*b n"]) -> Bounds:
    sides = point_m[0], point_m[1], -point_m[0], -point_m[1]
    return jnp.stack([jnp.where(valid, side, jnp.inf).min(axis=-1) for side in sides], axis=-1)


def _gap_m2(a_m: Bounds, b_m: Bounds) -> Float[Array, "*n"]:
    """The squared distance between two rectangles. It is infinite if either is empty."""
    x, y = (jnp.maximum(a_m[..., i] + b_m[..., i + 2], b_m[..., i] + a_m[..., i + 2]) for i in (0, 1))
    return jnp.maximum(x, 0) ** 2 + jnp.maximum(y, 0) ** 2


class VoxelStore(NamedTuple):
    voxels: Voxels  # (chunks, CHUNK)
    bounds_m: Float[Array, "chunks 4"]  # of the points as they were written; each may since have moved within its voxel
    filled: Int[Array, " chunks"]  # how many voxels each holds

    @classmethod
    def empty(cls, capacity: int, *, shaded: bool = False) -> Self:
        """The capacity is rounded up to whole chunks."""
        chunks = -(-capacity // CHUNK)
        x, y, z, *counters = (
            jnp.zeros((chunks, CHUNK), dtype) for dtype in [jnp.float32] * 3 + [jnp.int32] * (3 + shaded)
        )
        return cls(
            Voxels((x, y, z), *counters), jnp.full((chunks, 4), jnp.inf, jnp.float32), jnp.zeros(chunks, jnp.int32)
        )

    @property
    def capacity(self) -> int:
        return self.filled.shape[-1] * CHUNK

    def near(self, places_m: Float[Array, "t 4"], radius_m: float) -> Bool[Array, " chunks"]:
        return (self.filled > 0) & (_gap_m2(self.bounds_m, places_m[:, None]) <= radius_m**2).any(axis=0)

    def edit[Carry](
        self, wanted: Bool[Array, " chunks"], change: Callable[[Voxels, Carry], tuple[Voxels, Carry]], carry: Carry
    ) -> tuple[Self, Carry]:
        """Change the voxels of the wanted chunks. Any others that `change` is shown have no observations."""

        def visit(turn: Turn, part: Self, carry: Carry) -> tuple[Self, Carry]:
            shown = part.voxels._replace(observations=part.voxels.observations * turn.live[:, None])
            # Behind a branch, the change is not folded into the write, where XLA would not vectorise it on a CPU.
            voxels, carry = if_needed(turn.live.any(), lambda given: change(*given), (shown, carry))
            return part._replace(voxels=voxels, filled=(voxels.observations > 0).sum(axis=-1)), carry

        return edit_each(wanted, visit, self, carry)

    def move_origin(self, to_m: Float[Array, " 3"]) -> Self:
        def move(voxels: Voxels, _: None) -> tuple[Voxels, None]:
            return voxels._replace(point_m=relative_to(voxels.point_m, to_m)), None

        store, _ = self.edit((self.filled > 0) & to_m.any(), move, None)
        return store._replace(bounds_m=self.bounds_m - as_bounds(to_m))

    def add(
        self, new: Voxels, wanted: Bool[Array, " n"], here_m: Bounds, near: Bool[Array, " chunks"], *, forget: bool
    ) -> tuple[Self, Int[Array, ""]]:
        """Write the wanted voxels into empty chunks, then, if `forget`, over the farthest that are not near.

        The emptiest of the near chunks are merged in, so that neither removals nor small updates waste room or time.
        Also returns how many voxels found no room.
        """
        chunks = len(self.filled)
        distance_m2 = _gap_m2(self.bounds_m, here_m)
        sparse = near & (self.filled > 0) & (self.filled <= CHUNK // 2) & wanted.any()
        merged = jnp.argsort(jnp.where(sparse, self.filled, CHUNK))[: max(len(wanted) // (4 * CHUNK), 2)]
        moving = jax.tree.map(lambda field: jax.lax.collapse(field[merged], 0, 2), self.voxels)
        survives = jnp.repeat(sparse[merged], CHUNK) & (moving.observations > 0)
        count = self.filled.at[merged].multiply(~sparse[merged])

        # The survivors go first: their own chunks have just been freed, so they always find room.
        queue, queued = jax.tree.map(lambda *parts: jnp.concatenate(parts), moving, new), jnp.append(survives, wanted)
        length, total = -(-len(queued) // CHUNK), queued.sum()
        source = jnp.zeros(length * CHUNK, jnp.int32)
        source = source.at[append_positions(0, queued, len(source))].set(jnp.arange(len(queued)), mode="drop")
        free = (count == 0) | (~near & forget)
        order = jnp.argsort(jnp.where(count == 0, -jnp.inf, jnp.where(free, -distance_m2, jnp.inf)))
        rank = jnp.zeros(chunks, jnp.int32).at[order].set(jnp.arange(chunks))
        written = free & (rank * CHUNK < total)

        def fill(turn: Turn, part: Self, _: None) -> tuple[Self, None]:
            place = turn.take(rank)[:, None] * CHUNK + jnp.arange(CHUNK)
            item, used = take(source, place), turn.take(written)[:, None] & (place < total)
            voxels = jax.tree.map(lambda field: take(field, item), queue)
            voxels = voxels._replace(observations=voxels.observations * used)
            return part._replace(voxels=voxels, bounds_m=bounds_of(voxels.point_m, used), filled=used.sum(-1)), None

        store, _ = edit_each(written | (count != self.filled), fill, self, None)
        return store, jnp.maximum(total - free.sum() * CHUNK, 0)

"""Spatial memory, voxels and actors together: how scans enter it, and the geometry images that it gives."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lidarverse_data.poses import Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.memory.actors import Actors, moving_slot
from lidarverse_jax.memory.voxel_cache import CacheConfig, VoxelCache
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.points import RangeImages, fill_holes, finish

# Around a box, within which points are its object's. Generated surfaces stray, and where a sweep starts and ends, an
# object is seen before and after its box's time.
_MARGIN_M, _CLEARANCE_M = (0.6, 0.3, 0.3), 0.12


class Scans(NamedTuple):
    """Range images with their poses and boxes."""

    range_m: RangeImages
    sweeps: Sweep
    boxes: BoxSlots
    valid: Bool[Array, " t"]


class World(NamedTuple):
    voxels: VoxelCache
    actors: Actors


@dataclasses.dataclass(frozen=True)
class SpatialMemory:
    """Pure functions over a `World`. Rolling and frozen geometry differ only in how scans enter it."""

    sensor: Sensor
    cache: CacheConfig
    clip_to_fan: bool = True
    drop_moving: bool = True
    hole_pixels: int = 0
    actor_layer: bool = False
    shaded: bool = False

    def empty(self, voxels: int, frozen_frames: int = 0, block_frames: int = 4) -> World:
        cache = VoxelCache.empty(self.cache, self.sensor, voxels, block_frames, self.shaded)
        return World(cache, Actors.empty(Actors.room(self.sensor, frozen_frames)))

    def remember(self, world: World, scans: Scans) -> World:
        """One update of the rolling cache. The actor layer takes what moves out of it, the newest scan included."""
        if self.actor_layer:
            slot = moving_slot(self.sensor, scans.sweeps, scans.range_m, scans.boxes.grown(_MARGIN_M, _CLEARANCE_M))
            last = jnp.where(scans.valid, jnp.arange(len(scans.valid)), 0).max()[None]
            newest = jax.tree.map(lambda x: jnp.asarray(x)[last], (scans.sweeps, scans.range_m, slot, scans.boxes))
            actors = world.actors.renewed(self.sensor, *newest)
            actors = jax.tree.map(functools.partial(jnp.where, scans.valid.any()), actors, world.actors)
            scans = scans._replace(range_m=jnp.where(slot >= 0, 0, scans.range_m))
            return self._update(world._replace(actors=actors), self.cache, scans, None, forget=True)
        moving = moving_slot(self.sensor, scans.sweeps, scans.range_m, scans.boxes) >= 0 if self.drop_moving else None
        return self._update(world, self.cache, scans, moving, forget=True)

    def recall(self, world: World, scans: Scans) -> World:
        """About the rolling cache that a long run leaves, from a few scans of it. The last is the newest."""
        is_last = jnp.arange(len(scans.valid)) == len(scans.valid) - 1
        trusting = dataclasses.replace(self.cache, min_observations=1, clear_free_space=False)
        world = dataclasses.replace(self, cache=trusting).remember(world, scans._replace(valid=scans.valid & ~is_last))
        return self.remember(world, scans._replace(valid=scans.valid & is_last))

    def freeze(self, world: World, scans: Scans, *, keep_actors: bool = True) -> World:
        """Trust these scans at once, and for good. Points in moving boxes become actors, or are dropped."""
        slot = moving_slot(self.sensor, scans.sweeps, scans.range_m * scans.valid[:, None, None], scans.boxes)
        if keep_actors:
            world = world._replace(actors=world.actors.add(self.sensor, scans.sweeps, scans.range_m, slot, scans.boxes))
        return self._update(world, self.cache.frozen(), scans, slot >= 0, forget=False)

    def _update(self, world: World, config: CacheConfig, scans: Scans, moving: Array | None, *, forget: bool) -> World:
        voxels = voxel_cache.update(
            world.voxels, config, self.sensor, scans.sweeps, scans.range_m, scans.valid, moving, forget=forget
        )
        return world._replace(voxels=voxels)

    def erase(self, world: World, boxes: BoxSlots) -> World:
        """Forget what stands in one frame's boxes."""
        grown = boxes.grown(_MARGIN_M, _CLEARANCE_M)
        return world._replace(voxels=voxel_cache.erase(world.voxels, lambda point_m: grown.holding(point_m) >= 0))

    def move_origin(self, world: World, to_m: Float[Array, " 3"]) -> World:
        return world._replace(voxels=voxel_cache.move_origin(world.voxels, to_m))

    def render(self, world: World, sweeps: Sweep, boxes: BoxSlots) -> RangeImages:
        canvas = voxel_cache.render(world.voxels, self.cache, self.sensor, sweeps, clip_to_fan=self.clip_to_fan)
        canvas = world.actors.draw(canvas, self.sensor, sweeps, boxes, clip_to_fan=self.clip_to_fan, shaded=self.shaded)
        return finish(fill_holes(canvas, self.hole_pixels))

    def observe(self, world: World, clip: Scans, observed: Array | int) -> World:
        """The rolling cache as a run starts that is given the clip's first `observed` frames."""
        blocks, frame = _in_blocks(clip)

        def take_in(index: Array, world: World) -> World:
            block = jax.tree.map(lambda x: x[index], blocks)
            return self.remember(world, block._replace(valid=block.valid & (frame[index] < observed)))

        return jax.lax.fori_loop(0, jnp.where(observed > 0, (observed + 6) // 4, 0), take_in, world)

    def rolling_geometry(self, world: World, clip: Scans) -> RangeImages:
        """The geometry that a causal rollout would see if it made the clip's valid frames."""

        def advance(world: World, block: Scans) -> tuple[World, RangeImages]:
            return self.remember(world, block), self.render(world, block.sweeps, block.boxes)

        if len(clip.valid) == 1:
            return self.render(world, clip.sweeps, clip.boxes)
        images = jax.lax.scan(advance, world, _in_blocks(clip)[0])[1]
        return images.reshape(-1, *self.sensor.shape)[3 : 3 + len(clip.valid)]

    def frozen_geometry(self, world: World, clip: Scans, *, keep_actors: bool = True) -> RangeImages:
        """Every frame of a clip, drawn from its valid ones."""
        world, _ = jax.lax.scan(
            lambda w, b: (self.freeze(w, b, keep_actors=keep_actors), None), world, _in_blocks(clip)[0]
        )
        return self.render(world, clip.sweeps, clip.boxes)


def _in_blocks(clip: Scans) -> tuple[Scans, Array]:
    """Blocks 0:1, 1:5, 5:9 and so on, each padded to four frames, and their frame numbers."""
    count = len(clip.valid)
    frame = jnp.arange(-3, 4 * ((count + 6) // 4) - 3).reshape(-1, 4)
    blocks = jax.tree.map(lambda x: jnp.asarray(x)[jnp.clip(frame, 0, count - 1)], clip)
    return blocks._replace(valid=blocks.valid & (frame >= 0) & (frame < count)), frame

"""How observed scans enter a run: as voxels and actors, and as latents."""

import functools
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array

from lidarverse_data.drive import Drive
from lidarverse_jax import compiling
from lidarverse_jax.memory.actors import Actors
from lidarverse_jax.memory.hash_table import power_of_two
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.spatial import Scans, SpatialMemory, World
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.simulation.course import Scheduler
from lidarverse_jax.simulation.frames import Origin, frames_of, stack_sweeps

# As a rollout's own scans; or for good, with what moves as actors or without it.
Kept = Literal["rolling", "dynamic", "static"]

empty_world = jax.jit(SpatialMemory.empty, static_argnums=(0, 1, 2))


@functools.partial(compiling.jit, static_argnums=(0, 1), donate_argnums=2)
def _take_in(memory: SpatialMemory, how: Kept, world: World, origin_m: Array, scans: Scans) -> World:
    world = memory.move_origin(world, origin_m)
    return (
        memory.remember(world, scans) if how == "rolling" else memory.freeze(world, scans, keep_actors=how == "dynamic")
    )


@functools.partial(compiling.jit, static_argnums=0)
def _encode_observed(
    config: ModelConfig, tokenizer: codec.Variables, past: Ring | None, range_m: Array, key: Array
) -> tuple[Array, Ring]:
    noise = jax.random.normal(key, (1, len(range_m), *config.latent_shape))
    latents, ring = codec.encode(config, tokenizer, range_m[None], noise, Stream(past, frame_by_frame=past is not None))
    return latents[0], ring


def filled_world(
    scheduler: Scheduler, memory: SpatialMemory, voxels: int, sources: Drive, images: list[np.ndarray], how: Kept
) -> tuple[World, Origin | None]:
    """One update for each block of scans: 0:1, 1:5 and so on."""
    frames, origin_m = frames_of(sources.sweeps(), sources.boxes), None
    # Actors have room for every source pixel. Rounding up lets runs of a like size share one compilation.
    world = empty_world(memory, voxels, 16 * -(-len(frames) // 16) if how == "dynamic" else 1)
    for stop in range(1, len(frames) + BLOCK_FRAMES, BLOCK_FRAMES):
        index = np.arange(BLOCK_FRAMES) + max(stop - BLOCK_FRAMES, 0)
        valid, index = index < min(stop, len(frames)), np.minimum(index, len(frames) - 1)
        block, range_m = [frames[i] for i in index], np.array([images[i] for i in index])
        origin_m, move_m = scheduler.follow(origin_m, block[0])
        scans = Scans._make((range_m, stack_sweeps(block, origin_m), scheduler.boxes(block, origin_m), valid))
        world = _take_in(memory, how, world, move_m, scans)
    if how == "dynamic":  # an accelerator draws all of their room, so what they left empty is given up
        room = Actors.room(memory.sensor, power_of_two(-(-int(world.actors.size) // images[0].size)))
        world = world._replace(actors=world.actors.resized(room))
    return world, origin_m


def encoded(config: ModelConfig, tokenizer: codec.Variables, images: list[np.ndarray], key: Array) -> list[np.ndarray]:
    causal = config.sampler.visibility == "causal"
    length, latents = BLOCK_FRAMES if causal else len(images), []
    past = codec.empty_streams(config, tokenizer, images=1)[0] if causal else None
    for start in range(0, len(images), length):
        range_m = np.array([images[min(i, len(images) - 1)] for i in range(start, start + length)])
        made, past = _encode_observed(config, tokenizer, past, range_m, jax.random.fold_in(key, start))
        latents += list(np.asarray(made))
    return latents[: len(images)]

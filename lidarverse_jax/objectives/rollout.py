"""A student's rollout within a training step, from the parts of the block step; and its replay with gradients."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.errors import InputError
from lidarverse_jax.memory.spatial import Scans, World
from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, Latents
from lidarverse_jax.models.history import History
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.objectives.objective import dit_of
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.simulation import step
from lidarverse_jax.simulation.samplers import ladder, noised, sample

Unit = Literal["frame", "block"]


class Episode(NamedTuple):
    """A true clip, and the evidence that a rollout of it is given. Every array starts with the batch."""

    scans: Scans  # the valid ones are not yet in `world`, and enter it when their block has been made
    world: World
    known: Bool[Array, "b t"]
    observed: Latents | None  # of the true scans; only the known ones are read
    layout_m: Clips
    frozen_m: Clips  # the geometry, unless it is rolling
    use_layout: Bool[Array, " b"]
    use_geometry: Bool[Array, " b"]
    rolling: Bool[Array, " b"]
    text: Float[Array, "b words text_width"] | None = None
    ego: Float[Array, "b t features"] | None = None


class Rollout(NamedTuple):
    latents: Latents
    last_input: Latents  # of the step at which each block left the ladder
    last_sigma: Float[Array, ""]
    conditions: Conditions
    window_layouts: Float[Array, "windows b t h w z"] | None = None
    key: Array | None = None  # of the noise on what it committed

    @property
    def known(self) -> Bool[Array, "b t"]:
        return self.conditions.known


def with_static_memory(config: ModelConfig) -> ModelConfig:
    """Training knows the boxes, so it keeps moving points out of the voxels even where a simulator would not."""
    return dataclasses.replace(config, conventions=dataclasses.replace(config.conventions, drop_moving=True))


def blocks_of(frames: int) -> tuple[Int[np.ndarray, "blocks 4"], Bool[np.ndarray, "blocks 4"]]:
    """The frames of each block, and which are valid: the first block has one."""
    if frames % BLOCK_FRAMES != 1:
        raise InputError(f"The clips have {frames} frames; a rollout needs whole blocks: 5, 9, 13 and so on.")
    index = np.array([0] * BLOCK_FRAMES + [*range(1, frames)]).reshape(-1, BLOCK_FRAMES)
    return index, (index > 0) | (np.arange(BLOCK_FRAMES) == 0)


def _committed(
    config: ModelConfig,
    dit: Variables,
    history: History,
    clean: Latents,
    told: Conditions,
    valid: Array,
    unit: Unit,
    key: Any,
) -> History:
    sigma = config.sampler.context_noise
    context = noised(clean, sigma, jax.random.fold_in(key, history.frame)) if sigma else clean
    return history.commit(dit_of(config), dit, context, told, valid, unit, sigma)


def roll_out(
    config: ModelConfig, networks: Networks, episode: Episode, key: Array, steps: Int[Array, ""], unit: Unit
) -> tuple[Rollout, RangeImages]:
    """Each block takes `steps` steps down the ladder, and its estimate there is its result."""
    own, dit = jax.tree.map(lambda x: x[0], episode), dit_of(config)
    (index, valid), levels = blocks_of(len(own.known)), jnp.asarray(ladder(config.sampler))
    config = dataclasses.replace(with_static_memory(config), decoder_frames=min(config.decoder_frames, len(own.known)))
    unused: Any = None  # the parts of the step that are used here do not read it
    weights, (stream_key, noise_key) = step.Weights(networks["tokenizer"], unused), jax.random.split(key)
    context_key = jax.random.fold_in(key, 2)

    def advance(carry: tuple[step.State, History], inputs: tuple[Any, ...]) -> tuple[Any, Any]:
        (state, history), (frames, real) = carry, inputs
        scans, known = jax.tree.map(lambda x: x[frames], own.scans), own.known[frames]
        evidence = known, own.observed[frames], own.use_layout, own.use_geometry, own.rolling
        block = step.Block(unused, scans.sweeps, scans.boxes, unused, real, *evidence)
        live_m = config.memory.render(state.world, scans.sweeps, scans.boxes)
        images = jnp.stack([own.layout_m[frames], jnp.where(own.rolling, live_m, own.frozen_m[frames])])
        state, told = step.encode(config, weights, state, block, images)
        told = told._replace(text=episode.text, ego=None if episode.ego is None else episode.ego[:, frames])

        def denoise(x: Latents, level: Array, _: Any) -> tuple[Latents, tuple[Latents, Latents]]:
            clean = history.estimate(dit, networks["dit"], x, levels[level], told, real)
            return clean, (x, clean)

        given, own_key = block.observed[None], jax.random.fold_in(noise_key, state.frame)
        _, (x, clean) = sample(config.sampler, denoise, (given, given), given, told.known, own_key, steps)
        committed = _committed(config, networks["dit"], history, clean, told, real, unit, context_key)
        state, range_m = step.decode(config, weights, state, block, clean)
        range_m = jnp.where(known[:, None, None], scans.range_m, range_m)
        state, gated_m = step.remember(config, weights, state, block._replace(known=~scans.valid), range_m)
        return (state, committed), (clean[0], x[0], told.layout[0], told.geometry[0], gated_m)

    streams = codec.empty_streams(config, weights.tokenizer, images=2)
    start = step.State(stream_key, jnp.int32(0), own.world, None, *streams)
    _, made = jax.lax.scan(
        advance, (start, History.empty(dit, config.sampler.frames, config.latent_shape)), (index, valid)
    )
    clean, x, layout, geometry, range_m = (part[valid][None] for part in made)
    conditions = Conditions(layout, geometry, episode.known, jnp.full(1, config.sensor_id), episode.text, episode.ego)
    return Rollout(clean, x, levels[steps - 1], conditions, key=context_key), range_m[0]


def replay(config: ModelConfig, student: Variables, made: Rollout, *, segment_blocks: int, unit: Unit) -> Latents:
    """The last step of each block again. Gradients pass through the K/V within a segment of generated blocks only."""
    dit, (index, valid) = dit_of(config), blocks_of(made.known.shape[1])
    generated = jnp.cumsum(~made.known[0, index].all(axis=1))
    opens_segment = (generated <= 1) | ((generated - 1) % segment_blocks == 0)

    def advance(history: History, inputs: tuple[Any, ...]) -> tuple[History, Array]:
        frames, real, opens = inputs
        history = jax.tree.map(lambda x: jnp.where(opens, jax.lax.stop_gradient(x), x), history)
        told = made.conditions.frames(frames)
        clean = history.estimate(dit, student, made.last_input[:, frames], made.last_sigma * ~told.known, told, real)
        return _committed(config, student, history, clean, told, real, unit, made.key), clean[0]

    start = History.empty(dit, config.sampler.frames, config.latent_shape)
    return jax.lax.scan(advance, start, (index, valid, opens_segment))[1][valid][None]

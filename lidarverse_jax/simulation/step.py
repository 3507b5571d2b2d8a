"""The block step. Generation, forecasting and resimulation are this one pure function, given different evidence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.poses import Sweep
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.spatial import Scans, World
from lidarverse_jax.models import cells, codec, streaming_dit
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, Latents, clean_estimate
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.streaming_dit import Memory
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.layout import BoxSlots, Segments
from lidarverse_jax.rendering.loops import if_needed
from lidarverse_jax.rendering.points import RangeImages, nearer
from lidarverse_jax.rendering.shapes import Shapes, draw_shapes, enforce
from lidarverse_jax.simulation.samplers import ladder, noised, sample, with_noised_geometry


class Weights(NamedTuple):
    tokenizer: Variables
    dit: streaming_dit.Weights


class State(NamedTuple):
    key: Array
    frame: Int[Array, ""]  # how many frames lie behind
    world: World
    memory: Memory | None  # a bidirectional model has none
    encoder: Ring  # the layout and geometry streams, as a batch of two
    decoder: Ring


class Draft(NamedTuple):
    """Scans that are to stay as they are, except around some pixels."""

    range_m: RangeImages  # with no return where the edit has uncovered something
    open: Bool[Array, "t rows columns"]


class Block(NamedTuple):
    """The controls of one block: four frames for a causal model, and the whole clip for a bidirectional one."""

    origin_m: Float[Array, " 3"]  # where the origin of what follows lies, seen from that of the block before
    sweeps: Sweep
    boxes: BoxSlots
    map: Segments
    valid: Bool[Array, " t"]  # valid frames come first; the first block of a causal run has one. With none, it idles
    known: Bool[Array, " t"]
    observed: Float[Array, "t h w z"]  # the latents of the known frames
    use_layout: Bool[Array, ""]
    use_geometry: Bool[Array, ""]
    remember: Bool[Array, ""]  # whether generated frames enter the voxel cache
    ego: Float[Array, "t features"] | None = None
    # The step is compiled again when one of these is first given, so a run without them pays nothing for them.
    text: Float[Array, "tokens text_width"] | None = None
    shapes: Shapes | None = None
    draft: Draft | None = None


def prepare(config: ModelConfig, networks: Networks) -> Weights:
    """The networks in the form that the step reads, on the device."""
    assert config.dit is not None
    levels = np.array([*ladder(config.sampler), config.sampler.context_noise], np.float32)
    dit = streaming_dit.prepare(config.dit, networks["dit"], levels, config.sensor_id, text=bool(config.text))
    return Weights(jax.device_put(networks["tokenizer"]), dit)


def initial_state(config: ModelConfig, weights: Weights, key: Array, world: World) -> State:
    assert config.dit is not None
    memory, follows = None, config.conventions.sink_distance is not None
    if config.sampler.visibility == "causal":
        memory = streaming_dit.empty_memory(
            config.dit, config.sampler.frames, config.latent_shape, sink_follows=follows
        )
    return State(
        key, jnp.zeros((), jnp.int32), world, memory, *codec.empty_streams(config, weights.tokenizer, images=2)
    )


def _keys(state: State) -> Array:
    """For the conditions and for the sampler."""
    return jax.random.split(jax.random.fold_in(state.key, state.frame))


def _as_context(config: ModelConfig, state: State, latents: Latents) -> tuple[Latents, int]:
    """Finished frames as later ones read them, and their place in the table of levels."""
    sigma, key = config.sampler.context_noise, jax.random.fold_in(_keys(state)[0], 1)
    return noised(latents, sigma, key) if sigma else latents, config.sampler.steps + 1


def _positions(state: State, block: Block) -> Int[Array, " t"]:
    return state.frame + jnp.arange(len(block.valid))


def draw(config: ModelConfig, weights: Weights, state: State, block: Block, _: None) -> tuple[State, Clips]:
    """The layout and the geometry at the block's poses."""
    world = config.memory.move_origin(state.world, block.origin_m)
    layout = config.draw_layout(
        block.sweeps,
        block.map._replace(valid=block.map.valid & block.use_layout),
        block.boxes._replace(valid=block.boxes.valid & block.use_layout),
    )
    geometry = config.memory.render(world, block.sweeps, block.boxes)
    if block.draft:
        geometry = jnp.where(block.draft.range_m > 0, block.draft.range_m, geometry)
    if block.shapes:
        geometry = nearer(geometry, draw_shapes(config.sensor, block.sweeps, block.shapes))
    return state._replace(world=world), jnp.stack([layout, geometry])


def encode(
    config: ModelConfig, weights: Weights, state: State, block: Block, images: Clips
) -> tuple[State, Conditions]:
    noise = jax.random.normal(_keys(state)[0], (2, *block.observed.shape))
    latents, encoder = codec.encode(config, weights.tokenizer, images, noise, Stream(state.encoder, block.valid))
    layout, geometry = latents[:1] * block.use_layout, latents[1:] * block.use_geometry
    known, text, ego = jax.tree.map(lambda x: x[None], (block.known, block.text, block.ego))
    conditions = Conditions(layout, geometry, known, jnp.full(1, config.sensor_id), text, ego)
    if sigma := config.sampler.context_noise:
        conditions = with_noised_geometry(conditions, sigma, jax.random.fold_in(_keys(state)[0], 2))
    return state._replace(encoder=encoder), conditions


def with_sink_placed(config: ModelConfig, state: State) -> Memory | None:
    if config.dit is None or state.memory is None or config.conventions.sink_distance is None:
        return state.memory
    distance = max(config.conventions.sink_distance, config.sampler.frames + BLOCK_FRAMES - 1)  # behind all the others
    return streaming_dit.place_sink(config.dit, state.memory, jnp.maximum(state.frame + BLOCK_FRAMES - 1 - distance, 0))


def denoise(
    config: ModelConfig, weights: Weights, state: State, block: Block, conditions: Conditions
) -> tuple[State, tuple[Latents, Conditions]]:
    dit, memory, sampler = config.dit, with_sink_placed(config, state), config.sampler
    assert dit is not None
    call = functools.partial(
        streaming_dit.call, dit, weights.dit, positions=_positions(state, block), valid=block.valid
    )

    # Each guidance is away from a call without something: the layout or, if there is none, the geometry; or the text.
    blind = conditions.without("layout")._replace(geometry=conditions.geometry * block.use_layout)
    guides = [
        (sampler.guidance, blind),
        (1 if block.text is None else sampler.text_guidance, conditions._replace(text=None)),
    ]

    def estimate(x: Latents, level: Array, memory: Memory | None) -> tuple[Latents, Memory | None]:
        sigma = jnp.asarray(ladder(sampler))[level]
        if memory is None:  # with no K/V to be committed to, the known frames are the context here
            context, its_level = _as_context(config, state, x)
            x, level = jnp.where(block.known[:, None, None, None], context, x), jnp.where(block.known, its_level, level)
        prediction, memory = call(memory, x, level, conditions)
        guided = prediction
        for scale, told in (guide for guide in guides if guide[0] != 1):
            x, guided, memory = jax.lax.optimization_barrier((x, guided, memory))  # the calls write the same room
            unguided, memory = call(memory, x, level, told)
            guided += (scale - 1) * (prediction - unguided)
        return clean_estimate(dit, x, sigma, guided), memory

    def detailed(clean: Latents) -> Array:
        range_m, _ = codec.decode(config, weights.tokenizer, clean, Stream(state.decoder, block.valid))
        return cells.detailed(config, range_m)

    observed, held = block.observed[None], None
    if block.draft:
        noise = jax.random.normal(_keys(state)[0], observed.shape)
        observed = codec.encode(config, weights.tokenizer, block.draft.range_m[None], noise)[0]
        held = ~cells.around(config, block.draft.open[None])
    walk = functools.partial(sample, sampler, estimate, held=held, detailed=detailed if sampler.reinjection else None)
    latents, memory = if_needed(
        (block.valid & ~block.known).any(),
        lambda given: walk(given[1], given[0], conditions.known, _keys(state)[1]),
        (observed, memory),
    )
    return state._replace(memory=memory), (latents, conditions)


def commit(
    config: ModelConfig, weights: Weights, state: State, block: Block, made: tuple[Latents, Conditions]
) -> tuple[State, Latents]:
    """One more call, on the clean latents. Its prediction is not used, so it ends at the last layer's K and V."""
    (latents, conditions), positions = made, _positions(state, block)
    if config.dit is None or state.memory is None:
        return state, latents
    context, level = _as_context(config, state, latents)
    given = context, jnp.full(conditions.known.shape, level), conditions, positions, block.valid
    _, memory = streaming_dit.call(config.dit, weights.dit, state.memory, *given)
    return state._replace(memory=memory and streaming_dit.keep(memory, positions, block.valid)), latents


def decode(
    config: ModelConfig, weights: Weights, state: State, block: Block, latents: Latents
) -> tuple[State, RangeImages]:
    range_m, decoder = codec.decode(config, weights.tokenizer, latents, Stream(state.decoder, block.valid))
    return state._replace(decoder=decoder), range_m[0]


def remember(
    config: ModelConfig, weights: Weights, state: State, block: Block, range_m: RangeImages
) -> tuple[State, RangeImages]:
    world = state.world
    if block.shapes:
        range_m = enforce(config.sensor, block.sweeps, range_m, block.shapes, block.boxes)
    if config.sampler.visibility == "causal":
        kept = block.valid & ~block.known & block.remember
        world = config.memory.remember(world, Scans(range_m, block.sweeps, block.boxes, kept))
    return state._replace(world=world, frame=state.frame + block.valid.sum()), codec.gate(config, range_m)


STAGES = draw, encode, denoise, commit, decode, remember  # each takes what the one before it made


def step(config: ModelConfig, weights: Weights, state: State, block: Block) -> tuple[State, RangeImages]:
    """Make one block of scans, in metres on the model's grid. What it returns for known frames is a reconstruction."""
    made: Any = None
    for stage in STAGES:
        with jax.named_scope(stage.__name__):
            state, made = stage(config, weights, state, block, made)
    return state, made

"""The block step. Generation, forecasting and resimulation are this one pure function, given different evidence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.poses import Sweep
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.memory.spatial import Scans, World
from lidarverse_jax.models import codec, visibility
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, DiT, Latents, clean_estimate
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.rendering.layout import BoxSlots, Segments
from lidarverse_jax.rendering.loops import batch_max
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.simulation.samplers import sample


class State(NamedTuple):
    key: Array
    frame: Int[Array, ""]  # how many frames lie behind
    world: World
    keys_values: Ring
    encoder: Ring  # the layout and geometry streams, as a batch of two
    decoder: Ring


class Block(NamedTuple):
    """The controls of one block: four frames for a causal model, and the whole clip for a bidirectional one."""

    sweeps: Sweep
    boxes: BoxSlots
    map: Segments
    valid: Bool[Array, " t"]  # valid frames come first; the first block of a causal run has one
    known: Bool[Array, " t"]
    observed: Float[Array, "t h w z"]  # the latents of the known frames
    use_layout: Bool[Array, ""]
    use_geometry: Bool[Array, ""]
    remember: Bool[Array, ""]  # whether generated frames enter the voxel cache


def initial_state(config: ModelConfig, networks: Networks, key: Array, world: World) -> State:
    assert config.dit is not None
    latents, known = jnp.zeros((1, 1, *config.latent_shape)), jnp.zeros((1, 1), bool)
    conditions = Conditions(latents, latents, known, jnp.zeros(1, jnp.int32))
    _, entries = jax.eval_shape(DiT(config.dit).apply, networks["dit"], latents, jnp.zeros((1, 1)), conditions)
    ring = Ring.empty(config.sampler.frames if config.sampler.visibility == "causal" else 0, entries)
    return State(
        key, jnp.zeros((), jnp.int32), world, ring, *codec.empty_streams(config, networks["tokenizer"], images=2)
    )


def encode_conditions(
    config: ModelConfig, networks: Networks, state: State, block: Block, key: Array
) -> tuple[Conditions, Ring]:
    """Draw the layout and the geometry at the block's poses, and encode them as streams."""
    layout = config.draw_layout(
        block.sweeps,
        block.map._replace(valid=block.map.valid & block.use_layout),
        block.boxes._replace(valid=block.boxes.valid & block.use_layout),
    )
    images = jnp.stack([layout, config.memory.render(state.world, block.sweeps, block.boxes)])
    noise = jax.random.normal(key, (2, *block.observed.shape))
    latents, encoder = codec.encode(config, networks["tokenizer"], images, noise, Stream(state.encoder, block.valid))
    sensor = jnp.full(1, config.sensor_id)
    return Conditions(
        latents[:1] * block.use_layout, latents[1:] * block.use_geometry, block.known[None], sensor
    ), encoder


def step(config: ModelConfig, networks: Networks, state: State, block: Block) -> tuple[State, RangeImages]:
    """Make one block of scans, in metres on the model's grid. What it returns for known frames is a reconstruction."""
    assert config.dit is not None
    network, ring = DiT(config.dit), state.keys_values
    condition_key, sample_key = jax.random.split(jax.random.fold_in(state.key, state.frame))
    conditions, encoder = encode_conditions(config, networks, state, block, condition_key)
    positions, generated = state.frame + jnp.arange(len(block.valid)), block.valid & ~block.known

    def call(x: Latents, sigma: Array, given: Conditions) -> Any:
        return network.apply(
            networks["dit"], x, sigma, given, positions, visibility.cached(ring, block.valid), ring.entries
        )

    def denoise(x: Latents, sigma: Array) -> Latents:
        prediction = call(x, sigma, conditions)[0]
        if config.sampler.guidance != 1:  # away from a call without the layout or, if there is none, the geometry
            blind = conditions._replace(layout=jnp.zeros_like(x), geometry=conditions.geometry * block.use_layout)
            unguided = call(x, sigma, blind)[0]
            prediction = unguided + config.sampler.guidance * (prediction - unguided)
        return clean_estimate(network.config, x, sigma, prediction)

    latents = jax.lax.cond(
        batch_max(generated.any()),
        lambda: sample(config.sampler, denoise, block.observed[None], conditions.known, sample_key),
        lambda: block.observed[None],
    )
    _, entries = call(latents, jnp.zeros(conditions.known.shape), conditions)
    range_m, decoder = codec.decode(config, networks["tokenizer"], latents, Stream(state.decoder, block.valid))
    world = state.world
    if config.sampler.visibility == "causal":
        world = config.memory.remember(world, Scans(range_m[0], block.sweeps, block.boxes, generated & block.remember))
    committed = ring.append(positions, block.valid, entries, sink=1)
    return State(state.key, state.frame + block.valid.sum(), world, committed, encoder, decoder), codec.gate(
        config, range_m[0]
    )

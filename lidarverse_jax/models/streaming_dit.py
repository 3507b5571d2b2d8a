"""The DiT as a rollout calls it: one block of frames at a time, reading the earlier ones from a K/V ring.

Its layers are unrolled and each has arrays of its own, because a loop over stacked ones would copy out each layer's
weights, keys and values on every turn.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.models import float8
from lidarverse_jax.models.dit import Conditions, DiT, DiTConfig, Latents, rotary_angles
from lidarverse_jax.models.dit_blocks import Block, Context, Heads, Modulation, Timing, Tokens
from lidarverse_jax.models.layers import rotate_halves
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_kernels import dense_attention

Params = dict[str, Any]
KeysValues = tuple[Heads, Heads]


class Layer(NamedTuple):
    params: Params
    modulations: dict[str, Float[Array, "levels three_widths"]]


class Weights(NamedTuple):
    """Only what a rollout reads. Idle cross-attention is left out, and modulations are tabulated by noise level."""

    ends: Params  # the embeddings and the head
    layers: tuple[Layer, ...]
    head_modulation: Float[Array, "levels two_widths"]


class Memory(NamedTuple):
    """Each layer's keys and values. Past the ring's own slots is room for a block, so all that it sees is one array."""

    ring: Ring  # of one `KeysValues` for each layer
    sink_keys: tuple[Heads, ...]  # the first frame's, as they were made; kept only if the sink is to follow


@functools.partial(jax.jit, static_argnums=0)
def _prepare_ends(config: DiTConfig, params: Params, sigma: Array, sensor: int) -> tuple[Timing, Array]:
    apply: Any = functools.partial(DiT(config).apply, {"params": params})
    timing = apply(sigma[None], jnp.full(1, sensor), method="timing")
    return timing, apply(timing, method=lambda network, timing: network.head_modulation(timing))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare_layer(config: DiTConfig, text: bool, params: Params, timing: Timing) -> Layer:
    def linear(*parts: Params) -> Params:
        kernel = jnp.concatenate([part["kernel"] for part in parts], axis=1)
        return {"kernel": float8.quantise(kernel.T) if config.float8 else kernel.astype(config.dtype)}

    def table(name: str) -> Array:
        values: Any = Modulation(config.modulation_rank).apply({"params": params[name]}, timing)
        return values[0].astype(config.dtype)

    own = params["self_attention"]
    attention = {name: own[name] for name in ("q_norm", "k_norm")}
    attention |= {"qkv": linear(own["q"], own["k"], own["v"]), "out": linear(own["out"])}
    kept = {"self_attention": attention, "mlp_up": linear(params["mlp_up"]), "mlp_down": linear(params["mlp_down"])}
    if text:
        kept["cross_attention"] = {
            name: linear(x) if "kernel" in x else x for name, x in params["cross_attention"].items()
        }
    return Layer(
        kept, {name: table(name) for name in ("self_modulation", "mlp_modulation", *["cross_modulation"] * text)}
    )


def prepare(
    config: DiTConfig, variables: Params, sigma: Float[np.ndarray, " levels"], sensor: int, *, text: bool = False
) -> Weights:
    """Weights on the host go to the device one layer at a time, so they are never there twice."""
    params = dict(variables["params"])
    stack = params.pop("blocks")
    timing, head_modulation = _prepare_ends(config, params, sigma, sensor)
    each = (jax.tree.map(lambda x, i=i: x[i], stack) for i in range(config.depth))
    layers = (_prepare_layer(config, text, layer, timing) for layer in each)
    ends = jax.device_put({name: x for name, x in params.items() if not name.startswith(("time_", "head_"))})
    return Weights(ends, tuple(layers), head_modulation)


def empty_memory(config: DiTConfig, frames: int, latent_shape: tuple[int, ...], *, sink_follows: bool) -> Memory:
    def heads(slots: int) -> Heads:
        return jnp.zeros((1, *config.key_shape(slots, latent_shape)), config.dtype)

    entries = tuple((heads(frames + BLOCK_FRAMES), heads(frames + BLOCK_FRAMES)) for _ in range(config.depth))
    sink_keys = tuple(heads(1) for _ in range(config.depth * sink_follows))
    return Memory(Ring(jnp.full(frames, -1, jnp.int32), entries), sink_keys)


@functools.partial(jax.jit, static_argnums=0)  # so that it is traced once for all the layers
def _layer(
    config: DiTConfig, params: Params, x: Tokens, context: Context, past: Any, held: Array, seen: Array
) -> tuple[Tokens, KeysValues | None]:
    def attend(q: Heads, k: Heads, v: Heads) -> tuple[Heads, KeysValues | None]:
        if past is not None:
            k, v = (jax.lax.dynamic_update_slice_in_dim(*pair, held, axis=2) for pair in zip(past, (k, v), strict=True))
        out = dense_attention(*(jax.lax.collapse(u, 2, 4) for u in (q, k, v)), key_count=seen * q.shape[3])
        return out.reshape(q.shape), None if past is None else (k, v)

    block = Block(config.heads, config.mlp_ratio, config.modulation_rank, attend, fused=True)
    return block.apply({"params": params}, x, context)  # type: ignore[return-value]


def through(
    config: DiTConfig,
    weights: Weights,
    memory: Memory | None,
    x: Latents,
    level: Int[Array, "b t"],
    conditions: Conditions,
    positions: Int[Array, " t"],
    valid: Bool[Array, " t"],
) -> tuple[list[Tokens], Memory | None]:
    """Each layer's tokens, for frames at these noise levels, which see the memory and their own valid ones.

    The memory that is returned holds the same frames, with the block's keys and values in its spare room.
    """
    apply: Callable[..., Any] = functools.partial(DiT(config).apply, {"params": weights.ends})
    tokens, angle_rad = apply(x, conditions, method="to_tokens"), rotary_angles(config, positions, *x.shape[2:4])
    held = jnp.int32(0) if memory is None else memory.ring.held
    seen, ego, entries, each = jnp.maximum(held + valid.sum(), 1), apply(conditions, method="ego_modulation"), [], []
    for number, layer in enumerate(weights.layers):
        past = None if memory is None else memory.ring.entries[number]
        modulations = {name: table[level] + ego for name, table in layer.modulations.items()}
        context = Context(modulations, angle_rad, conditions.text, config.groups(x.shape[2:]))
        tokens, present = _layer(config, layer.params, tokens, context, past, held, seen)
        entries.append(present)
        each.append(tokens)
    return each, memory and memory._replace(ring=memory.ring._replace(entries=tuple(entries)))


def call(
    config: DiTConfig,
    weights: Weights,
    memory: Memory | None,
    x: Latents,
    level: Int[Array, "b t"],
    conditions: Conditions,
    positions: Int[Array, " t"],
    valid: Bool[Array, " t"],
) -> tuple[Latents, Memory | None]:
    """The prediction, and the memory as `through` leaves it."""
    apply: Callable[..., Any] = functools.partial(DiT(config).apply, {"params": weights.ends})
    tokens, memory = through(config, weights, memory, x, level, conditions, positions, valid)
    modulation = weights.head_modulation[level] + apply(conditions, method="ego_modulation")[..., : 2 * config.width]
    return apply(tokens[-1], modulation, x, conditions, method="to_latents"), memory


def keep(memory: Memory, positions: Int[Array, " t"], valid: Bool[Array, " t"]) -> Memory:
    """Move the last call's keys and values into the ring, which keeps the first frame and the newest."""
    # The barriers order the reads and writes of each array. Unordered, they would each get a copy of it.
    ring = jax.lax.optimization_barrier(memory.ring)

    def newest(x: Heads) -> Heads:
        return jax.lax.optimization_barrier(jax.lax.dynamic_slice_in_dim(x, ring.held, len(valid), axis=2))

    block = jax.tree.map(newest, ring.entries)
    sink_keys = (
        jnp.where(ring.held == 0, k[:, :, :1], old) for old, (k, _) in zip(memory.sink_keys, block, strict=False)
    )
    return Memory(ring.append(positions, valid, block, sink=1), tuple(sink_keys))


def place_sink(config: DiTConfig, memory: Memory, position: Int[Array, ""]) -> Memory:
    """Give the first frame another position in time. It is turned from its original, so no rounding builds up."""
    turn_rad = rotary_angles(config, position[None], *config.patch)
    entries = tuple(
        (k.at[:, :, :1].set(rotate_halves(sink, turn_rad)), v)
        for sink, (k, v) in zip(memory.sink_keys, memory.ring.entries, strict=True)
    )
    return memory._replace(ring=memory.ring._replace(entries=entries))

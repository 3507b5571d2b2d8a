"""A plan from a run's state. The world model begins one more frame, and the planner reads its blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.vehicle import COMMANDS, Plan, Vehicle
from lidarverse_jax import compiling
from lidarverse_jax.models import codec, streaming_dit
from lidarverse_jax.models.action_dit import ActionDiT, Features, careful_plan, status_of
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.simulation.step import State, Weights, with_sink_placed

PAST_FRAMES = 5  # that a planner is trained to see


def features(config: ModelConfig, weights: Weights, state: State, sweep: Sweep, boxes: BoxSlots) -> Features:
    """The frame is at the newest scan's pose, since any later one would give the plan away. Its noise is the mean."""
    assert config.dit is not None
    blank = jnp.zeros((1, 1, *config.latent_shape))
    geometry, _ = codec.encode(config, weights.tokenizer, config.memory.render(state.world, sweep, boxes)[None], blank)
    told = Conditions(blank, geometry, jnp.zeros((1, 1), bool), jnp.full(1, config.sensor_id))
    given = blank, jnp.zeros((1, 1), jnp.int32), told, state.frame[None], jnp.ones(1, bool)
    tokens, _ = streaming_dit.through(config.dit, weights.dit, with_sink_placed(config, state), *given)
    return jnp.concatenate(tokens, axis=1)


@functools.partial(compiling.jit, static_argnums=0)
def _plan(config: ModelConfig, variables: Any, vehicle: Vehicle, command: int, key: Array | None, seen: Any) -> Plan:
    assert config.dit is not None and config.planner is not None
    given = status_of(vehicle, command)[None], seen and features(config, *seen)
    network = ActionDiT(config.planner, config.dit.depth)
    return careful_plan(network, variables, *given, jax.random.key(0) if key is None else key)


def plan(config: ModelConfig, variables: Any, vehicle: Vehicle, command: str, key: Array | None, *seen: Any) -> Plan:
    """`seen` is what `features` takes, or nothing for a network that plans from the status alone."""
    moves = np.array(vehicle[2:], np.float32)
    if command not in COMMANDS or not (np.abs(moves) < 100).all():
        raise InputError(
            f"Got the command {command!r}, with speed, acceleration and steering {moves.tolist()}; expected one of "
            f"{', '.join(COMMANDS)}, and finite numbers in m/s, m/s² and rad."
        )
    return np.asarray(
        _plan(config, variables, Vehicle(0, 0, *moves), COMMANDS.index(command), key, seen or None), float
    )

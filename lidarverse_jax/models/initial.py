"""Fresh weights for a configuration, or only their shapes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_data.vehicle import PLAN_POSES
from lidarverse_jax.models.action_dit import STATUS, ActionDiT
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, DiT
from lidarverse_jax.models.ego import EGO_FEATURES
from lidarverse_jax.models.layout import NUMBERS, RELATIONS, Graph, LayoutFlow
from lidarverse_jax.models.tokenizer import Tokenizer

Networks = dict[str, Variables]


def initial_networks(config: ModelConfig, key: Array) -> Networks:
    """The networks `tokenizer` and, if the configuration has them, `dit`, `layout`, `planner` and `ego_status`."""
    tokenizer_key, dit_key = jax.random.split(key)
    networks = {
        "tokenizer": Tokenizer(config.tokenizer).init(tokenizer_key, jnp.zeros((1, 1, *config.sensor.shape, 3)))
    }
    if config.dit:
        latents = jnp.zeros((1, 1, *config.latent_shape))
        text = jnp.zeros((1, 1, config.dit.text_width)) if config.dit.text_width else None
        ego = jnp.zeros((1, 1, EGO_FEATURES))
        conditions = Conditions(latents, latents, jnp.zeros((1, 1), bool), jnp.zeros(1, jnp.int32), text, ego)
        networks["dit"] = DiT(config.dit).init(dit_key, latents, jnp.zeros((1, 1)), conditions)
    if config.layout:
        slots, edges = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, 1, len(RELATIONS)), bool)
        given = jnp.zeros((1, 1, NUMBERS)), jnp.zeros(1), Graph(slots, slots, edges, slots == 0)
        networks["layout"] = LayoutFlow(config.layout).init(jax.random.fold_in(key, 2), *given)
    if config.planner and config.dit:
        told = jnp.zeros((1, 1, PLAN_POSES, 3)), jnp.zeros((1, 1)), jnp.zeros((1, STATUS))
        network, features = (
            ActionDiT(config.planner, config.dit.depth),
            jnp.zeros((1, config.dit.depth, config.planner.places or 1, config.dit.width)),
        )
        for name, seen in ("planner", features), ("ego_status", None):
            networks[name] = network.init(jax.random.fold_in(key, 3), *told, seen)
    return networks


def network_shapes(config: ModelConfig) -> Networks:
    return jax.eval_shape(lambda: initial_networks(config, jax.random.key(0)))

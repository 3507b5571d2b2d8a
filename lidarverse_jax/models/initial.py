"""Fresh weights for a configuration, or only their shapes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, DiT
from lidarverse_jax.models.tokenizer import Tokenizer

Networks = dict[str, Variables]


def initial_networks(config: ModelConfig, key: Array) -> Networks:
    """The networks `tokenizer` and, if the configuration has one, `dit`."""
    tokenizer_key, dit_key = jax.random.split(key)
    networks = {
        "tokenizer": Tokenizer(config.tokenizer).init(tokenizer_key, jnp.zeros((1, 1, *config.sensor.shape, 2)))
    }
    if config.dit:
        latents = jnp.zeros((1, 1, *config.latent_shape))
        text = jnp.zeros((1, 1, config.dit.text_width)) if config.dit.text_width else None
        conditions = Conditions(latents, latents, jnp.zeros((1, 1), bool), jnp.zeros(1, jnp.int32), text)
        networks["dit"] = DiT(config.dit).init(dit_key, latents, jnp.zeros((1, 1)), conditions)
    return networks


def network_shapes(config: ModelConfig) -> Networks:
    return jax.eval_shape(lambda: initial_networks(config, jax.random.key(0)))

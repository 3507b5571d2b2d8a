"""Rectified flow for the layout model."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_data.errors import InputError
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.layout import NUMBERS, Graph, Layout, LayoutFlow
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer, Update


def layout_flow(config: ModelConfig, optimizer: Optimizer, *, box_weight: float = 4.0) -> Objective:
    """An example is a `Graph` and its `Layout`. A box's eight numbers weigh more, since the edges are about them."""
    if config.layout is None:
        raise InputError("The recipe's model has no layout; expected one for this objective to train.")
    network, weight = LayoutFlow(config.layout), jnp.where(jnp.arange(NUMBERS) < 8, box_weight, 1)

    def loss(networks: Networks, example: tuple[Graph, Layout], key: Array) -> tuple[Array, Logs]:
        (graph, layout), (level_key, noise_key) = example, jax.random.split(key)
        sigma, clean = jax.random.uniform(level_key, (len(graph.valid),)), layout.numbers()
        velocity = jax.random.normal(noise_key, clean.shape) - clean
        guess: Any = network.apply(networks["layout"], clean + sigma[:, None, None] * velocity, sigma, graph)
        return (weight * (guess - velocity) ** 2).mean(where=graph.valid[..., None]), {}

    return Objective((Update(loss, "layout", optimizer),))

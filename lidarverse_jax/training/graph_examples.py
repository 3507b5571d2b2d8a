"""Examples for the layout model: procedural traffic, with a part of what could be said about it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_jax.language.relations import motions, relations
from lidarverse_jax.models.layout import SLOTS, Graph, Layout
from lidarverse_jax.streets.situations import situation


@dataclasses.dataclass(frozen=True)
class Situations:
    """They read no scans. Graphs range from a few edges against the ego vehicle, as a sentence gives, to all."""

    frames: int = 1

    def __call__(self, config: Any, tokenizer: Any, clip: Any, key: Array, batch_key: Array) -> tuple[Graph, Layout]:
        key, share_key, edge_key, motion_key = jax.random.split(key, 4)
        layout, kind, valid = situation(key)
        against_ego, among_others, moves = jax.random.uniform(share_key, (3,))
        share = jnp.where(jnp.arange(SLOTS) == 0, against_ego, among_others**4)[:, None]
        true = relations(layout) & (valid[:, None] & valid)[..., None]
        told = true & jax.random.bernoulli(edge_key, share, true.shape)
        return Graph(kind, motions(layout) * jax.random.bernoulli(motion_key, moves, (SLOTS,)), told, valid), layout

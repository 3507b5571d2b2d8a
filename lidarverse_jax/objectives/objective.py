"""What the training loop needs to know of an objective."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import optax
from jaxtyping import Array, Float

from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.initial import Networks

Logs = dict[str, Float[Array, ""]]


class Update(NamedTuple):
    loss: Callable[[Networks, Any, Array], tuple[Float[Array, ""], Logs]]  # (networks, prepared, key)
    trains: str  # the other networks stay frozen
    optimizer: optax.GradientTransformation
    every: int = 1


class Objective(NamedTuple):
    updates: tuple[Update, ...]
    # (networks, batch, key) -> work that the updates share, with no gradient
    prepare: Callable[[Networks, Any, Array], Any] = lambda networks, batch, key: batch
    # (networks, a few batches) -> networks, once after the last step
    finish: Callable[[Networks, Iterable[Any]], Networks] = lambda networks, batches: networks
    sampler: Sampler | None = None  # how the result is sampled; saved in its package

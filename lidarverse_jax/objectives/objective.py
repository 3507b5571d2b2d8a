"""What the training loop needs to know of an objective.

Each function is pure, and sees one example, as a batch of one, with a key of its own. The loop maps it over the batch
and the devices, so an objective gives the same result on any mesh and with any accumulation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import DiTConfig
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.optimizers import OptimizerConfig
from lidarverse_jax.rendering.points import RangeImages

Logs = dict[str, Float[Array, ""]]
type Optimizer = OptimizerConfig | optax.GradientTransformation  # the loop fits a configuration's schedule to the stage
Survey = Callable[[Callable[[Networks, Any], Any]], Any]  # runs a function on many examples, and stacks its results


class Update(NamedTuple):
    loss: Callable[[Networks, Any, Array], tuple[Float[Array, ""], Logs]]  # (networks, prepared, key)
    trains: str  # the other networks stay frozen
    optimizer: Optimizer
    every: int = 1  # steps
    first: int = 0  # the first step, from 0, on which it runs


class Sample(NamedTuple):
    """What a held-out example gave. Frames with no true return are not scored."""

    made_m: RangeImages
    true_m: RangeImages
    logs: Logs


class Objective(NamedTuple):
    updates: tuple[Update, ...]  # in order; each sees what the ones before it did
    # (networks, example, key, a key that the whole batch shares) -> work that the updates share, with no gradient
    prepare: Callable[[Networks, Any, Array, Array], Any] = lambda networks, example, key, batch_key: example
    # Before the first step, to add networks. Only the model's own outlive the stage.
    start: Callable[[Networks], Networks] = lambda networks: networks
    finish: Callable[[Networks, Survey], Networks] = lambda networks, survey: networks
    validate: Callable[[Networks, Any, Array], Sample] | None = None
    flops: Callable[[Any], float] | None = None  # that a step needs for one example, from its shapes
    sampler: Sampler | None = None  # how the result is sampled; saved in its package


def dit_of(config: ModelConfig) -> DiTConfig:
    if config.dit is None:
        raise InputError("The recipe's model has no dit; expected one for this objective to train.")
    return config.dit

"""Flow matching for the Action DiT, and on the same examples for the baseline that has the ego status alone."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lidarverse_data.errors import InputError
from lidarverse_data.vehicle import Plan
from lidarverse_jax.models.action_dit import ActionDiT, Features, Status, to_numbers
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import DiT
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.visibility import block_causal
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer, Update, dit_of
from lidarverse_jax.objectives.optimizers import OptimizerConfig
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing


class Planned(NamedTuple):
    status: Status
    plan: Plan
    features: Features | None = None  # of a frozen world model
    # For one that is trained too: what it makes them from, and a clip for its own loss.
    past: LatentClips | None = None
    clips: LatentClips | None = None


def features_of(config: ModelConfig, dit: Variables, past: LatentClips) -> Features:
    """Each block's tokens, at the first denoising step of the one frame that is not known."""
    known = past.conditions.known
    given = past.clean * known[..., None, None, None], 1.0 - known, past.conditions
    tokens: Any = DiT(dit_of(config)).apply(dit, *given, visible=block_causal(known.shape[1]), features=True)
    return tokens[:, :, -1].swapaxes(0, 1)


@dataclasses.dataclass(frozen=True)
class Planning:
    """An example is `Planned`. The world model is frozen, unless it is given its own loss."""

    draws: int = 4  # of noise for each example, which share its keys and values
    world_loss: TeacherForcing | None = None  # the planner's alone would wear the simulator down
    world_optimizer: OptimizerConfig = OptimizerConfig(learning_rate=3e-5)

    def loss(
        self, config: ModelConfig, name: str, networks: Networks, given: Planned, key: Array
    ) -> tuple[Array, Logs]:
        assert config.planner is not None
        features = given.features if given.past is None else features_of(config, networks["dit"], given.past)
        (level_key, noise_key), clean = jax.random.split(key), to_numbers(given.plan, given.status)[:, None]
        sigma = jax.nn.sigmoid(0.6 + jax.random.normal(level_key, (len(clean), self.draws)))
        velocity = jax.random.normal(noise_key, (*sigma.shape, *clean.shape[2:])) - clean
        told = clean + sigma[..., None, None] * velocity, sigma, given.status, features if name == "planner" else None
        guess: Any = ActionDiT(config.planner, dit_of(config).depth).apply(networks[name], *told)
        return jnp.square(guess - velocity).mean(), {}

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        if config.planner is None or config.sampler.visibility != "causal":
            raise InputError("The recipe's model has no planner, or is not causal; expected both for this objective.")
        loss, world_loss = functools.partial(self.loss, config), self.world_loss
        updates = [Update(functools.partial(loss, name), name, optimizer) for name in ("planner", "ego_status")]

        def both(networks: Networks, given: Planned, key: Array) -> tuple[Array, Logs]:
            if given.clips is None or world_loss is None:
                raise InputError("world_loss is set, and the examples hold only features. Set their `world_clips` too.")
            plan_key, world_key = jax.random.split(key)
            own, logs = world_loss.loss(config, networks, given.clips, world_key)
            return own + loss("planner", networks, given, plan_key)[0], logs

        return Objective((*updates, *[Update(both, "dit", self.world_optimizer)] * bool(world_loss)))

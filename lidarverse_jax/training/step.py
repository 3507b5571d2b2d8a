"""The one training step, a pure function. It knows no objective by name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from lidarverse_data.errors import InputError
from lidarverse_jax import compiling, sharding
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.objective import Logs, Objective, Update
from lidarverse_jax.objectives.optimizers import OptimizerConfig, average_in, build_optimizer


class TrainState(NamedTuple):
    step: jax.Array
    networks: Networks
    optimizers: tuple[optax.OptState, ...]


class Report(NamedTuple):
    logs: Logs  # NaN for an update that was not due, or was skipped
    skipped: jax.Array  # for each update: its loss or gradient was not finite, and it changed nothing
    due: jax.Array


def as_batch(example: Any) -> Any:
    return jax.tree.map(lambda x: x[None], example)


def _with_params(networks: Networks, name: str, params: Any) -> Networks:
    return networks | {name: networks[name] | {"params": params}}


class Learner(NamedTuple):
    """An objective on a mesh, for a stage of so many steps."""

    objective: Objective
    mesh: Mesh
    steps: int
    accumulate: int = 1  # each device takes its examples in so many turns

    def _optimizer(self, update: Update) -> optax.GradientTransformation:
        if isinstance(update.optimizer, OptimizerConfig):
            return build_optimizer(update.optimizer, -(-self.steps // update.every))
        return update.optimizer

    def initial_state(self, networks: Networks) -> TrainState:
        networks, updates = self.objective.start(networks), self.objective.updates
        for name in {update.trains for update in updates} - networks.keys():
            raise InputError(f"The objective trains {name!r}; expected one of {', '.join(networks)}.")
        optimizers = tuple(self._optimizer(update).init(networks[update.trains]["params"]) for update in updates)
        return TrainState(jnp.zeros((), jnp.int32), networks, optimizers)

    def state_shapes(self, networks: Networks) -> TrainState:
        shapes = jax.eval_shape(self.initial_state, networks)
        return sharding.placed(shapes, sharding.by_weight(self.mesh, shapes))

    def result(self, state: TrainState) -> Networks:
        """The networks, with averaged weights where an average is kept."""
        networks = state.networks
        for update, optimizer in zip(self.objective.updates, state.optimizers, strict=True):
            if (average := average_in(optimizer)) is not None:
                networks = _with_params(networks, update.trains, average)
        return networks

    def _gradient(self, update: Update, networks: Networks, prepared: Any, keys: jax.Array) -> tuple[Logs, Any]:
        def loss(params: Any, others: Networks, prepared: Any, key: jax.Array) -> tuple[jax.Array, Logs]:
            return update.loss(_with_params(others, update.trains, params), prepared, key)

        mean = sharding.mean_gradient(self.mesh, loss, self.accumulate)
        others = _with_params(networks, update.trains, None)
        (value, logs), gradient = mean(networks[update.trains]["params"], others, prepared, keys)
        return {"loss": value, "gradient_norm": optax.tree.norm(gradient), **logs}, gradient

    def step(self, state: TrainState, batch: Any, key: jax.Array) -> tuple[TrainState, Report]:
        """The logs of the first update that runs at every step keep their names. Others start with their network's."""
        updates, size = self.objective.updates, len(jax.tree.leaves(batch)[0])
        batch_key, key = jax.random.split(jax.random.fold_in(key, state.step))
        prepare_keys, *keys = jax.random.split(key, (1 + len(updates), size))

        def prepare(networks: Networks, example: Any, key: jax.Array) -> Any:
            return self.objective.prepare(networks, as_batch(example), key, batch_key)

        prepared = sharding.map_examples(self.mesh, prepare, self.accumulate)(state.networks, batch, prepare_keys)
        main = min(range(len(updates)), key=lambda number: updates[number].every)
        networks, optimizers, flags = state.networks, [], []
        all_logs: Logs = {}
        for number, (update, optimizer) in enumerate(zip(updates, state.optimizers, strict=True)):
            due = state.step % update.every == update.first % update.every
            work = functools.partial(self._gradient, update, networks, prepared, keys[number])
            logs, gradient = work() if update.every == 1 else _only_if(due, work)
            taken = due & jnp.isfinite(logs["loss"]) & jnp.isfinite(logs["gradient_norm"])
            params = networks[update.trains]["params"]
            changes, advanced = self._optimizer(update).update(gradient, optimizer, params)
            new, old = (optax.apply_updates(params, changes), advanced), (params, optimizer)
            params, optimizer = jax.tree.map(functools.partial(jnp.where, taken), new, old)
            networks, prefix = _with_params(networks, update.trains, params), f"{update.trains}/" * (number != main)
            optimizers.append(optimizer)
            all_logs |= {prefix + name: jnp.where(taken, value, jnp.nan) for name, value in logs.items()}
            flags.append((due & ~taken, due))
        return TrainState(state.step + 1, networks, tuple(optimizers)), Report(all_logs, *jnp.array(flags).T)

    def jitted_step(self, shapes: TrainState) -> jax.stages.Wrapped:
        where = sharding.by_weight(self.mesh, shapes), sharding.replicated(self.mesh)
        return compiling.jit(self.step, donate_argnums=0, out_shardings=where)

    def start(self, networks: Networks) -> TrainState:
        """The first state, made straight into its shards."""
        where = sharding.by_weight(self.mesh, jax.eval_shape(self.initial_state, networks))
        return jax.jit(self.initial_state, out_shardings=where)(networks)


def _only_if(due: jax.Array, work: Callable[[], Any]) -> Any:
    traced = jax.jit(work)  # once, for both its shapes and the branch
    zeros = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), traced.eval_shape())
    return jax.lax.cond(due, traced, zeros)

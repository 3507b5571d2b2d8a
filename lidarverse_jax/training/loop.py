"""The one training loop. It knows no objective by name."""

import functools
import json
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh

from lidarverse_data.errors import InputError, reading
from lidarverse_jax import sharding
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.objective import Logs, Objective, Update

CHECKPOINT_VERSION = 1


class TrainState(NamedTuple):
    step: jax.Array
    networks: Networks
    optimizers: tuple[optax.OptState, ...]


def initial_state(objective: Objective, networks: Networks) -> TrainState:
    optimizers = tuple(update.optimizer.init(networks[update.trains]["params"]) for update in objective.updates)
    return TrainState(jnp.zeros((), jnp.int32), networks, optimizers)


def _apply(
    update: Update, prepared: Any, key: jax.Array, networks: Networks, optimizer: Any
) -> tuple[Networks, Any, Logs]:
    def with_params(params: Any) -> Networks:
        return networks | {update.trains: networks[update.trains] | {"params": params}}

    params = networks[update.trains]["params"]
    (loss, logs), grads = jax.value_and_grad(lambda p: update.loss(with_params(p), prepared, key), has_aux=True)(params)
    changes, optimizer = update.optimizer.update(grads, optimizer, params)
    logs = {"loss": loss, "gradient_norm": optax.tree.norm(grads), **logs}
    return with_params(optax.apply_updates(params, changes)), optimizer, logs


def train_step(objective: Objective, state: TrainState, batch: Any, key: jax.Array) -> tuple[TrainState, Logs]:
    """The first update's logs keep their names; the others' take their network's as a prefix, and are 0 off turn."""
    prepare_key, *keys = jax.random.split(jax.random.fold_in(key, state.step), 1 + len(objective.updates))
    prepared = jax.lax.stop_gradient(objective.prepare(state.networks, batch, prepare_key))
    networks, optimizers = state.networks, list(state.optimizers)
    all_logs: Logs = {}
    for number, update in enumerate(objective.updates):
        apply = functools.partial(_apply, update, prepared, keys[number])
        inputs = networks, optimizers[number]
        if update.every == 1:
            networks, optimizers[number], logs = apply(*inputs)
        else:
            idle = jax.tree.map(jnp.zeros_like, jax.eval_shape(apply, *inputs)[2])
            due = state.step % update.every == 0
            networks, optimizers[number], logs = jax.lax.cond(due, apply, lambda *same, z=idle: (*same, z), *inputs)
        all_logs |= {f"{update.trains}/{name}" if number else name: value for name, value in logs.items()}
    return TrainState(state.step + 1, networks, tuple(optimizers)), all_logs


class MetricsFile(NamedTuple):
    """One JSON line for each logged step. Steps are counted over all the stages of a run."""

    path: epath.Path
    stage: str
    first_step: int

    def rewind(self, step: int) -> None:
        """Forget what an interrupted run logged after its last checkpoint, a half-written line included."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        partial = self.path.with_suffix(".partial")
        partial.write_text("".join(f"{line}\n" for line in lines if json.loads(line)["step"] <= self.first_step + step))
        partial.replace(self.path)

    def append(self, step: int, values: dict[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"step": self.first_step + step, **values, "stage": self.stage}) + "\n")


def train(
    objective: Objective,
    networks: Networks,
    batch_at: Callable[[int], Any],
    key: jax.Array,
    *,
    steps: int,
    mesh: Mesh,
    checkpoints: epath.Path,
    checkpoint_every: int,
    metrics: MetricsFile,
    log_every: int,
    report: Callable[[int], None],
) -> Networks:
    """Train up to `steps`, from the newest checkpoint if there is one. A logged value is the mean since the last."""
    everywhere = sharding.replicated(mesh)
    state = jax.jit(functools.partial(initial_state, objective), out_shardings=everywhere)(networks)
    advance = jax.jit(functools.partial(train_step, objective), donate_argnums=0, out_shardings=everywhere)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(
        checkpoints, options=options, metadata={"format_version": CHECKPOINT_VERSION}
    ) as manager:
        if (newest := manager.latest_step()) is not None:
            with reading(checkpoints / str(newest), "a whole checkpoint (remove it to resume from the one before)"):
                state = manager.restore(newest, args=ocp.args.StandardRestore(state))
        if int(state.step) > steps:
            raise InputError(
                f"{checkpoints} is at step {state.step}; expected at most the recipe's {steps}. Raise steps."
            )
        metrics.rewind(int(state.step))

        unread: list[Logs] = []
        since = time.perf_counter()
        for step in range(int(state.step) + 1, steps + 1):
            state, logs = advance(state, batch_at(step - 1), key)
            unread.append(logs)
            if jax.default_backend() == "cpu":  # with several steps in flight, XLA's CPU collectives can deadlock
                jax.block_until_ready(state)
            saving = step % checkpoint_every == 0 or step == steps
            if saving or step % log_every == 0:
                history, now = jax.device_get(unread), time.perf_counter()
                for at, values in enumerate(history, metrics.first_step + step - len(history) + 1):
                    if not all(map(math.isfinite, values.values())):
                        raise InputError(f"The loss or gradient is not finite at step {at}. Lower the learning rate.")
                means = {name: sum(float(values[name]) for values in history) / len(history) for name in logs}
                metrics.append(step, means | {"step_seconds": (now - since) / len(history)})
                unread, since = [], now
            if saving:
                manager.save(step, args=ocp.args.StandardSave(state), force=True)
            report(step)
    return state.networks

"""Scores and a picture from held-out examples, which are the same each time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from lidarverse_data.sensor import Sensor
from lidarverse_jax import sharding
from lidarverse_jax.training.batches import Batches
from lidarverse_jax.training.step import Learner, TrainState, as_batch
from lidarverse_jax.viz.colours import range_picture

Validation = Callable[[TrainState], tuple[dict[str, float], Image.Image]]

_SHOWN = 4


def validation(learner: Learner, sensor: Sensor, held_out: Batches, count: int, key: jax.Array) -> Validation:
    """The picture has the last frame of a few clips, each true one above the one that was made."""

    def one(networks: Any, example: Any, key: jax.Array) -> Any:
        assert learner.objective.validate is not None
        made_m, true_m, logs = learner.objective.validate(networks, as_batch(example), key)
        both = (made_m > 0) & (true_m > 0)
        sums = jnp.array([(both * jnp.abs(made_m - true_m)).sum(), both.sum(), (true_m > 0).sum()])
        return logs, sums, jnp.stack([true_m[-1], made_m[-1]])

    @functools.partial(jax.jit, out_shardings=sharding.replicated(learner.mesh))
    def run(state: TrainState, batch: Any, number: jax.Array) -> Any:
        keys = jax.random.split(jax.random.fold_in(key, number), len(jax.tree.leaves(batch)[0]))
        return sharding.map_examples(learner.mesh, one)(learner.result(state), batch, keys)

    def validate(state: TrainState) -> tuple[dict[str, float], Image.Image]:
        parts = [jax.device_get(run(state, batch, i)) for i, batch in enumerate(itertools.islice(held_out(0), count))]
        logs, sums, pairs_m = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        error_m, both, true = sums.sum(axis=0).tolist()
        scores = {name: float(x.mean()) for name, x in logs.items()} | {"returned": both / max(true, 1)}
        scores |= {"l1_m": error_m / both} if both else {}
        gapped_m = np.pad(pairs_m[:_SHOWN], ((0, 0), (0, 0), (0, 2), (0, 0))).reshape(-1, sensor.columns)
        zoom = max(1024 // sensor.columns, 1)
        picture = range_picture(gapped_m, sensor, (zoom * sensor.columns, zoom * len(gapped_m)))
        return {f"validation/{name}": x for name, x in scores.items() if np.isfinite(x)}, picture

    return validate

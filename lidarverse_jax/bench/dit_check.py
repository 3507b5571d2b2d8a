"""The check before a rollout is timed: two blocks through the K/V ring, against one plain pass in float32.

It takes a model's first layers, at their full width, so that it adds nothing to the peak of memory.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_jax import compiling
from lidarverse_jax.bench import measure
from lidarverse_jax.models import streaming_dit
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, DiT, DiTConfig, Latents
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.visibility import BLOCK_FRAMES, block_causal

_LAYERS = 2
_SIGMA = np.array([0.5, 0], np.float32)  # of the second block and of the first; bfloat16 does not round their timesteps
_TOLERANCES = {"float32": 0.005, "bfloat16": 0.03, "float8": 0.15}  # a GPU's float32 products have 10 bits


def _streamed(dit: DiTConfig, weights: streaming_dit.Weights, x: Latents, conditions: Conditions) -> Latents:
    memory: Any = streaming_dit.empty_memory(dit, 1 + BLOCK_FRAMES, x.shape[2:], sink_follows=False)
    for level, first, count in (1, 0, 1), (0, 1, BLOCK_FRAMES):
        frames, valid = first + jnp.arange(BLOCK_FRAMES), jnp.arange(BLOCK_FRAMES) < count
        given, levels = conditions.frames(frames), jnp.full((1, BLOCK_FRAMES), level)
        prediction, memory = streaming_dit.call(dit, weights, memory, x[:, frames], levels, given, frames, valid)
        memory = streaming_dit.keep(memory, frames, valid)
    return prediction


def check_dit(config: ModelConfig, networks: Networks, *, peer: bool) -> float:
    """Returns the relative error, and raises if it, or that of the PyTorch peer, is more than rounding explains."""
    assert config.dit is not None
    dit, params = dataclasses.replace(config.dit, depth=min(config.dit.depth, _LAYERS)), networks["dit"]["params"]
    variables = {"params": params | {"blocks": jax.tree.map(lambda x: x[:_LAYERS], params["blocks"])}}
    latents = np.random.default_rng(0).standard_normal((3, 1, 1 + BLOCK_FRAMES, *config.latent_shape), np.float32)
    x, known = latents[0], np.zeros((1, 1 + BLOCK_FRAMES), bool)
    conditions = Conditions(latents[1], latents[2], known, np.full(1, config.sensor_id))  # type: ignore[arg-type]

    plain, sigma = DiT(dataclasses.replace(dit, dtype="float32")), np.repeat(_SIGMA[::-1], [1, BLOCK_FRAMES])[None]
    with jax.default_matmul_precision("highest"):
        whole: Any = jax.jit(lambda *given: plain.apply(*given, visible=block_causal(1 + BLOCK_FRAMES)))
        expected = np.asarray(whole(variables, x, sigma, conditions))[0, 1:]

    def error_of(found: Any, name: str, kind: str) -> float:
        error = float(np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected))
        measure.require(error <= _TOLERANCES[kind], f"{name} is {error:.1%} from the DiT in float32.")
        return error

    if peer:
        from lidarverse_jax.bench.torch_dit import TorchDiT

        other = TorchDiT(dit, variables["params"])
        inputs = other.tensor(np.concatenate([*latents[:, 0], np.zeros((*x.shape[1:-1], 3))], axis=-1))
        _, past = other(inputs[:1], 0.0, config.sensor_id, 0, [])
        error_of(other(inputs[1:], float(_SIGMA[0]), config.sensor_id, 1, past)[0].cpu(), "The peer", dit.dtype)
    weights = streaming_dit.prepare(dit, variables, _SIGMA, config.sensor_id)
    found = compiling.jit(_streamed, static_argnums=0)(dit, weights, x, conditions)[0]
    return error_of(found, "The rollout's DiT", "float8" if dit.float8 else dit.dtype)
